"""The ordered part of a plan, which runs beside the consumer and holds none of the user's code.

A flow yields chunks of items and never blocks: an empty chunk means that nothing is ready yet.
"""

import abc
import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol

from feedline.errors import DataError
from feedline.pipeline.columns import Columns
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.run import Item
from feedline.pipeline.seeds import generator
from feedline.pipeline.stacking import Rows
from feedline.pipeline.steps import ENDLESS, Length, Step, lap_key
from feedline.pipeline.structure import own, size_of
from feedline.pipeline.tasks import Compute, Portion, Read, Stream, Task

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
    def chunks(self, runner: Runner, key: int) -> Chunks: ...


class Fed(Flow):
    """The elements of the pass's `Feed`, named by their positions."""

    def chunks(self, runner: Runner, key: int) -> Chunks:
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

    def chunks(self, runner: Runner, key: int, visit: Iterable[int] | None = None) -> Chunks:
        """`visit` gives the positions of an indexed segment to compute, in place of all of them in order."""
        if visit is not None:
            tasks: Generator[Compute | None, None, None] = (Compute(self.segment, key, at, at + 1) for at in visit)
        else:
            tasks = self._fed_tasks(runner, key) if self.step.given else self._indexed_tasks(key)
        with contextlib.closing(tasks), contextlib.closing(runner.results(tasks)) as results:
            for result in results:
                items = [] if result is None else list(zip(*result))
                if result is not None and not self.step.aligned and not self.finite:
                    runner.note_output(getattr(self.step, "name", "the pipeline"), bool(items))
                yield items

    def _indexed_tasks(self, key: int) -> Generator[Compute, None, None]:
        assert self.positions is not None
        for start in itertools.count(0, self.size):
            if start >= self.positions:
                return
            yield Compute(self.segment, key, start, int(min(start + self.size, self.positions)))

    def _fed_tasks(self, runner: Runner, key: int) -> Generator[Compute | None, None, None]:
        assert self.step.given is not None
        starts = itertools.count(0, self.size)
        grain = self.step.grain
        groups = regroup(self.step.given.flow.chunks(runner, key), self.size * grain, grain)
        with contextlib.closing(groups):
            for items in groups:
                if items:
                    start = next(starts)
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


