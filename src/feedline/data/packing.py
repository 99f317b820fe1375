"""Token sequences as columns, and the packed rows that are built from them.

A *segment* is a sequence that isn't empty, or a part of one. `Segments` holds many, with their tokens end to end in a
`Ragged`, so cutting them only adds offsets. A packed row is some neighbouring segments. `PackedRows` only notes which,
until the collator has it copy them into a batch.

A row's dtype may depend only on its own segments, and not on which ones happened to arrive with them. So segments of
unlike dtypes are not joined: they stay a list of arrays.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Columnar, Integers, Ragged, Struct, concat, offsets_of, take
from feedline.data.failures import NOTHING
from feedline.data.memory import Allocate
from feedline.data.stacking import Mismatch, common_dtype, exact_pad
from feedline.errors import StructureError

ADDED = ("segment_ids", "positions")  # the fields that a row has besides those of its sequences
TOKEN_BYTES = 12  # about: the token, its segment and its position

_INT32 = np.dtype(np.int32)


class Segments(NamedTuple):
    """Each field has an item for each segment."""

    samples: Any  # the name of its sequence
    places: Any  # the position of its sequence in the input
    starts: Any  # where in its sequence it begins
    sizes: Any
    tokens: Any  # a `Struct` with a `Ragged`, or a list of arrays, for each name

    @staticmethod
    def joined(parts: Sequence["Segments"]) -> "Segments":
        parts = [part for part in parts if len(part.sizes)]
        return Segments(*map(concat, zip(*parts))) if parts else NO_SEGMENTS

    def between(self, start: int, stop: int | None = None) -> "Segments":
        return Segments(*(column[start:stop] for column in self))

    def taken(self, order: Integers) -> "Segments":
        return Segments(*(take(column, order) for column in self))

    def cut(self, cuts: Sequence[int] | Integers) -> tuple["Segments", Integers]:
        """The same tokens, with a segment beginning at each of these rising offsets, and the number of that segment."""
        old, wanted = offsets_of(self.sizes), np.asarray(cuts, np.int64)
        numbers = old.searchsorted(wanted)
        is_new = old[numbers] != wanted
        if not is_new.any():
            return self, numbers
        new = np.union1d(old, wanted)
        owners = old.searchsorted(new[:-1], "right") - 1
        starts, sizes = new[:-1] - old[owners], np.diff(new)
        fields: list[Column] = []
        for field in self.tokens.fields:
            if type(field) is Ragged:
                fields.append(Ragged(field.flat, new))
            else:
                fields.append([field[owner][start:][:size] for owner, start, size in zip(owners, starts, sizes)])
        samples, tokens = take(self.samples, owners), self.tokens.with_fields(fields)
        pieces = Segments(samples, self.places[owners], self.starts[owners] + starts, sizes, tokens)
        return pieces, new.searchsorted(wanted)


_NO_NUMBERS = np.empty(0, np.int64)
NO_SEGMENTS = Segments([], _NO_NUMBERS, _NO_NUMBERS, _NO_NUMBERS, [])


def stacked(tokens: Struct) -> Struct:
    """With a `Ragged` in place of each list whose arrays are of one dtype."""
    fields = list(tokens.fields)
    for number, field in enumerate(fields):
        if type(field) is list and len({array.dtype for array in field}) == 1:
            fields[number] = _end_to_end(field, field[0].dtype)
    return tokens.with_fields(fields)


def _end_to_end(arrays: list[NDArray[Any]], dtype: np.dtype[Any]) -> Ragged:
    return Ragged(np.concatenate(arrays, dtype=dtype, casting="unsafe"), offsets_of(list(map(len, arrays))))


class RowShape(NamedTuple):
    length: int
    pad: Any  # one value, or one for each name


class PackedRows(Columnar):
    """Rows that are planned, and are built when they are collated or looked at.

    Args:
        parts: Each is a `Ragged` whose values are the tokens of some segments. So a row is its segments.
        shape: Of each row.
    """

    def __init__(self, parts: list[Ragged], shape: RowShape) -> None:
        self._parts, self._shape, self._count = parts, shape, sum(map(len, parts))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        for tokens in itertools.chain.from_iterable(self._parts):
            if not len(tokens):  # it holds nothing but failures
                yield NOTHING
                continue
            tokens = tokens.with_fields(map(_in_one_dtype, tokens.fields, tokens.names))
            yield _build(tokens, np.array([len(tokens)]), self._shape, np.empty, (self._shape.length,))

    @property
    def nbytes(self) -> int:
        return TOKEN_BYTES * self._shape.length * len(self)

    def slice(self, start: int, stop: int) -> "PackedRows":
        parts = []
        for part in self._parts:
            if start < len(part) and stop > 0:
                parts.append(part.slice(max(start, 0), stop))
            start, stop = start - len(part), stop - len(part)
        return PackedRows(parts, self._shape)

    def take(self, rows: Integers) -> Column:
        return [self[row] for row in rows.tolist()]

    def concat(self, parts: Sequence["PackedRows"]) -> "PackedRows | None":
        if any(each._shape is not self._shape for each in parts):
            return None
        return PackedRows([part for each in parts for part in each._parts], self._shape)

    def built(self, allocate: Allocate) -> Column:
        tokens: Any = concat(part.flat for part in self._parts)
        if any(type(field) is not Ragged for field in tokens.fields):
            return list(self)  # each row has a dtype of its own, which the batch then promotes
        counts = np.concatenate([part.sizes for part in self._parts])
        fields = _build(tokens, counts, self._shape, allocate, (len(self), self._shape.length))
        return Struct(fields.values(), list(fields))


def _in_one_dtype(field: Any, name: str) -> Column:
    if type(field) is Ragged:
        return field
    try:
        return _end_to_end(field, common_dtype(field, name))
    except Mismatch as mismatch:
        raise StructureError(
            f"a packed row has {mismatch.found} at {name!r}, beside {mismatch.expected}. Give them one dtype."
        ) from None


def _build(
    tokens: Any, counts: Integers, row: RowShape, allocate: Allocate, shape: tuple[int, ...]
) -> dict[str, NDArray[Any]]:
    """Each field of some rows as one array of this shape. `counts` says how many of the segments each row has."""
    sizes = tokens.fields[0].sizes
    edges = offsets_of(sizes)[offsets_of(counts)]
    rooms = row.length - (edges[1:] - edges[:-1])
    if isinstance(row.pad, Mapping) and not row.pad.keys() <= set(tokens.names):
        raise StructureError(f"pack's pad={row.pad!r} doesn't match its sequences, which are {list(tokens.names)}")
    built = {}
    for name, field in zip(tokens.names, tokens.fields):
        array = built[name] = allocate(shape, field.values.dtype)
        if rooms.any():
            array[...] = exact_pad(row.pad.get(name, 0) if isinstance(row.pad, Mapping) else row.pad, array.dtype, name)
        _copy_rows(field.flat, edges, array, row.length)
    ids, positions = (built.setdefault(name, allocate(shape, _INT32)).reshape(-1) for name in ADDED)
    _number_segments(sizes, counts, rooms, ids, positions)
    return built


def _copy_rows(values: NDArray[Any], edges: Integers, rows: NDArray[Any], length: int) -> None:
    """As bytes. NumPy would let go of the GIL for each row, and then wait to get it back."""
    source, target = np.ascontiguousarray(values).view(np.uint8).data, rows.reshape(-1).view(np.uint8).data
    spans = itertools.pairwise((edges * values.itemsize).tolist())
    for at, (start, stop) in zip(itertools.count(0, length * values.itemsize), spans):
        target[at : at + stop - start] = source[start:stop]


def _number_segments(sizes: Integers, counts: Integers, rooms: Integers, ids: Any, positions: Any) -> None:
    """Fills in the ids and the positions of all the rows, end to end. A row's padding is one more segment, of id 0."""
    ends = (counts + 1).cumsum()
    numbers = np.arange(1, ends[-1] + 1) - (ends - counts - 1).repeat(counts + 1)
    numbers[ends - 1] = 0
    all_sizes = np.empty_like(numbers)
    all_sizes[numbers > 0], all_sizes[ends - 1] = sizes, rooms
    ids[:] = numbers.astype(_INT32).repeat(all_sizes)
    starts = (all_sizes.cumsum() - all_sizes).astype(_INT32)
    np.subtract(np.arange(len(ids), dtype=_INT32), starts.repeat(all_sizes), out=positions)
    positions[ids == 0] = 0
