"""The open shards of a pass's streams: which reader has each, and in what order it is asked.

A shard's iterator lives in one worker, a *reader*, under a number, its *cursor*. A stream has a few cursors, and a
shard that ends leaves its cursor to the next. Every `Read` of a shard is pinned to the reader that opened it.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

from feedline.engine.jobs import Job
from feedline.tasks.task import Read
from feedline.workers.pool import READERS

_PER_STREAM = 1 << 16


class Cursors:
    def __init__(self) -> None:
        self._streams: set[int] = set()
        self._readers: dict[int, int] = {}  # slots, by cursor
        self._turns = Counter[int]()
        self._open = 0  # shards
        self._spared: list[Job] = []  # not wanted, and not yet cancelled

    @contextlib.contextmanager
    def for_stream(self, count: int) -> Iterator[list[int]]:
        """Streams that are open together have cursors apart; one that opens later takes over a closed one's."""
        stream = next(stream for stream in itertools.count() if stream not in self._streams)
        self._streams.add(stream)
        try:
            yield [stream * _PER_STREAM + turn for turn in range(count)]
        finally:
            self._streams.remove(stream)

    def turn(self, task: Read) -> int:
        """In the order of submission, or what was asked of a shard that has ended would come out of the next one."""
        self._turns[task.cursor] += 1
        return self._turns[task.cursor]

    def reader(self, task: Read, readers: int) -> int:
        """A shard stays with the reader that opened it."""
        if task.stop and not task.start:
            self._readers[task.cursor] = READERS + sum(divmod(task.cursor, _PER_STREAM)) % readers
        return self._readers[task.cursor]

    def enter_shard(self) -> None:
        self._open += 1

    def leave_shard(self, unwanted: list[Job]) -> list[Job]:
        """The jobs to cancel now. That may cost a reader its life, so it waits until no other shard is open."""
        self._open -= 1
        jobs = [job for job in (*self._spared, *unwanted) if job.is_open]
        self._spared = jobs if self._open else []
        return [] if self._open else jobs
