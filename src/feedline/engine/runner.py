"""What the sequential nodes of a pass get their results from. It shares the memory budget among their reorder buffers.

The budget is the user's `prefetch_bytes`, or else the loader's own. Each open reorder buffer has an equal *share* of
it, and so has the queue of elements that are ready for the consumer. A share divided by the size of recent results is a
*window*: how many tasks or elements may be under way.
"""

import contextlib
from collections.abc import Generator, Iterator
from typing import cast

from feedline.engine.reorder_buffer import Limits, ReorderBuffer
from feedline.engine.submitter import Resources, Submitter
from feedline.errors import StallError
from feedline.tasks.bookmarks import ResumeLog
from feedline.tasks.sequential import Feed
from feedline.tasks.task import Compute, Computed, Portion, Read, Result, Task
from feedline.workers.pool import Snapshot

_MOST_AHEAD = 256  # tasks of one fragment, unless the workers are many or the tasks tiny
_LEAST_PART = 32 << 20  # bytes, unless a budget is given: a paused task keeps its worker idle


class TaskRunner:
    """The `Runner` of one pass. `tasks/sequential.py` explains what sequential nodes may ask of it."""

    def __init__(self, resources: Resources, snapshot: Snapshot, epoch: int, budget: int | None, exact: bool) -> None:
        self.epoch, self.exact, self.waiting = epoch, exact, False
        self.feed, self.resume_log = Feed(), ResumeLog()
        self.submitter = Submitter(resources, snapshot)
        self.collected = 0  # jobs so far
        self.element_size = 0.0  # bytes, in the latest result
        self.all_submitted = False  # so the next pass can't take a worker from this one
        self._resources, self._capacity, self._budget = resources, resources.capacity, budget
        self._has_one_buffer = len(snapshot.program.fragments) == 1 and not snapshot.program.streams
        self._buffers: set[ReorderBuffer] = set()
        self._last_output: dict[str, float] = {}  # by the clock of the consumer's waiting

    def results(self, tasks: Iterator[Compute | None]) -> Generator[Computed | None, None, None]:
        return cast("Generator[Computed | None, None, None]", self._in_order(tasks, None))

    def portions(self, reads: Iterator[Read], ahead: int) -> Generator[Portion | None, None, None]:
        return cast("Generator[Portion | None, None, None]", self._in_order(reads, ahead))

    def _in_order(self, tasks: Iterator[Task | None], ahead: int | None) -> Generator[Result | None, None, None]:
        """A worker answers a `Compute` with a `Computed`, and a `Read` with a `Portion`."""
        buffer, is_shard = ReorderBuffer(tasks, self.submitter), ahead is not None
        self._buffers.add(buffer)
        if is_shard:
            self.submitter.cursors.enter_shard()
        try:
            while not buffer.is_done:
                limits = self._limits(buffer, ahead)
                buffer.fill(limits)
                self.all_submitted = self._has_one_buffer and buffer.exhausted and not buffer.may_pause
                if buffer.can_collect:
                    yield self._collect(buffer)  # no variable here may keep its memory from being used again
                elif not buffer.is_done:
                    self._capacity.held_back |= limits.window < _MOST_AHEAD and not is_shard and buffer.is_blocked
                    self.waiting |= bool(buffer.jobs)
                    yield None
            if buffer.error is not None:
                raise buffer.error
        finally:
            self._close(buffer, is_shard)

    def _collect(self, buffer: ReorderBuffer) -> Result | None:
        self.collected += 1
        if (answer := buffer.collect()) is None:
            return None
        self.element_size = answer.size / max(1, len(answer.result.elements))
        return answer.result

    def _close(self, buffer: ReorderBuffer, is_shard: bool) -> None:
        self._buffers.remove(buffer)
        for task, slot in buffer.paused():  # an empty task has the worker let go of it
            self.submitter.submit(Compute(task.fragment, task.seed, task.start, task.start, part=1), slot=slot)
        unwanted = list(buffer.jobs)
        if is_shard:
            unwanted = self.submitter.cursors.leave_shard(unwanted)
        self._resources.scheduler.cancel(unwanted)

    def _share(self) -> float:
        return (self._budget or self._capacity.prefetch_bytes) / (len(self._buffers) + 1)

    def window(self, size: float, least: int = 1, wanted: int = 0) -> int:
        """How many things of this size fit into one share.

        Args:
            size: the bytes of each.
            least: so many go whatever their size, unless the user has given the budget.
            wanted: raises the usual bound on their number.
        """
        workers = self._capacity.workers
        if not workers:
            return 1
        fitting = min(int(self._share() / max(size, 1)), max(_MOST_AHEAD, 4 * workers, wanted))
        return max(1 if self._budget else least, fitting)

    def _limits(self, buffer: ReorderBuffer, ahead: int | None) -> Limits:
        share, workers = self._share(), self._capacity.workers
        if buffer.size is None or not workers:  # few, until a result has shown how large they are
            window = max(1, workers if self._budget else 2 * workers)
        else:
            window = self.window(buffer.size, 2 * workers, buffer.window_for_merging(workers))
        part = max(1 if self._budget else _LEAST_PART, int(share / max(workers, 2) / 2))
        return Limits(min(window, ahead or window), workers, share, part)

    @property
    def has_paused_tasks(self) -> bool:
        return any(buffer.paused() for buffer in self._buffers)

    def readers(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        return self.submitter.cursors.for_stream(count)

    def close_shard(self, last: Read) -> None:
        self.submitter.submit(last._replace(start=0, stop=0))

    def note_output(self, stage: str, found: bool) -> None:
        now, timeout = self._resources.metrics.wait_clock(), self._resources.timeout
        if found:
            self._last_output.pop(stage, None)  # nobody may want its next for a long time
        elif now - self._last_output.setdefault(stage, now) > timeout:
            raise StallError(
                f"{stage} has let no sample through for {timeout:g} s, and its input may never end. "
                "If samples are that rare, raise the loader's timeout."
            )
