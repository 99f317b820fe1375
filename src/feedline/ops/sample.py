"""`.sample(weights, n)`: `n` draws with replacement, in which each element's chance is its share of the weights.

The weights are laid end to end from 0 to 1. A hash of each position picks a point on that line, and the element there
is drawn. So any draw can be made on its own, as a shard and a resume need.

Over files that don't fit in memory, such draws would decode a block for each sample. There the number of draws from
each block is drawn first, and the draws then go by windows of a few blocks, as the rows of a shuffle do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.order.blocks import Windows, edges_of, find
from feedline.order.permutation import Positions, permute
from feedline.order.seeds import derive, generator
from feedline.tasks.indexed import IndexedNode, Moved

_POINTS = 1 << 52  # on the line; a float64 tells them all apart


@dataclass(frozen=True, eq=False)
class Sample(Operator):
    """Of a finite input whose elements have fixed positions.

    Args:
        edges: The weights, as `line_of` gives them.
        count: The number of draws.
    """

    edges: NDArray[np.float64]
    count: int

    only_moves = True

    def cuts(self) -> bool:
        return True

    def series(self, inputs: Sequence[Node]) -> str:
        return "sample"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = seekable_nodes(inputs)
        if node.length != len(self.edges) - 1 and not context.guessed:
            raise DataError(
                f".sample() has {len(self.edges) - 1:,} weights for {node.length:,} elements. Give one for each "
                "element; for a weight for each class, write class_weights[labels]."
            )
        if node.blocks and (windows := node.blocks.under(context.order)):
            return BlockSample(node, self.edges, self.count, context.number, windows)
        return IndexedSample(node, self.edges, self.count, context.number)


def line_of(weights: ArrayLike) -> NDArray[np.float64]:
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

    def move(self, positions: Positions, seed: int) -> Positions:
        points = self.points(positions, derive(seed, "sample", self.number))
        return np.searchsorted(self.edges, points, side="right") - 1

    def points(self, positions: Positions, seed: int) -> NDArray[np.float64]:
        """For each position, a point on the line: at least 0, and below 1."""
        return permute(positions, _POINTS, seed) / _POINTS


class BlockSample(IndexedSample):
    """The same chances, with neighbouring draws from one window of blocks."""

    def __init__(
        self, child: IndexedNode, edges: NDArray[np.float64], count: int, number: int, windows: Windows
    ) -> None:
        super().__init__(child, edges, count, number)
        self.count, self.window = count, windows.window
        self.block_edges = np.unique(edges[windows.edges])  # on the line, without the blocks that have no weight
        self._latest: tuple[int, Windows] | None = None

    def points(self, positions: Positions, seed: int) -> NDArray[np.float64]:
        draws = self._draws(seed)
        blocks = find(draws.edges, draws.shuffled(positions, derive(seed, "blocks")))
        low, high = self.block_edges[blocks], self.block_edges[blocks + 1]
        points: NDArray[np.float64] = low + (high - low) * super().points(positions, seed)
        return np.minimum(points, np.nextafter(high, 0))  # rounding may have reached the next block

    def _draws(self, seed: int) -> Windows:
        """The draws of one epoch, block by block."""
        latest = self._latest
        if latest is None or latest[0] != seed:
            # RandomState, because NumPy promises never to change its algorithms.
            rng = np.random.RandomState(generator(seed, "counts").bit_generator)
            counts = rng.multinomial(self.count, np.diff(self.block_edges))
            latest = self._latest = seed, Windows(edges_of(counts), self.window)
        return latest[1]
