"""`.split(fractions, stratify=labels)`: disjoint parts, in each of which every label has its share.

The members of each part are chosen once, from the labels and the seed, and are read in the order of the data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import DataError
from feedline.ops.base import Context, Node, seekable_nodes
from feedline.ops.split import Split
from feedline.order.permutation import Positions, permute
from feedline.order.seeds import derive
from feedline.tasks.indexed import IndexedNode, Moved


@dataclass(frozen=True, eq=False)
class StratifiedSplit(Split):
    """One part. As a `Split`, it is refused once the files under it have been rewritten."""

    rows: Positions  # its members, rising
    label_count: int

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = seekable_nodes(inputs)
        if node.length != self.label_count and not context.guessed:
            raise DataError(
                f".split() has {self.label_count:,} labels to stratify by, and the data has {node.length:,} elements. "
                "Give one label for each element of the source, in the source's order."
            )
        return IndexedRows(node, self.rows)

    def key_values(self) -> list[object]:
        return [self.rows]


class IndexedRows(Moved):
    """The child's elements at some rising positions."""

    def __init__(self, child: IndexedNode, members: Positions) -> None:
        super().__init__(child, len(members))
        self.members = members
        if child.blocks and len(members):
            self.blocks = child.blocks.moved(lambda edges: np.unique(np.searchsorted(members, edges)))

    def move(self, positions: Positions, seed: int) -> Positions:
        return self.members[positions]


def stratified_rows(labels: ArrayLike, fractions: Sequence[float], seed: int) -> list[Positions]:
    """The members of each part. Users' splits follow from this function, so what it gives may never change."""
    column = _as_column(labels)
    shuffled = permute(np.arange(len(column)), len(column), derive(seed, "split"))
    # Numbered after the shuffle, so that the seed also decides which part a class of one or two goes to.
    classes = _class_numbers(column[shuffled])
    by_class = shuffled[np.argsort(classes, kind="stable")]
    left = np.bincount(classes)  # of each class, for the parts still to come
    counts = []
    for part, fraction in enumerate(fractions):
        share = fraction and fraction / math.fsum(fractions[part:])
        # The running total is rounded, so that small classes don't all round towards the same part.
        totals = np.floor(np.cumsum(left) * share + 0.5).astype(np.int64)
        counts.append(np.diff(totals, prepend=0))
        left = left - counts[-1]
    parts = np.repeat(np.tile(np.arange(len(fractions)), len(left)), np.stack(counts, axis=1).ravel())
    return [np.sort(by_class[parts == part]) for part in range(len(fractions))]


def _as_column(labels: ArrayLike) -> NDArray[np.generic]:
    column = np.asarray(labels)
    if column.ndim != 1:
        raise TypeError(
            f"stratify takes a list or an array with one label for each element, such as an image folder's `labels`, "
            f"not {labels!r:.100}"
        )
    return column


def _class_numbers(column: NDArray[np.generic]) -> Positions:
    """Counted as they first appear, so that the parts are the same for labels that are names or numbers."""
    if column.dtype.kind == "f":  # A NaN equals nothing, but missing labels are one class.
        column = np.unique(column, return_inverse=True)[1]
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in column.tolist()], np.int64)
