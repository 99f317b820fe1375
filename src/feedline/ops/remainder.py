"""What is left of an epoch that a job of another size, or with another batch size, began.

No method of `Pipeline` makes these operators. `plan/resharding.py` does, when such a state is loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.shard import SequentialShard
from feedline.ops.take import SequentialTake
from feedline.order.permutation import Positions
from feedline.order.ranks import ShardSpec
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined, Slice
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.sequential import SequentialNode


@dataclass(frozen=True, eq=False)
class Resumed(Operator):
    """A rank's own elements, from `done` on. `origin` is a bookmark of them, at or before that."""

    done: int
    origin: Bookmark | None

    only_moves = True

    def shard_spec(self, of_inputs: ShardSpec) -> ShardSpec:
        """So that later draws go on, and don't begin again."""
        return of_inputs._replace(offset=of_inputs.offset + self.done * of_inputs.world)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        if nodes := seekable_nodes(inputs):
            assert nodes[0].length is not None
            return Slice(nodes[0], self.done, max(0, nodes[0].length - self.done))
        spec = context.shard_spec
        node = context._replace(shard_spec=spec._replace(offset=0)).sequential(inputs[0])
        origin = None if _makes_steps(node) or isinstance(node, SequentialShard) else self.origin
        return SequentialShard(node, ShardSpec(0, 1, self.done), even=False, fragile=False, origin=origin)


def _makes_steps(node: SequentialNode) -> bool:
    """Whether it is of the kind that the maps, batches and takes at the end of a pipeline become."""
    if isinstance(node, ParallelMap):
        return node.node.aligned and node.node.given is not None
    return isinstance(node, SequentialTake)


def under_steps(node: SequentialNode) -> list[SequentialNode]:
    """The way from a plan's last sequential node down to the one that gives the samples, past any shard."""
    way = [node]
    while _makes_steps(way[-1]):
        way.append(way[-1].inputs[0])
    return [*way, way[-1].inputs[0]] if isinstance(way[-1], SequentialShard) else way


@dataclass(frozen=True, eq=False)
class Remaining(Operator):
    """Its inputs are one pipeline, as each of the earlier ranks had it. Each had taken `done` elements."""

    done: int

    only_moves = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return IndexedRemaining(seekable_nodes(inputs), self.done)


class IndexedRemaining(Joined):
    """What each rank had yet to take, one element of each in turn."""

    def __init__(self, ranks: Sequence[IndexedNode], done: int) -> None:
        left = np.maximum(np.array([rank.length for rank in ranks]) - done, 0)
        endless = ranks[0].length == ENDLESS
        super().__init__(ranks, ENDLESS if endless else int(left.sum()))
        self.copies = len(ranks)
        self.done, self.whole_rounds = done, 1 << 62 if endless else int(left.min())
        later = np.arange(self.whole_rounds, self.whole_rounds if endless else left.max())
        self.late_rounds, self.late_ranks = np.nonzero(later[:, None] < left)  # some ranks have run out by then

    def split(self, positions: Positions, seed: int) -> tuple[Positions, Positions]:
        rounds, ranks = np.divmod(positions, len(self.children))
        if (late := rounds >= self.whole_rounds).any():
            places = positions[late] - self.whole_rounds * len(self.children)
            rounds[late], ranks[late] = self.whole_rounds + self.late_rounds[places], self.late_ranks[places]
        return ranks, rounds + self.done
