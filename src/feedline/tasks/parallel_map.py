"""The sequential node that has the workers compute a fragment: it turns positions into tasks, and their results into
items.

The bounds of a task follow from its position alone, since the task is seeded by them. If the fragment reads a
sequential node, each task also carries its share of that sequential node's items.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence

from feedline.data.columns import concat, paired
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item
from feedline.tasks.fragment import Fragment
from feedline.tasks.indexed import ENDLESS
from feedline.tasks.sequential import Chunks, Runner, SequentialNode
from feedline.tasks.stages import Stage
from feedline.tasks.task import Compute

_SPACING = 32  # items for each resume point, at least; or those of a long prefetch would not all be kept

_Tasks = Generator[Compute | None, None, None]  # as `Runner.results` takes them


class ParallelMap(SequentialNode):
    """The results of a fragment, in order. Its tasks name the fragment by `number`, its place in the program."""

    def __init__(self, number: int, fragment: Fragment) -> None:
        self.number, self.fragment, self.node, self.size = number, fragment, fragment.node, fragment.size
        self.length = self.node.length
        counted = self.node
        while not counted.aligned:  # behind a filter, tasks cover the positions of its input
            assert isinstance(counted, Stage)
            counted = counted.child
        self.positions = counted.length
        if self.node.given is None:
            self.finite = self.positions != ENDLESS
        else:
            self.inputs, self.finite = [self.node.given.upstream], self.node.given.upstream.finite

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        if self.node.aligned:
            first = count - count % self.size  # tasks keep their bounds, by which they are seeded
            at = Bookmark(first, count - first)
        else:
            at = log.find(self, seed, count)
            first = at.point[0] if at.point else 0
        if (given := self.node.given) is None:
            return at
        taken, end = first * self.node.grain, log.find(given, seed, 1).point  # its last task may have been short
        return at._replace(inner=[given.upstream.bookmark(log, seed, min([taken, *end]))])

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        first, made = at.point[0] if at.point else at.start, at.start
        tasks = (
            self._fed_tasks(runner, seed, first, at.child()) if self.node.given else self._indexed_tasks(seed, first)
        )
        if self.node.aligned:
            yield from self._items(runner, tasks)
            return
        runner.resume_log.record(self, seed, made, first)
        earlier = 0  # outputs of a task that comes in parts
        with contextlib.closing(tasks), contextlib.closing(runner.results(tasks)) as results:
            for result in results:
                if result is None:
                    yield []
                    continue
                counts = [earlier + result.counts[0], *result.counts[1:]]
                earlier = counts.pop() if result.paused else 0
                for outputs in counts:
                    first, made = first + self.size, made + outputs
                    if made % _SPACING < outputs:
                        runner.resume_log.record(self, seed, made, first)
                if not self.finite:
                    runner.note_output(getattr(self.node, "name", "the pipeline"), bool(result.names))
                yield paired(result.names, result.elements)

    def visit(self, runner: Runner, seed: int, positions: Iterable[int]) -> Chunks:
        """These positions of an indexed fragment, in place of all of them in order."""
        tasks = (Compute(self.number, seed, at, at + 1) for at in positions)
        return self._items(runner, tasks)

    @staticmethod
    def _items(runner: Runner, tasks: _Tasks) -> Chunks:
        with contextlib.closing(tasks), contextlib.closing(runner.results(tasks)) as results:
            for result in results:
                yield [] if result is None else paired(result.names, result.elements)

    def _indexed_tasks(self, seed: int, first: int) -> _Tasks:
        assert self.positions is not None
        for start in itertools.count(first, self.size):
            if start >= self.positions:
                return
            yield Compute(self.number, seed, start, int(min(start + self.size, self.positions)))

    def _fed_tasks(self, runner: Runner, seed: int, first: int, at: Bookmark) -> _Tasks:
        assert self.node.given is not None
        starts = itertools.count(first, self.size)
        grain = self.node.grain
        chunks = self.node.given.upstream.resume(runner, seed, at)
        groups = regroup(chunks, self.size * grain, grain)
        with contextlib.closing(groups):
            for items in groups:
                if items:
                    start = next(starts)
                    if len(items) < self.size * grain:
                        runner.resume_log.record(self.node.given, seed, 0, start * grain + len(items))
                    yield Compute(self.number, seed, start, start + -(-len(items) // grain), items)
                else:
                    yield None


def regroup(chunks: Chunks, size: int, grain: int) -> Chunks:
    """The same items in chunks of `size`, bar the last. Before an error come those that make whole grains."""
    held: list[Sequence[Item]] = []
    count = 0
    try:
        for chunk in chunks:
            if chunk:
                held.append(chunk)
                count += len(chunk)
            if count < size:
                yield []
                continue
            items, whole = concat(held), count - count % size
            held, count = [items[whole:]], count % size
            for start in range(0, whole, size):
                yield items[start : start + size]
            del items  # or its buffers would be held until more have come
    except Exception:
        yield concat(held)[: count - count % grain]
        raise
    finally:
        chunks.close()
    if count:
        yield concat(held)
