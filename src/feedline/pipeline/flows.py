"""The ordered part of a plan, which runs beside the consumer and holds none of the user's code.

A flow yields chunks of items and never blocks: an empty chunk means that nothing is ready yet.
"""

import abc
import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from feedline.errors import CheckpointError, DataError
from feedline.pipeline.bookmarks import BEGINNING, Bookmark, Trail
from feedline.pipeline.columns import Columns
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.run import Item
from feedline.pipeline.seeds import generator
from feedline.pipeline.stacking import Rows
from feedline.pipeline.steps import ENDLESS, Length, Step, lap_key
from feedline.pipeline.structure import own, size_of
from feedline.pipeline.tasks import Compute, Read, Task

Chunks = Generator[list[Item], None, None]

EMPTY_LAP = "a lap of .repeat() is empty. If it repeats a stream, its function must make a new iterator on each call."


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
    trail: Trail
    exact: bool  # the pass goes on from a place that this rank has been at, so the data must reach that far
    waiting: bool  # set by a flow that has nothing to give until something comes from outside

    def results(self, tasks: Iterator[Task | None], ahead: int | None = None) -> Generator[Any, None, None]:
        """The result of each task, in order. None, going in or coming out, means "not yet"."""

    def readers(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        """Cursors that no other open stream has."""

    def close_shard(self, last: Read) -> None:
        """Nothing more is wanted of a shard that has not ended."""

    def note_output(self, stage: str, found: bool) -> None:
        """Raises if a stage that may never end has let nothing through for too long."""


class Flow(abc.ABC):
    length: Length = None
    finite = False  # known to end

    @abc.abstractmethod
    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        """The items from `at.start` on."""

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        """The way to its item `count`, in a pass that has got that far."""
        return trail.find(self, key, count)

    def resume(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        return without_first(self.chunks(runner, key, at), at.skip, runner.exact)


def without_first(chunks: Chunks, count: int, exact: bool) -> Chunks:
    return _dropping(chunks, count, exact) if count else chunks


def _dropping(chunks: Chunks, unwanted: int, exact: bool) -> Chunks:
    with contextlib.closing(chunks):
        while unwanted > 0 and (chunk := next(chunks, None)) is not None:
            yield chunk[unwanted:]
            unwanted -= len(chunk)
        if unwanted > 0 and exact:
            raise CheckpointError(
                "the data ends before the place that the state is of, so it has changed. Restore it, or begin the "
                "epoch anew with a new loader and set_epoch(state['epoch'])."
            )
        chunk = None  # or its buffers would be held for the whole pass
        yield from chunks


class Fed(Flow):
    """The elements of the pass's `Feed`, named by their positions."""

    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        feed, positions = runner.feed, itertools.count()
        while not feed.ended or feed.elements:
            runner.waiting |= not feed.elements
            yield [(next(positions), feed.elements.popleft()) for _ in range(len(feed.elements))]
        if feed.error is not None:
            raise feed.error


class Lane(Flow):
    """The results of a segment, `size` positions to a task."""

    def __init__(self, segment: int, step: Step, size: int, positions: Length) -> None:
        self.segment, self.step, self.size, self.positions = segment, step, size, positions
        self.length = step.length
        self.finite = step.given.flow.finite if step.given else positions != ENDLESS

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        if self.step.aligned:
            first = count - count % self.size  # tasks keep their bounds, by which they are seeded
            at = Bookmark(first, count - first)
        else:
            at = trail.find(self, key, count)
            first = at.mark[0] if at.mark else 0
        if (given := self.step.given) is None:
            return at
        taken, end = first * self.step.grain, trail.find(given, key, 1).mark  # its last task may have been short
        return at._replace(inner=[given.flow.bookmark(trail, key, min([taken, *end]))])

    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        first, made = at.mark[0] if at.mark else at.start, at.start
        tasks = self._fed_tasks(runner, key, first, at.child()) if self.step.given else self._indexed_tasks(key, first)
        if self.step.aligned:
            yield from self._items(runner, tasks)
            return
        runner.trail.leave(self, key, made, first)
        with contextlib.closing(tasks), contextlib.closing(runner.results(tasks)) as results:
            for result in results:
                items = [] if result is None else list(zip(result[0], result[1]))
                if result is not None:
                    for count in result[2]:
                        first, made = first + self.size, made + count
                        if count:
                            runner.trail.leave(self, key, made, first)
                    if not self.finite:
                        runner.note_output(getattr(self.step, "name", "the pipeline"), bool(items))
                yield items

    def visit(self, runner: Runner, key: int, positions: Iterable[int]) -> Chunks:
        """These positions of an indexed segment, in place of all of them in order."""
        return self._items(runner, (Compute(self.segment, key, at, at + 1) for at in positions))

    @staticmethod
    def _items(runner: Runner, tasks: Generator[Compute | None, None, None]) -> Chunks:
        with contextlib.closing(tasks), contextlib.closing(runner.results(tasks)) as results:
            for result in results:
                yield [] if result is None else list(zip(result[0], result[1]))

    def _indexed_tasks(self, key: int, first: int) -> Generator[Compute | None, None, None]:
        assert self.positions is not None
        for start in itertools.count(first, self.size):
            if start >= self.positions:
                return
            yield Compute(self.segment, key, start, int(min(start + self.size, self.positions)))

    def _fed_tasks(self, runner: Runner, key: int, first: int, at: Bookmark) -> Generator[Compute | None, None, None]:
        assert self.step.given is not None
        starts = itertools.count(first, self.size)
        grain = self.step.grain
        groups = regroup(self.step.given.flow.resume(runner, key, at), self.size * grain, grain)
        with contextlib.closing(groups):
            for items in groups:
                if items:
                    start = next(starts)
                    if len(items) < self.size * grain:
                        runner.trail.leave(self.step.given, key, 0, start * grain + len(items))
                    yield Compute(self.segment, key, start, start + -(-len(items) // grain), Columns(items))
                else:
                    yield None


def regroup(chunks: Chunks, size: int, grain: int) -> Chunks:
    """The same items in chunks of `size`, bar the last. Before an error come those that make whole grains."""
    held: list[Item] = []
    try:
        for chunk in chunks:
            held += chunk
            whole = len(held) - len(held) % size
            for start in range(0, whole, size):
                yield held[start : start + size]
            del held[:whole]
            if not whole:
                yield []
    except Exception:
        yield held[: len(held) - len(held) % grain]
        raise
    finally:
        chunks.close()
    if held:
        yield held


class Filtered(Flow):
    """A flow over one other."""

    def __init__(self, child: Flow, length: Length) -> None:
        self.child, self.length, self.finite = child, length, child.finite

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        """Its landmarks begin with the position in the child."""
        at = trail.find(self, key, count)
        return self.over_child(trail, key, at, at.mark[0]) if at.mark else at

    def over_child(self, trail: Trail, key: int, at: Bookmark, position: int) -> Bookmark:
        return at._replace(inner=[self.child.bookmark(trail, key, position)])

    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        if at.mark:
            runner.trail.leave(self, key, at.start, *at.mark)
        with contextlib.closing(self.child.resume(runner, key, at.child())) as chunks:
            yield from self.transform(chunks, runner, key, at)

    @abc.abstractmethod
    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks: ...


def loosened(chunk: list[Item]) -> list[Item]:
    """For items that will be held for long: the large arrays of a chunk share a buffer, and one would pin them all."""
    if len(chunk) > 8 and size_of(chunk[0][1]) >= Rows.LARGE // 2:
        return [(sample, own(value)) for sample, value in chunk]
    return chunk


class Take(Filtered):
    def __init__(self, child: Flow, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count, self.finite = count, True

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        return self.over_child(trail, key, Bookmark(count), min(count, self.count))

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        wanted = self.count - at.start
        while wanted > 0 and (chunk := next(chunks, None)) is not None:
            yield chunk[:wanted]
            wanted -= len(chunk)


class Skip(Filtered):
    def __init__(self, child: Flow, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count = count

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        return self.over_child(trail, key, Bookmark(count), count + self.count) if count else BEGINNING

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        unwanted = 0 if at.start else self.count
        failures: list[Failure] = []  # a failure may have moved the cut, so it is reported all the same
        for chunk in chunks:
            failures += (f for _, value in chunk[:unwanted] if type(value) is Flawed for f in value.failures)
            kept, unwanted = chunk[unwanted:], max(0, unwanted - len(chunk))
            if kept and failures:
                kept[0], failures = (kept[0][0], Flawed(NOTHING, failures).holding(kept[0][1])), []
            yield kept
        if failures:
            yield [(None, Flawed(NOTHING, failures))]


class Window(Filtered):
    """Shuffles through a buffer: each new item takes the place of a random one, which goes out."""

    _DRAWS = 1024

    def __init__(self, child: Flow, size: int, number: int) -> None:
        super().__init__(child, child.length)
        self.size, self.number = size, number

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        """Its landmarks give the oldest item held. It begins by taking that in, with stand-ins for all before."""
        at = trail.find(self, key, count)
        if not at.mark or (start := at.mark[0] - self.size) <= 0:
            return Bookmark(0, count)
        return self.over_child(trail, key, Bookmark(start, count - start), at.mark[0])

    def _slots(self, rng: np.random.Generator, trail: Trail, key: int, start: int) -> Iterator[list[int]]:
        """Drawn in fixed blocks, so that how the items were chunked can't matter."""
        stride = max(16, min(self._DRAWS, 1 << self.size.bit_length() >> 2))
        came_at = np.zeros(self.size, np.int64)
        for block in itertools.count(0, self._DRAWS):
            slots = rng.integers(self.size, size=self._DRAWS)
            for made in range(block, block + self._DRAWS, stride) if block + self._DRAWS > start else ():
                trail.leave(self, key, made, int(came_at.min()))
                first = max(made, start)
                some = slots[first - block : made + stride - block]
                came_at[some] = np.arange(len(some)) + first + self.size
                yield some.tolist()

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        rng = generator(key, "window", self.number)
        slots = itertools.chain.from_iterable(self._slots(rng, runner.trail, key, at.start))
        held: list[Item] = [(None, None)] * self.size if at.start else []
        for chunk in map(loosened, chunks):
            room = self.size - len(held)
            held += chunk[:room]
            out = []
            for item, slot in zip(chunk[room:], slots):
                out.append(held[slot])
                held[slot] = item
            yield out
        yield [held[index] for index in rng.permutation(len(held)).tolist()]


class InTurn(Flow):
    """Parts one after another. A landmark is the number of the part that begins there."""

    count: int | None  # of parts
    may_be_empty = True

    @abc.abstractmethod
    def part(self, number: int, key: int) -> tuple[Flow, int]:
        """A part's flow, and the key to read it with."""

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        at = trail.find(self, key, count)
        if not at.mark:
            return at
        flow, part_key = self.part(at.mark[0], key)
        inner = flow.bookmark(trail, part_key, at.skip)
        return Bookmark(at.start + inner.start, inner.skip, at.mark, [inner._replace(skip=0)])

    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        inner, made = at.child(), at.start
        for number in itertools.islice(itertools.count(), at.mark[0] if at.mark else 0, self.count):
            flow, part_key = self.part(number, key)
            before = made - inner.start
            runner.trail.leave(self, key, before, number)
            with contextlib.closing(flow.chunks(runner, part_key, inner)) as chunks:
                for chunk in chunks:
                    made += len(chunk)
                    yield chunk
            if made == before and not self.may_be_empty:
                raise DataError(EMPTY_LAP)
            inner = BEGINNING


class Laps(InTurn):
    may_be_empty = False

    def __init__(self, child: Flow, count: int | None, number: int, length: Length) -> None:
        self.child, self.count, self.number, self.length = child, count, number, length
        self.finite = child.finite and count is not None

    def part(self, number: int, key: int) -> tuple[Flow, int]:
        return self.child, lap_key(key, self.number, number)


class Chain(InTurn):
    def __init__(self, children: Sequence[Flow], length: Length) -> None:
        self.children, self.count, self.length = children, len(children), length
        self.finite = all(child.finite for child in children)

    def part(self, number: int, key: int) -> tuple[Flow, int]:
        return self.children[number], key
