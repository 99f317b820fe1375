"""Orders for rows that are decoded a block at a time, which keep to a few blocks at once."""

from collections.abc import Sequence

import numpy as np

from feedline.order.permutation import Positions, permute
from feedline.order.seeds import derive

_GOLDEN = 0.6180339887498949


class Blocks:
    """Block `i` holds the rows from `edges[i]` up to `edges[i + 1]`. A reader can hold `window` blocks."""

    def __init__(self, edges: Positions, window: int) -> None:
        self.edges, self.window = edges, window
        self._layout: tuple[int, Positions, Positions, Positions] | None = None

    @classmethod
    def of_sizes(cls, sizes: Sequence[int] | Positions, window: int) -> "Blocks":
        return cls(_edges(sizes), window)

    def shuffled(self, positions: Positions, key: int) -> Positions:
        """Shuffles the blocks, then the rows within each `window` of them."""
        order, edges, window_edges = self._laid_out(key)
        mixed = _permute_within(window_edges, positions, key)
        places = find(edges, mixed)
        rows: Positions = self.edges[order[places]] + mixed - edges[places]
        return rows

    def _laid_out(self, key: int) -> tuple[Positions, Positions, Positions]:
        layout = self._layout
        if layout is None or layout[0] != key:
            count = len(self.edges) - 1
            order = permute(np.arange(count, dtype=np.int64), count, key)
            edges = _edges(np.diff(self.edges)[order])
            windows = -(-count // self.window)
            layout = self._layout = key, order, edges, edges[np.arange(windows + 1) * count // windows]
        return layout[1:]

    def sliced(self, start: int, stop: int) -> "Blocks":
        return Blocks(np.unique(np.clip(self.edges, start, stop)) - start, self.window)


class Part:
    """A random share of every block, from the fraction `begin` to `end`. Shares that don't overlap are disjoint."""

    def __init__(self, whole: Blocks, begin: float, end: float, key: int) -> None:
        sizes = np.diff(whole.edges)
        # Each block rounds in its own way, so that small blocks don't all round towards the same part.
        rounding = (0.5 + np.arange(len(sizes)) * _GOLDEN) % 1
        low, high = (np.minimum((sizes * edge + rounding).astype(np.int64), sizes) for edge in (begin, end))
        self.blocks = Blocks.of_sizes(high - low, whole.window)
        self._starts, self._whole, self._key = whole.edges[:-1] + low, whole, key

    def rows(self, positions: Positions) -> Positions:
        blocks = find(self.blocks.edges, positions)
        unmixed = self._starts[blocks] + positions - self.blocks.edges[blocks]
        return _permute_within(self._whole.edges, unmixed, self._key)


def find(edges: Positions, positions: Positions) -> Positions:
    """The number of the stretch that holds each position."""
    return np.searchsorted(edges, positions, side="right") - 1


def _edges(sizes: Sequence[int] | Positions) -> Positions:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])


def _permute_within(edges: Positions, positions: Positions, key: int) -> Positions:
    stretches, moved = find(edges, positions), np.empty_like(positions)
    for stretch in set(stretches.tolist()):
        start, stop = edges[stretch : stretch + 2].tolist()
        inside = stretches == stretch
        moved[inside] = start + permute(positions[inside] - start, stop - start, derive(key, "block", stretch))
    return moved
