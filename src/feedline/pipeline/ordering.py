"""`take`, `skip`, `shuffle`, `repeat` and `concat`, for elements that can only be read in order."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from feedline.errors import DataError
from feedline.pipeline.bookmarks import BEGINNING, Bookmark, Trail
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.flows import Chunks, Filtered, Flow, Runner, loosened
from feedline.pipeline.run import Item
from feedline.pipeline.seeds import generator
from feedline.pipeline.steps import Length, lap_key

EMPTY_LAP = "a lap of .repeat() is empty. If it repeats a stream, its function must make a new iterator on each call."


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
                kept, failures = [(kept[0][0], Flawed(NOTHING, failures).holding(kept[0][1])), *kept[1:]], []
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
