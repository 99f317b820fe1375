"""`.shard()`: one rank's part of the elements, which is every `world`th.

A rank avoids making the others' elements where it can: by arithmetic on positions, by dealing out the keys of a custom
order, or by reading only some of a stream's shards. Otherwise it reads everything and keeps its own.
A shuffle of blocks before it is told the number of ranks, and puts every `world`th element in one stretch.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.data.failures import Failed
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.ordered_source import looked_up
from feedline.ops.redealing import Job, redealt
from feedline.ops.stream import Interleave
from feedline.order.permutation import Positions
from feedline.order.ranks import WHOLE, ShardSpec, find_shard_spec
from feedline.tasks.batching import Lookup
from feedline.tasks.bookmarks import BEGINNING, Bookmark, ResumeLog
from feedline.tasks.context import Item
from feedline.tasks.indexed import IndexedNode, Length, Moved
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential, without_first

_UNSKIPPABLE = (
    "a failure before .shard() can't be skipped if the number of elements depends on the data, as the ranks might "
    "then disagree. Shard first, or catch the error in your function."
)


@dataclass(frozen=True, eq=False)
class Shard(Operator):
    given: ShardSpec | None  # without one, each pass asks the job
    even: bool  # the last elements are dropped, so that all ranks get equally many
    fragile: bool  # the number of elements in its input depends on the data
    # For the rest of an epoch that a state has begun:
    jobs: tuple[Job, ...] = ()  # those that have had a hand in it, if they differed in size
    origin: Bookmark | None = None  # of the input, at or before the offset
    done: int = 0  # how many each rank of the first of those jobs took. The offset includes them.

    commutes = True
    only_moves = True

    def ranks(self, downstream: int) -> int:
        return self._first_world()

    def _first_world(self) -> int:
        """The number of ranks that began the epoch."""
        return self.jobs[0].world if self.jobs else self.shard_spec(WHOLE).world

    def key_values(self) -> list[object]:
        return [] if self.given is None else [self.given.rank, self.given.world]

    def shard_spec(self, of_inputs: ShardSpec) -> ShardSpec:
        return self.given or find_shard_spec()

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node], shard_spec = inputs, context.shard_spec
        if nodes := seekable_nodes(inputs):
            whole = redealt(nodes[0], self.jobs) if context.order.version > 1 else nodes[0]
            return IndexedShard(whole, shard_spec, self.even)
        if isinstance(node, Lookup) and node.given is not None:
            keys = SequentialShard(node.given.upstream, shard_spec, self.even, False, self.origin)
            return looked_up(keys, node.source, node.collation, context)
        if isinstance(node, Interleave) and deals_whole_shards(node, self.even, self._first_world()):
            if self.jobs:
                world = self.jobs[0].world
                rest = shard_spec._replace(offset=shard_spec.offset - self.done * world)
                return SequentialShard(_LeftByRanks(node, world, self.done), rest, self.even, self.fragile)
            rotates = context.demand.repeated and context.order.version > 1
            return Interleave(node.number, node.stream, node.size, None, shard_spec, rotates)
        ordered = context._replace(shard_spec=WHOLE).sequential(
            node
        )  # every rank must draw alike in what they all make
        return SequentialShard(ordered, shard_spec, self.even, self.fragile, self.origin)


def deals_whole_shards(node: Node, even: bool, world: int) -> bool:
    """Whether each of so many ranks reads shards of its own of this node, and nothing of the others'."""
    return isinstance(node, Interleave) and not even and node.length is None and node.stream.shard_count >= world


def share_of(length: Length, shard_spec: ShardSpec, even: bool) -> Length:
    """How many of `length` elements a rank gets."""
    if not isinstance(length, int):
        return length
    left = max(0, length - shard_spec.offset)
    return left // shard_spec.world if even else len(range(shard_spec.rank, left, shard_spec.world))


class _LeftByRanks(SequentialNode):
    """What `world` ranks that read shards of their own had left after `done` elements each, one of each in turn.

    Nobody knows where the other ranks were inside their shards, so all are read again from the start.
    """

    def __init__(self, whole: Interleave, world: int, done: int) -> None:
        self.inputs, self.finite, self._done = [whole], whole.finite, done
        self._ranks = [
            Interleave(whole.number, whole.stream, whole.size, None, ShardSpec(rank, world)) for rank in range(world)
        ]

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        with contextlib.ExitStack() as stack:
            turns: deque[tuple[Chunks, deque[Item]]] = deque()
            for rank in self._ranks:
                left = without_first(rank.chunks(runner, seed, BEGINNING), self._done, exact=False)
                turns.append((stack.enter_context(contextlib.closing(left)), deque()))
            while turns:
                ready = []
                while turns[0][1]:
                    ready.append(turns[0][1].popleft())
                    turns.rotate(-1)
                yield ready
                chunks, held = turns[0]
                if (chunk := next(chunks, None)) is None:
                    turns.popleft()
                else:
                    held.extend(chunk)


class IndexedShard(Moved):
    """Maps a rank's own positions to every `world`th position of its child."""

    def __init__(self, child: IndexedNode, shard_spec: ShardSpec, even: bool) -> None:
        super().__init__(child, share_of(child.length, shard_spec, even))
        self.shard_spec, self.even = shard_spec, even
        if child.blocks and isinstance(self.length, int) and self.length:
            first, world = shard_spec.position(0), shard_spec.world
            self.blocks = child.blocks.moved(lambda edges: -((first - edges) // world)).sliced(0, self.length)

    def in_blocks(self) -> IndexedNode:
        """Every rank rearranges the whole alike, so their parts stay disjoint."""
        return IndexedShard(self.child.in_blocks(), self.shard_spec, self.even)

    def move(self, positions: Positions, seed: int) -> Positions:
        return positions * self.shard_spec.world + self.shard_spec.position(0)


class SequentialShard(UnarySequential):
    """Reads all the items of its child, and keeps this rank's.

    It is `fragile` behind a filter or the like, where a failure on one rank would shift what that rank takes. If it
    begins at an offset, `origin` is a short cut to there.
    """

    def __init__(
        self, child: SequentialNode, shard_spec: ShardSpec, even: bool, fragile: bool, origin: Bookmark | None = None
    ) -> None:
        super().__init__(child, share_of(child.length, shard_spec, even))
        self.shard_spec, self.even, self.fragile = shard_spec, even, fragile and shard_spec.world > 1
        self.origin = origin

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        start = max(0, count - 1)  # the round after it may not exist
        at, position = Bookmark(start, count - start), self.shard_spec.offset + start * self.shard_spec.world
        if self.origin is not None and not start:
            return at._replace(inner=[self.origin._replace(skip=position - self.origin.start)])
        return self.over_child(log, seed, at, position)

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        rank, world, _ = self.shard_spec
        held: list[Item] = []  # a round that may never be completed
        for chunk in chunks:
            is_failed = [type(value) is Failed for _, value in chunk] if self.fragile else []
            sound = is_failed.index(True) if True in is_failed else len(chunk)
            held += chunk[:sound]
            whole = len(held) - len(held) % world
            yield held[rank:whole:world]
            del held[:whole]
            if sound < len(chunk):
                raise chunk[sound][1].failures[0].surrender(_UNSKIPPABLE)
        if not self.even:
            yield held[rank:][:1]
