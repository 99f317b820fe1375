"""`.shard()`: one rank's part of the elements, which is every `world`th.

A rank avoids making the others' elements where it can: by arithmetic on positions, by dealing out the keys of a custom
order, or by reading only some of a stream's shards. Otherwise it reads everything and keeps its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, Operator, indexed_steps
from feedline.ops.ordered_source import looked_up
from feedline.ops.stream import Interleave
from feedline.pipeline.batching import Lookup
from feedline.pipeline.blocks import Blocks
from feedline.pipeline.bookmarks import Bookmark, ResumeLog
from feedline.pipeline.failures import Flawed
from feedline.pipeline.flows import Chunks, Flow, Runner, UnaryFlow
from feedline.pipeline.permutation import Positions
from feedline.pipeline.ranks import WHOLE, Deal, find_deal
from feedline.pipeline.run import Item
from feedline.pipeline.steps import Length, Moved, Step

_UNSKIPPABLE = (
    "a failure before .shard() can't be skipped if the number of elements depends on the data, as the ranks might "
    "then disagree. IndexedShard first, or catch the error in your function."
)


@dataclass(frozen=True, eq=False)
class Shard(Operator):
    given: Deal | None  # without one, each pass asks the job
    even: bool  # the last elements are dropped, so that all ranks get equally many
    fragile: bool  # the number of elements in its input depends on the data

    commutes = True
    only_moves = True

    def deal(self, of_inputs: Deal) -> Deal:
        return self.given or find_deal()

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node], deal = inputs, context.deal
        if steps := indexed_steps(inputs):
            return IndexedShard(steps[0], deal, self.even)
        if isinstance(node, Lookup) and node.given is not None:
            keys = StreamShard(node.given.flow, deal, self.even, fragile=False)
            return looked_up(keys, node.source, node.collation, context)
        if isinstance(node, Interleave) and not self.even and node.length is None and len(node.shards) >= deal.world:
            return Interleave(node.number, node.stream, node.size, None, node.shards[deal.rank :: deal.world])
        whole = context._replace(deal=WHOLE).flow(node)  # every rank must draw alike in what they all make
        return StreamShard(whole, deal, self.even, self.fragile)


def share_of(length: Length, deal: Deal, even: bool) -> Length:
    """How many of `length` elements a rank gets."""
    if not isinstance(length, int):
        return length
    left = max(0, length - deal.offset)
    return left // deal.world if even else len(range(deal.rank, left, deal.world))


class IndexedShard(Moved):
    """Maps a rank's own positions to every `world`th position of its child."""

    def __init__(self, child: Step, deal: Deal, even: bool) -> None:
        super().__init__(child, share_of(child.length, deal, even))
        self.deal = deal
        if child.blocks and isinstance(self.length, int) and self.length:
            edges = -((deal.position(0) - child.blocks.edges) // deal.world)
            self.blocks = Blocks(edges, child.blocks.window).sliced(0, self.length)

    def move(self, positions: Positions, key: int) -> Positions:
        return positions * self.deal.world + self.deal.position(0)


class StreamShard(UnaryFlow):
    """Reads all the items of its child, and keeps this rank's.

    It is `fragile` behind a filter or the like, where a failure on one rank would shift what that rank takes.
    """

    def __init__(self, child: Flow, deal: Deal, even: bool, fragile: bool) -> None:
        super().__init__(child, share_of(child.length, deal, even))
        self.deal, self.even, self.fragile = deal, even, fragile and deal.world > 1

    def bookmark(self, log: ResumeLog, key: int, count: int) -> Bookmark:
        start = max(0, count - 1)  # the round after it may not exist
        return self.over_child(log, key, Bookmark(start, count - start), start * self.deal.world)

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        rank, world, _ = self.deal
        held: list[Item] = []  # a round that may never be completed
        for chunk in chunks:
            flawed = [type(value) is Flawed for _, value in chunk] if self.fragile else []
            sound = flawed.index(True) if True in flawed else len(chunk)
            held += chunk[:sound]
            whole = len(held) - len(held) % world
            yield held[rank:whole:world]
            del held[:whole]
            if sound < len(chunk):
                raise chunk[sound][1].failures[0].surrender(_UNSKIPPABLE)
        if not self.even:
            yield held[rank:][:1]
