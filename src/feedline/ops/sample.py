"""`.sample(weights, n)`: `n` draws with replacement, in which each element's chance is its share of the weights.

The weights are laid end to end from 0 to 1. A hash of each position picks a point on that line, and the element there
is drawn. So any draw can be made on its own, as a shard and a resume need.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.order.permutation import Positions, permute
from feedline.order.seeds import derive
from feedline.tasks.indexed import IndexedNode, Moved

_POINTS = 1 << 52  # on the line; a float64 tells them all apart


@dataclass(frozen=True, eq=False)
class Sample(Operator):
    edges: NDArray[np.float64]  # as `edges_of` gives them
    count: int

    only_moves = True

    def series(self, inputs: Sequence[Node]) -> str:
        return "sample"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = seekable_nodes(inputs)
        if node.length != len(self.edges) - 1 and not context.guessed:
            raise DataError(
                f".sample() has {len(self.edges) - 1:,} weights for {node.length:,} elements. Give one for each "
                "element; for a weight for each class, write class_weights[labels]."
            )
        return IndexedSample(node, self.edges, self.count, context.number)


def edges_of(weights: ArrayLike) -> NDArray[np.float64]:
    """Where each element's stretch of the line begins, and then 1. It checks the user's weights."""
    try:
        shares = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"sample takes a number for each element, not {weights!r:.100}") from None
    if shares.ndim != 1 or not np.isfinite(shares).all() or (shares < 0).any() or not shares.any():
        raise ValueError(f"sample takes a list of finite weights, none below 0 and not all 0, not {weights!r:.100}")
    edges = np.concatenate([[0], np.cumsum(shares / shares.max())])
    edges /= edges[-1]
    return edges


class IndexedSample(Moved):
    """Draws afresh in each epoch and lap."""

    def __init__(self, child: IndexedNode, edges: NDArray[np.float64], count: int, number: int) -> None:
        super().__init__(child, count)
        self.edges, self.number = edges, number

    def move(self, positions: Positions, key: int) -> Positions:
        points = permute(positions, _POINTS, derive(key, "sample", self.number)) / _POINTS
        return np.searchsorted(self.edges, points, side="right") - 1
