"""`.split(fractions)`: disjoint parts, each of which is a pipeline of its own.

A split by position cuts one fixed permutation into stretches. It raises if the data's length changes, since the parts
would then have other members. Large Parquet files give each part a share of every row group instead. The members may
never change, but where they are scattered over more blocks than fit in memory, they are read in another order.
If that order decides which are seen, as before a `.take`, it stays, and the tables are told of many rows ahead instead.

A split by key is a filter on a hash of the key, so there the data may change.
"""

import hashlib
import numbers
import pathlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.shuffle import IndexedShuffle, needs_windows, windows_of
from feedline.order.blocks import Blocks, Order, Part
from feedline.order.permutation import Positions, Tables, permute
from feedline.order.seeds import derive
from feedline.tasks.context import TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode, Moved, Selection, Source, nodes_in
from feedline.tasks.stages import Function

_AT_ONCE = 1 << 15  # positions, whose arithmetic stays in the processor's cache
_FIRST_AHEAD, _GROWTH = 1024, 8  # rows in the first stretch that is announced, and how those grow
_AHEAD_SHARE = 8  # of the memory for blocks, one such part holds a stretch
_LEAST_ROW_BYTES = 32  # with its number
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
        for source in nodes_in(node):
            if isinstance(source, Source) and source.tabular:
                source.data.check_splittable()
        seed = derive(self.seed, "split")
        part: SplitPart
        if node.blocks and node.blocks.format_1:
            part = ShareOfBlocks(node, self, node.blocks, Part(node.blocks.format_1, self.begin, self.end, seed))
        else:
            part = ShareOfRows(node, self, seed)
        is_scattered = not part.keeps_blocks and needs_windows(part, context.order)
        if is_scattered and context.order.version > 1 and context.demand.whole and part.length:
            rising = part.in_blocks()
            return IndexedShuffle(rising, 0, windows_of(rising, context.order), fixed=seed)
        if is_scattered and part.single:
            part.look_ahead(context.order)
        return part

    def cuts(self) -> bool:
        return True

    def key_values(self) -> list[object]:
        return [self.begin, self.end, self.seed]


class SplitPart(Moved):
    """The members of a part, in the order in which they were drawn. A split of this part goes by that order."""

    scatters = True
    keeps_blocks = False  # the members that lie in one block come together

    def __init__(self, child: IndexedNode, split: Split, length: int) -> None:
        super().__init__(child, length)
        self._known, self._bounds = split.whole.members, (split.begin, split.end)
        self._most_ahead = 0
        self._announced: list[tuple[int, int]] = []  # the last two stretches: their seeds and their starts

    def look_ahead(self, order: Order) -> None:
        """From now on the tables are told of each stretch of its rows, so that they decode a block once for all."""
        tables = [each for each in nodes_in(self) if isinstance(each, Source) and each.blocks]
        if not any(each.blocks and each.blocks.dear for each in tables):
            row_bytes = max([_LEAST_ROW_BYTES, *(each.row_bytes or 0 for each in tables)])
            self._most_ahead = (order.window_bytes or 0) // _AHEAD_SHARE // row_bytes

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        self._announce(positions, seed)
        return super().fetch(positions, seed, context)

    def select(self, positions: Positions, seed: int) -> Selection | None:
        self._announce(positions, seed)
        return super().select(positions, seed)

    def _announce(self, positions: Positions, seed: int) -> None:
        """Stretches grow from a short first one, since a `.take` further on may want only a few rows."""
        if not self._most_ahead or not len(positions) or (positions[1:] < positions[:-1]).any():
            return
        for position in int(positions[0]), int(positions[-1]):
            start, stop = 0, min(_FIRST_AHEAD, self._most_ahead)
            while stop <= position and _GROWTH * stop < self._most_ahead:
                start, stop = stop, _GROWTH * stop
            if stop <= position:
                start = position - (position - stop) % self._most_ahead
                stop = start + self._most_ahead
            if (seed, start) not in self._announced and stop - start > len(positions):
                self._announced = [*self._announced[-1:], (seed, start)]
                self.expect(np.arange(start, min(stop, int(self.length or 0))), seed)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}, "_announced": []}

    def in_blocks(self) -> IndexedNode:
        if self.keeps_blocks or not self.length:
            return self
        parts: list[Moved] = [self]
        while isinstance(parts[-1].child, SplitPart):
            parts.append(parts[-1].child)
        whole = parts[-1].child
        if self._bounds not in self._known:
            self._known[self._bounds] = _rising_members(parts, int(self.length), int(whole.length or 0))
        return Members(whole, self._known[self._bounds])


def _rising_members(parts: Sequence[Moved], count: int, whole: int) -> NDArray[Any]:
    """Where in the whole the members of the first part lie. Each part is cut from the next."""
    members = np.empty(count, np.min_scalar_type(whole))
    for start in range(0, count, _AT_ONCE):
        positions = np.arange(start, min(start + _AT_ONCE, count))
        for part in parts:
            positions = part.move(positions, 0)
        members[start : start + _AT_ONCE] = positions
    members.sort()
    return members


class ShareOfRows(SplitPart):
    """A stretch of one fixed permutation of all rows."""

    def __init__(self, child: IndexedNode, split: Split, seed: int) -> None:
        assert isinstance(child.length, int)
        self._start, self._whole = round(split.begin * child.length), child.length
        super().__init__(child, split, round(split.end * child.length) - self._start)
        self._seed, self._tables = seed, Tables()

    def move(self, positions: Positions, seed: int) -> Positions:
        return permute(positions + self._start, self._whole, self._seed, self._tables)


class ShareOfBlocks(SplitPart):
    """A share of each row group of large Parquet files, and of any other data that is joined to them as a whole."""

    def __init__(self, child: IndexedNode, split: Split, whole: Blocks, part: Part) -> None:
        super().__init__(child, split, int(part.windows.edges[-1]))
        self._part = part
        self.blocks = replace(whole, edges=part.windows.edges, format_1=part.windows)
        self.keeps_blocks = whole.format_1 is not None and np.array_equal(whole.format_1.edges, whole.edges)
        self.scatters = not self.keeps_blocks

    def move(self, positions: Positions, seed: int) -> Positions:
        return self._part.rows(positions)


class Members(Moved):
    """The elements at some rising positions."""

    def __init__(self, child: IndexedNode, members: NDArray[Any]) -> None:
        super().__init__(child, len(members))
        self._members = members
        if child.blocks:
            self.blocks = child.blocks.moved(lambda edges: np.searchsorted(members, edges.astype(members.dtype)))

    def move(self, positions: Positions, seed: int) -> Positions:
        return self._members.take(positions).astype(np.int64)


class SplitInput:
    """Shared by the parts of one split by position. It remembers the input that the first of them was cut from."""

    def __init__(self) -> None:
        self._first: tuple[int, list[int] | None] | None = None
        self.members: dict[tuple[float, float], NDArray[Any]] = {}  # of the parts that have had to be sorted

    def expect_unchanged(self, node: IndexedNode) -> None:
        assert isinstance(node.length, int)
        edges = node.blocks.format_1.edges.tolist() if node.blocks and node.blocks.format_1 else None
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
