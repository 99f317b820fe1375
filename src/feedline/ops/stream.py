"""`stream(fn)`: data that can only be read in order, from one iterator or from one for each shard.

Each open shard has its iterator in one worker, and `Read` tasks ask it for the next elements. The sequential node takes
one element of each open shard in turn, so the order doesn't depend on which worker is faster.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.columns import interleaved, paired
from feedline.errors import DataError
from feedline.ops.base import Context, Opened, SourceOperator, UserObject
from feedline.order.ranks import WHOLE, ShardSpec
from feedline.order.seeds import derive
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import Item
from feedline.tasks.indexed import Length
from feedline.tasks.program import Stream
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, without_first
from feedline.tasks.stages import Function
from feedline.tasks.task import Read

OPEN_SHARDS = 8  # fixed, because the order of a stream may not depend on the machine


@dataclass(frozen=True, eq=False)
class StreamSource(SourceOperator):
    function: Function
    shards: Sequence[object] | None  # the function's argument for each shard; None calls it once, with none
    length: int | None  # as the user has promised

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [(name, self.function), ("shards", self.shards)]

    def may_be_endless(self) -> bool:
        return self.length is None

    def open(self, context: Context) -> Opened:
        count = 1 if self.shards is None else len(self.shards)
        opener = functools.partial(_open_stream, self.function, self.shards)
        stream = Stream(self.label, opener, count, regrouped=context.group > 1, longest_read=context.demand.outputs)
        interleave = Interleave(context.first_stream, stream, context.group, self.length)
        return Opened(interleave, lengths=[count, self.length])


def _open_stream(function: Function, shards: Sequence[Any] | None, shard: int, epoch: int, seed: int) -> Iterator[Any]:
    yield from function() if shards is None else function(shards[shard])


@dataclass(slots=True)
class _Open:
    """A shard that is being read."""

    shard: int
    cursor: int
    chunks: Chunks
    given: int
    held: Sequence[Item] = ()

    def take(self, count: int) -> Sequence[Item]:
        taken, self.held, self.given = self.held[:count], self.held[count:], self.given + count
        return taken


class Interleave(SequentialNode):
    """A stream's shards, up to `OPEN_SHARDS` of them open at a time, giving one element each in turn.

    A resume point is how many shards have been opened, then each open one and how much of it has been given.
    """

    def __init__(
        self, number: int, stream: Stream, size: int, length: Length, part: ShardSpec = WHOLE, rotates: bool = False
    ) -> None:
        """A task reads `size` elements. With a `part`, a rank reads only its own shards: others in each lap, if it
        `rotates`. Or those of the ranks that have fewer would come round more often."""
        self.number, self.stream, self.size, self.length = number, stream, size, length
        self.part, self.rotates = part, rotates
        self.finite = length is not None

    def _shards(self, seed: int) -> range:
        rank, world, _ = self.part
        if self.rotates:
            rank = (rank + derive(seed, "shards", self.number)) % world
        return range(rank, self.stream.shard_count, world)

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        count, width = at.start, min(OPEN_SHARDS, len(self._shards(seed)))
        with runner.readers(width) as cursors, contextlib.closing(self._turns(runner, seed, cursors, at)) as chunks:
            for chunk in chunks:
                count += len(chunk)
                if self.length is not None and count > self.length:
                    yield chunk[: len(chunk) - count + int(self.length)]
                    raise DataError(f"{self.stream.name} has more than the {self.length} elements that length= says")
                yield chunk
        if self.length is not None and count < self.length:
            raise DataError(f"{self.stream.name} ended after {count} elements, but length= says {self.length}")

    def _turns(self, runner: Runner, seed: int, cursors: list[int], at: Bookmark) -> Chunks:
        def open_shard(cursor: int, shard: int, given: int = 0) -> _Open:
            chunks = self._shard(runner, seed, shard, cursor, len(cursors))
            return _Open(shard, cursor, without_first(chunks, given, runner.exact), given)

        def record_resume_point() -> None:
            places = (number for turn in turns for number in (turn.shard, turn.given))
            runner.resume_log.record(self, seed, made, opened, *places)

        shards = self._shards(seed)
        if len(shards) == 1:
            yield from self._shard(runner, seed, shards[0], cursors[0], 1)
            return
        if at.point:
            opened, turns = at.point[0], deque(map(open_shard, cursors, at.point[1::2], at.point[2::2]))
        else:
            opened, turns = len(cursors), deque(map(open_shard, cursors, shards))
        made = at.start
        record_resume_point()
        try:
            for turn in turns:
                turn.held = next(turn.chunks)  # sets every reader going before the first is waited for
            while turns:
                if stocked := list(itertools.takewhile(lambda turn: turn.held, turns)):
                    rounds = min(len(turn.held) for turn in turns) or 1
                    made += rounds * len(stocked)
                    turns.rotate(-len(stocked))
                    yield interleaved([turn.take(rounds) for turn in stocked])
                    continue
                turn = turns[0]
                if (chunk := next(turn.chunks, None)) is not None:
                    turn.held = chunk
                    if not chunk:
                        yield []
                    continue
                if opened < len(shards):
                    turns[0], opened = open_shard(turn.cursor, shards[opened]), opened + 1
                else:
                    turns.popleft()
                record_resume_point()
        finally:
            for turn in turns:
                turn.chunks.close()

    def _shard(self, runner: Runner, seed: int, shard: int, cursor: int, width: int) -> Chunks:
        first = Read(self.number, seed, 0, self.size, runner.epoch, shard, cursor)
        size, asked = self.size, deque[int]()

        def reads() -> Iterator[Read]:
            start = 0
            while True:
                asked.append(size)
                read = first._replace(start=start, stop=start + size)
                yield read
                start = read.stop

        results = runner.portions(reads(), ahead=max(3, 32 // width))
        position, ended = 0, False
        try:
            while not ended:
                portion = next(results)
                if portion is None:
                    yield []
                    continue
                count = asked.popleft()
                ended = len(portion.elements) < count
                # Before a flat_map each element may be huge, so reads begin with one, and grow while they are light.
                size = min(2 * count, self.stream.longest_read) if portion.is_light else count // 2
                size = max(size, self.size)
                positions = range(position, position + len(portion.elements))
                yield paired(self.stream.samples(shard, positions), portion.elements)
                position = positions.stop
                if portion.failure is not None:
                    raise portion.failure.surrender()
        except GeneratorExit:
            results.close()
            if not ended:
                runner.close_shard(first)
            raise
        finally:
            results.close()
