"""What is left of an epoch that another number of ranks began.

No method of `Pipeline` makes this operator. `plan/resharding.py` does, when such a state is loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.order.permutation import Positions
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined


class Remainder(NamedTuple):
    """`world` ranks began the epoch and took `done` elements each. Later jobs took `offset` more between them."""

    world: int
    done: int
    offset: int = 0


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
        self.done, self.whole_rounds = done, 1 << 62 if endless else int(left.min())
        later = np.arange(self.whole_rounds, self.whole_rounds if endless else left.max())
        self.late_rounds, self.late_ranks = np.nonzero(later[:, None] < left)  # some ranks have run out by then

    def split(self, positions: Positions, key: int) -> tuple[Positions, Positions]:
        rounds, ranks = np.divmod(positions, len(self.children))
        if (late := rounds >= self.whole_rounds).any():
            places = positions[late] - self.whole_rounds * len(self.children)
            rounds[late], ranks[late] = self.whole_rounds + self.late_rounds[places], self.late_ranks[places]
        return ranks, rounds + self.done
