"""`.split(fractions)`: disjoint parts, each of which is a pipeline of its own.

A split by position cuts one fixed permutation into stretches. It raises if the data's length changes, since the parts
would then have other members. A split by key is a filter on a hash of the key, so there the data may change.
"""

import hashlib
import numbers
import pathlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.shuffle import IndexedShuffle
from feedline.order.blocks import Part
from feedline.order.permutation import Positions
from feedline.order.seeds import derive
from feedline.tasks.indexed import IndexedNode, Moved, Slice
from feedline.tasks.stages import Function

_REMEDY = (
    "so its parts would have other members, and a sample that was trained on could be used for validation. For data "
    "that changes, split by a key that each sample keeps, as in .split([0.9, 0.1], key=lambda row: row['id'])."
)


@dataclass(frozen=True, eq=False)
class Split(Operator):
    """One part of a split by position: from the fraction `begin` of the input up to `end`."""

    begin: float
    end: float
    seed: int
    whole: "SplitInput"

    only_moves = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = seekable_nodes(inputs)
        assert isinstance(node.length, int)
        if not context.guessed:
            self.whole.expect_unchanged(node)
        key = derive(self.seed, "split")
        if node.blocks:
            return BlockSplit(node, Part(node.blocks, self.begin, self.end, key))
        start, stop = round(self.begin * node.length), round(self.end * node.length)
        return Slice(IndexedShuffle(node, 0, fixed=key), start, stop - start)

    def key_values(self) -> list[object]:
        return [self.begin, self.end, self.seed]


class BlockSplit(Moved):
    """A part of a split, of data that is stored in blocks."""

    def __init__(self, child: IndexedNode, part: Part) -> None:
        super().__init__(child, int(part.blocks.edges[-1]))
        self.part, self.blocks = part, part.blocks

    def move(self, positions: Positions, key: int) -> Positions:
        return self.part.rows(positions)


class SplitInput:
    """Shared by the parts of one split by position. It remembers the input that the first of them was cut from."""

    def __init__(self) -> None:
        self._first: tuple[int, list[int] | None] | None = None

    def expect_unchanged(self, node: IndexedNode) -> None:
        assert isinstance(node.length, int)
        edges = node.blocks.edges.tolist() if node.blocks else None
        if self._first is None:
            self._first = node.length, edges
        first_length, first_edges = self._first
        if node.length != first_length:
            raise DataError(f"the data under .split() had {first_length:,} samples and has {node.length:,}, {_REMEDY}")
        if edges != first_edges:
            raise DataError(f"the data under .split() has been rewritten in other row groups, {_REMEDY}")


@dataclass(frozen=True)
class KeyRange:
    """The filter for one part of a split by key: a hash puts each key somewhere from 0 up to 1."""

    key: Function
    seed: int
    begin: float
    end: float

    def key_values(self) -> list[object]:
        return [self.key, self.seed, self.begin, self.end]

    def __call__(self, element: Any) -> bool:
        # The members of users' splits follow from these two lines and from `_plain`, so none of them may ever change.
        text = ascii((self.seed, _plain(self.key(element))))
        place = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "little") / 2**48
        return self.begin <= place < self.end


def _plain(key: Any) -> Any:
    """One form for keys that are equal, so that 7 stays in its part when a reader starts to give `np.int64(7)`."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, numbers.Integral) or (isinstance(key, float) and key.is_integer()):
        return int(key)
    if isinstance(key, float) and key == key:  # NaN stands for a missing key
        return float(key)
    if isinstance(key, (tuple, list)):
        return tuple(map(_plain, key))
    if isinstance(key, pathlib.PurePath):
        return key.as_posix()
    if isinstance(key, uuid.UUID):
        return str(key)
    raise TypeError(f"split's key must give a string, bytes, a number, a path or a tuple of those, not {key!r:.100}")
