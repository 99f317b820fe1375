"""Sequential nodes: the ordered part of a plan, which runs beside the consumer and holds none of the user's code.

A sequential node is a generator of chunks of items, where an item is a sample's name and its value. It never blocks: an
empty chunk means that nothing is ready yet. The sequential nodes at the leaves (`ParallelMap`, and a stream's
`Interleave`) get their items from tasks, through the pass's `Runner`. The others only pick and regroup items. This file
has their bases, and each operator's own sequential node is in `ops/`.

A sequential node can begin in the middle of a pass: `bookmarks.py` says how.
"""

import abc
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol

from feedline.data.copying import Policy, copy_object, copy_only_tensors, copy_value
from feedline.data.memory import LARGE
from feedline.data.structure import size_of
from feedline.errors import CheckpointError, DataError
from feedline.tasks.bookmarks import BEGINNING, Bookmark, ResumeLog
from feedline.tasks.context import Item
from feedline.tasks.indexed import Length
from feedline.tasks.task import Compute, Computed, Portion, Read

Chunks = Generator[Sequence[Item], None, None]

QUIET_REPLAY_SECONDS = 10.0

logger = logging.getLogger("feedline")


class Feed:
    """Elements that the consumer's thread hands to a pass, such as the keys that a framework's sampler draws."""

    def __init__(self) -> None:
        self.elements: deque[Any] = deque()
        self.ended = False
        self.error: Exception | None = None  # raised at its place, after the elements


class Runner(Protocol):
    """Runs the tasks of one pass."""

    epoch: int
    feed: Feed
    resume_log: ResumeLog
    exact: bool  # the pass goes on from a place that this rank has been at, so the data must reach that far
    waiting: bool  # set by a sequential node that has nothing to give until something comes from outside

    def results(self, tasks: Iterator[Compute | None]) -> Generator[Computed | None, None, None]:
        """The result of each task of one fragment, in order. None, going in or coming out, means "not yet"."""

    def portions(self, reads: Iterator[Read], ahead: int) -> Generator[Portion | None, None, None]:
        """As `results`, for the reads of one shard, of which at most `ahead` are under way."""

    def readers(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        """Cursors that no other open stream has."""

    def close_shard(self, last: Read) -> None:
        """Nothing more is wanted of a shard that has not ended."""

    def note_output(self, stage: str, found: bool) -> None:
        """Raises if a stage that may never end has let nothing through for too long."""


class SequentialNode(abc.ABC):
    """Elements in order. It holds no position: each pass, and each lap, calls `chunks` with its own seed."""

    inputs: Sequence["SequentialNode"] = ()  # the sequential nodes that it reads
    length: Length = None
    finite = False  # known to end
    row_bytes: int | None = None  # of an item, if they come as quickly as a table's rows, so a task may wait for many

    @abc.abstractmethod
    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        """The items from `at.start` on."""

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        """The way to its item `count`, in a pass that has got that far."""
        return log.find(self, seed, count)

    def resume(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        """The items from the very one that the bookmark is of."""
        return without_first(self.chunks(runner, seed, at), at.skip, runner.exact)


def without_first(chunks: Chunks, count: int, exact: bool) -> Chunks:
    return _dropping(chunks, count, exact) if count else chunks


def _dropping(chunks: Chunks, unwanted: int, exact: bool) -> Chunks:
    with contextlib.closing(chunks):
        report_at = time.monotonic() + QUIET_REPLAY_SECONDS
        while unwanted > 0 and (chunk := next(chunks, None)) is not None:
            if time.monotonic() >= report_at:
                report_at += 60
                logger.warning("resuming: %d more elements must be made again, as this stream can't seek", unwanted)
            yield chunk[unwanted:]
            unwanted -= len(chunk)
        if unwanted > 0 and exact:
            raise CheckpointError(
                "the data ends before the place that the state is of, so it has changed. Restore it, or begin the "
                "epoch anew with a new loader and set_epoch(state['epoch'])."
            )
        chunk = None  # or its buffers would be held for the whole pass
        yield from chunks


class Fed(SequentialNode):
    """The elements of the pass's `Feed`, named by their positions."""

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        feed, positions = runner.feed, itertools.count()
        while not feed.ended or feed.elements:
            runner.waiting |= not feed.elements
            yield [(next(positions), feed.elements.popleft()) for _ in range(len(feed.elements))]
        if feed.error is not None:
            raise feed.error


class UnarySequential(SequentialNode):
    """A sequential node over one other. A subclass writes `transform`, and `bookmark` if it has no resume points."""

    def __init__(self, child: SequentialNode, length: Length) -> None:
        self.child, self.length, self.finite = child, length, child.finite
        self.inputs = [child]

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        """Its resume points begin with the position in the child."""
        at = log.find(self, seed, count)
        return self.over_child(log, seed, at, at.point[0]) if at.point else at

    def over_child(self, log: ResumeLog, seed: int, at: Bookmark, position: int) -> Bookmark:
        return at._replace(inner=[self.child.bookmark(log, seed, position)])

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        if at.point:
            runner.resume_log.record(self, seed, at.start, *at.point)
        with contextlib.closing(self.child.resume(runner, seed, at.child())) as chunks:
            yield from self.transform(chunks, runner, seed, at)

    @abc.abstractmethod
    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        """Its items from `at.start` on, given the child's from where the bookmark says.

        It yields at least once for each chunk that it takes, if only an empty one, or it would keep the pass waiting.
        """


class Chained(SequentialNode):
    """Parts one after another. A resume point is the number of the part that begins there."""

    count: int | None  # of parts
    empty_part_error: str | None = None  # what to raise if a part gives nothing

    @abc.abstractmethod
    def part(self, number: int, seed: int) -> tuple[SequentialNode, int]:
        """A part's sequential node, and the seed to read it with."""

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        at = log.find(self, seed, count)
        if not at.point:
            return at
        node, part_seed = self.part(at.point[0], seed)
        inner = node.bookmark(log, part_seed, at.skip)
        return Bookmark(at.start + inner.start, inner.skip, at.point, [inner._replace(skip=0)])

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        inner, made = at.child(), at.start
        for number in itertools.islice(itertools.count(), at.point[0] if at.point else 0, self.count):
            node, part_seed = self.part(number, seed)
            before = made - inner.start
            runner.resume_log.record(self, seed, before, number)
            with contextlib.closing(node.chunks(runner, part_seed, inner)) as chunks:
                for chunk in chunks:
                    made += len(chunk)
                    yield chunk
            if made == before and self.empty_part_error is not None:
                raise DataError(self.empty_part_error)
            inner = BEGINNING


def detached(items: Sequence[Item]) -> list[Item]:
    """For items that will be held for long: the arrays of a chunk share a buffer, and one would pin them all."""
    if not items:
        return []
    policy = policy_for_holding(items[0][1])
    return [(sample, copy_value(value, policy)) for sample, value in items]


def policy_for_holding(example: Any) -> Policy:
    """How to copy values like this one out of their chunk. An object of another class pins it only if it is large."""
    return copy_object if size_of(example) >= LARGE // 2 else copy_only_tensors