class Interleave(Flow):
    """A stream's shards, `width` of them open at a time, giving one element each in turn."""

    def __init__(self, number: int, stream: Stream, size: int, width: int, length: Length) -> None:
        self.number, self.stream, self.size, self.length = number, stream, size, length
        self.width = min(width, stream.shard_count)
        self.finite = length is not None

    def chunks(self, runner: Runner, key: int) -> Chunks:
        count = 0
        with runner.readers(self.width) as cursors, contextlib.closing(self._turns(runner, key, cursors)) as chunks:
            for chunk in chunks:
                count += len(chunk)
                if self.length is not None and count > self.length:
                    yield chunk[: len(chunk) - count + int(self.length)]
                    raise DataError(f"{self.stream.name} has more than the {self.length} elements that length= says")
                yield chunk
        if self.length is not None and count < self.length:
            raise DataError(f"{self.stream.name} ended after {count} elements, but length= says {self.length}")

    def _turns(self, runner: Runner, key: int, cursors: list[int]) -> Chunks:
        shards = iter(range(self.stream.shard_count))
        turns = deque((cursor, self._shard(runner, key, next(shards), cursor), deque[Item]()) for cursor in cursors)
        if self.stream.shard_count == 1:
            yield from turns[0][1]
            return
        ready: list[Item] = []
        try:
            for _, chunks, held in turns:
                held += next(chunks)  # sets every reader going before the first is waited for
            while turns:
                cursor, chunks, held = turns[0]
                if held:
                    ready.append(held.popleft())
                    turns.rotate(-1)
                    continue
                if ready:
                    yield ready
                    ready = []
                if (chunk := next(chunks, None)) is not None:
                    held += chunk
                    if not chunk:
                        yield []
                elif (shard := next(shards, None)) is not None:
                    turns[0] = cursor, self._shard(runner, key, shard, cursor), held
                else:
                    turns.popleft()
        finally:
            for _, chunks, _ in turns:
                chunks.close()

    def _shard(self, runner: Runner, key: int, shard: int, cursor: int) -> Chunks:
        first = Read(self.number, key, 0, self.size, runner.epoch, shard, cursor)
        tasks = (first._replace(start=start, stop=start + self.size) for start in itertools.count(0, self.size))
        results = runner.results(tasks, ahead=max(3, 32 // self.width))
        position, ended, sample = 0, False, self.stream.sample
        try:
            while not ended:
                portion: Portion | None = next(results)
                if portion is None:
                    yield []
                    continue
                ended = len(portion.elements) < self.size
                yield [(sample(shard, at), element) for at, element in enumerate(portion.elements, position)]
                position += len(portion.elements)
                if portion.failure is not None:
                    raise portion.failure.surrender()
        except GeneratorExit:
            results.close()
            if not ended:
                runner.close_shard(first)
            raise
        finally:
            results.close()


class Filtered(Flow):
    """A flow over one other."""

    def __init__(self, child: Flow, length: Length) -> None:
        self.child, self.length, self.finite = child, length, child.finite

    def chunks(self, runner: Runner, key: int) -> Chunks:
        with contextlib.closing(self.child.chunks(runner, key)) as chunks:
            yield from self.transform(chunks, key)

    @abc.abstractmethod
    def transform(self, chunks: Chunks, key: int) -> Chunks: ...


def loosened(chunk: list[Item]) -> list[Item]:
    """For items that will be held for long: the large arrays of a chunk share a buffer, and one would pin them all."""
    if len(chunk) > 8 and size_of(chunk[0][1]) >= Rows.LARGE // 2:
        return [(sample, own(value)) for sample, value in chunk]
    return chunk


class Take(Filtered):
    def __init__(self, child: Flow, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count, self.finite = count, True

    def transform(self, chunks: Chunks, key: int) -> Chunks:
        wanted = self.count
        while wanted > 0 and (chunk := next(chunks, None)) is not None:
            yield chunk[:wanted]
            wanted -= len(chunk)


class Skip(Filtered):
    def __init__(self, child: Flow, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count = count

    def transform(self, chunks: Chunks, key: int) -> Chunks:
        unwanted = self.count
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

    def transform(self, chunks: Chunks, key: int) -> Chunks:
        rng = generator(key, "window", self.number)
        # Drawn in fixed blocks, so that how the items were chunked can't matter.
        slots = itertools.chain.from_iterable(
            rng.integers(self.size, size=self._DRAWS).tolist() for _ in itertools.count()
        )
        held: list[Item] = []
        for chunk in map(loosened, chunks):
            room = self.size - len(held)
            held += chunk[:room]
            out = []
            for item, slot in zip(chunk[room:], slots):
                out.append(held[slot])
                held[slot] = item
            yield out
        yield [held[index] for index in rng.permutation(len(held)).tolist()]


class Laps(Flow):
    def __init__(self, child: Flow, count: int | None, number: int, length: Length) -> None:
        self.child, self.count, self.number, self.length = child, count, number, length
        self.finite = child.finite and count is not None

    def chunks(self, runner: Runner, key: int) -> Chunks:
        for lap in itertools.islice(itertools.count(), self.count):
            empty = True
            with contextlib.closing(self.child.chunks(runner, lap_key(key, self.number, lap))) as chunks:
                for chunk in chunks:
                    empty = empty and not chunk
                    yield chunk
            if empty:
                raise DataError(EMPTY_LAP)


class Chain(Flow):
    def __init__(self, children: Sequence[Flow], length: Length) -> None:
        self.children, self.length = children, length
        self.finite = all(child.finite for child in children)

    def chunks(self, runner: Runner, key: int) -> Chunks:
        for child in self.children:
            yield from child.chunks(runner, key)
