"""Columns: the one form in which many samples are held, cut, reordered and sent.

A *column* is a sequence of rows. Handling one as a few arrays costs a tenth of handling its rows one by one, so a row
becomes a Python object only when somebody indexes or iterates. There are these kinds:

    an array or a tensor     row i is `array[i]`
    a list                   row i is that very object. Anything that fits no other kind is held so.
    `Ragged`, `Strings`      row i is `values[offsets[i] : offsets[i + 1]]`, as in Arrow
    `Struct`                 row i is a tuple or a dict of the rows of other columns

So the samples `{"tokens": array([1, 2]), "label": 0}` and `{"tokens": array([3]), "label": 1}` are a `Struct` of
`Ragged([1, 2, 3], offsets=[0, 2, 3])` and `[0, 1]`. Every kind has `len`, iteration, and slices, which are views. The
functions here do the rest for any kind. None of them ever changes a value or a dtype: columns that are unlike are
joined as a list. `collate.py` makes a batch of a column.
"""

import abc
import contextlib
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from feedline.data.copying import Policy, copy_object, copy_value
from feedline.data.failures import Failed
from feedline.data.memory import LARGE, Allocate, adopt
from feedline.data.structure import rebuild, size_of
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor, stack_tensors

Column = Sequence[Any] | NDArray[Any]
Integers = NDArray[np.integer[Any]]

_LONG = 32  # items in a row, from which on a slice for each row costs less than an index for each item
_MANY = 512  # rows of a column for each that is taken, up to which Arrow is worth handing all of its offsets
_layout = operator.attrgetter("shape", "dtype")


class Columnar(Sequence[Any]):
    """The base of the columns that are neither arrays nor lists."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """About how many bytes its rows hold."""

    @abc.abstractmethod
    def slice(self, start: int, stop: int) -> Column:
        """A view of some neighbouring rows."""

    @abc.abstractmethod
    def take(self, rows: Integers) -> Column:
        """A copy of these rows."""

    def concat(self, parts: Sequence[Self]) -> Column | None:
        """Columns of this class end to end, or None if they are too unlike."""
        return None

    def built(self, allocate: Allocate) -> Column:
        """For the collator: the same rows in a kind of column that it knows."""
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not slice:
            row = range(len(self))[index]
            return next(iter(self.slice(row, row + 1)))
        start, stop, step = index.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        return self.slice(start, max(start, stop))


class Struct(Columnar):
    """Containers of one shape, as a column for each field.

    Args:
        fields: One or more columns of one length.
        keys: The name of each. With them a row is a dict, and without them a tuple.
        template: A container of some other class, such as a dataclass, in whose image the rows are made.
    """

    def __init__(self, fields: Iterable[Column], keys: Sequence[Any] | None = None, template: object = None) -> None:
        self.fields, self.keys, self.template = list(fields), keys, template
        if type(template) is tuple:  # plain rows are quicker to make without one
            self.keys = self.template = None
        elif type(template) is dict:
            self.template = None

    @property
    def names(self) -> Sequence[Any]:
        return range(len(self.fields)) if self.keys is None else self.keys

    def container(self, values: Iterable[Any]) -> Any:
        """What a row would be with these values in its fields."""
        if self.template is not None:
            return rebuild(self.template, self.names, list(values))
        if self.keys is None:
            return tuple(values)
        return dict(zip(self.keys, values))

    def with_fields(self, fields: Iterable[Column]) -> "Struct":
        return Struct(fields, self.keys, self.template)

    def __len__(self) -> int:
        return len(self.fields[0])

    def __iter__(self) -> Iterator[Any]:
        rows = zip(*self.fields)
        if self.template is not None:
            return map(self.container, rows)
        if self.keys is None:
            return rows
        return map(dict, map(zip, itertools.repeat(self.keys), rows))

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes, self.fields))

    def slice(self, start: int, stop: int) -> "Struct":
        return Struct([field[start:stop] for field in self.fields], self.keys, self.template)

    def take(self, rows: Integers, allocate: Allocate = np.empty) -> "Struct":
        return self.with_fields(take(field, rows, allocate) for field in self.fields)

    def concat(self, parts: Sequence["Struct"], allocate: Allocate = np.empty) -> "Struct | None":
        outline = self.keys, len(self.fields), type(self.template)
        if any((part.keys, len(part.fields), type(part.template)) != outline for part in parts):
            return None
        return self.with_fields(concat(field, allocate) for field in zip(*(part.fields for part in parts)))


class Ragged(Columnar):
    """Rows of unequal length, end to end.

    Args:
        values: The items of all rows: any column, but most often an array.
        offsets: Where each row begins in `values`, and where the last one ends. The first need not be 0.
    """

    def __init__(self, values: Any, offsets: Integers) -> None:
        self.values, self.offsets = values, offsets

    def with_values(self, values: Any, offsets: Integers) -> Self:
        return type(self)(values, offsets)

    @property
    def flat(self) -> Any:
        """The part of `values` that its rows cover."""
        return self.values[self.offsets[0] : self.offsets[-1]]

    @property
    def sizes(self) -> NDArray[np.int64]:
        """How many items each row has."""
        return np.subtract(self.offsets[1:], self.offsets[:-1], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return _pieces(self.values, self.offsets.tolist())

    def __getstate__(self) -> dict[str, Any]:
        """A slice travels without the values of other rows."""
        return {**vars(self), "values": self.flat, "offsets": self.offsets - self.offsets[0]}

    @property
    def nbytes(self) -> int:
        return nbytes(self.flat) + self.offsets.nbytes

    def slice(self, start: int, stop: int) -> Self:
        return self.with_values(self.values, self.offsets[start : stop + 1])

    @property
    def has_long_rows(self) -> bool:
        """Whether they are better copied each as a whole than item by item."""
        return bool(self.offsets[-1] - self.offsets[0] > _LONG * len(self))

    def take(self, rows: Integers) -> Self:
        values, starts, stops = self.values, self.offsets[rows], self.offsets[1:][rows]
        offsets = offsets_of(stops - starts)
        is_plain = type(values) is np.ndarray and values.dtype.kind in "biuf" and values.flags.c_contiguous
        if not is_plain or offsets[-1] <= _LONG * len(rows):
            return self.with_values(take(values, items_of(starts, offsets)), offsets)
        is_much = offsets[-1] * values[0].nbytes >= LARGE and len(self) <= _MANY * len(rows)
        if is_much and "pyarrow" in sys.modules:
            data = _copied_by_arrow(values, self.offsets, rows)
        else:  # slices of a memoryview cost half of what those of an array do
            data = bytearray().join(map(values.data.__getitem__, map(slice, starts.tolist(), stops.tolist())))
        return self.with_values(np.ndarray((offsets[-1], *values.shape[1:]), values.dtype, data), offsets)

    def concat(self, parts: Sequence[Self]) -> Column | None:
        flats = [part.flat for part in parts]
        if not _are_like_arrays(flats) and set(map(type, flats)) != {list}:
            return None
        values = concat(flats) if type(flats[0]) is list else np.concatenate(flats, dtype=flats[0].dtype)
        return self.with_values(values, offsets_of(np.concatenate([part.sizes for part in parts])))


def items_of(starts: Integers, offsets: Integers) -> Integers:
    """The number of each item of rows that begin at `starts`. `offsets` are those of the rows once end to end."""
    items = (starts - offsets[:-1]).repeat(np.diff(offsets))
    items += np.arange(len(items))
    return items


def _copied_by_arrow(values: NDArray[Any], offsets: Integers, rows: Integers) -> Any:
    """A buffer with the values of long rows, each copied as one string of bytes, without the interpreter lock."""
    arrow = importlib.import_module("pyarrow")
    edges, numbers = np.multiply(offsets, values[0].nbytes, dtype=np.int64), np.ascontiguousarray(rows, np.int64)
    buffers = [None, arrow.py_buffer(edges), arrow.py_buffer(values)]
    strings = arrow.Array.from_buffers(arrow.large_binary(), len(edges) - 1, buffers)
    taken = strings.take(arrow.Array.from_buffers(arrow.int64(), len(rows), [None, arrow.py_buffer(numbers)]))
    return taken.buffers()[2]


class Strings(Ragged):
    """Texts, as their bytes end to end.

    Args:
        values: An array of uint8.
        offsets: As for `Ragged`.
        kind: `str`, for UTF-8, or `bytes`.
    """

    def __init__(self, values: NDArray[np.uint8], offsets: Integers, kind: type[str] | type[bytes] = str) -> None:
        super().__init__(values, offsets)
        self.kind = kind

    def with_values(self, values: Any, offsets: Integers) -> Self:
        return type(self)(values, offsets, self.kind)

    def __iter__(self) -> Iterator[Any]:
        data, offsets = self.flat.tobytes(), (self.offsets - self.offsets[0]).tolist()
        if self.kind is bytes:
            return _pieces(data, offsets)
        if data.isascii():  # a character is a byte, so one decoding does for all
            return _pieces(data.decode(), offsets)
        return map(bytes.decode, _pieces(data, offsets))

    def concat(self, parts: Sequence[Self]) -> Column | None:
        if any(part.kind is not self.kind for part in parts):
            return None
        return super().concat(parts)


class Unread:
    """Elements that a node will make all at once, as a column, when `read` is called or they are iterated."""

    def __init__(self, read: Callable[[], Column]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        yield from self.read()


class Kept:
    """What a filter will keep: `elements` one by one, or from `read` all at once, with the place that each had.

    If `read` gives None it has called nothing of the user's, and the elements are still to be had.
    """

    def __init__(self, elements: Iterable[Any], read: Callable[[], tuple[Sequence[Any], list[int]] | None]) -> None:
        self.elements, self.read = elements, read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.elements)


def _pieces(values: Any, offsets: list[int]) -> Iterator[Any]:
    return map(values.__getitem__, map(slice, offsets, offsets[1:]))


def offsets_of(sizes: Sequence[int] | Integers) -> NDArray[np.int64]:
    """The offsets of rows of these lengths."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def lengths(column: Column) -> NDArray[np.int64]:
    """The `len` of each row."""
    if type(column) is Ragged:
        return column.sizes
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return np.full(len(column), column.shape[1], np.int64)
    return np.fromiter(map(len, column), np.int64, len(column))


def nbytes(column: Column) -> int:
    """About how many bytes its rows hold."""
    return size_of(column)


def take(column: Column, rows: Integers, allocate: Allocate = np.empty) -> Column:
    """These rows, with one gather for each leaf. Arrays are copied, and the objects in a list are not.

    Args:
        column: Any column.
        rows: Numbers from 0 up to its length.
        allocate: Gives the memory for arrays whose rows have one shape.
    """
    if type(column) is Struct:
        return column.take(rows, allocate)
    if isinstance(column, Columnar):
        return column.take(rows)
    if is_plain_tensor(column):
        tensor: Column = as_tensor(np.asarray(take(as_array(column), rows, allocate)), dtype_name(column))
        return adopt(allocate, tensor)
    if not isinstance(column, np.ndarray):
        return list(map(column.__getitem__, rows.tolist()))
    if column.dtype.hasobject or type(column) not in (np.ndarray, np.memmap):
        return column.take(rows, axis=0) if type(column) is np.ndarray else column[rows]
    taken = allocate((len(rows), *column.shape[1:]), column.dtype)
    if column.flags.c_contiguous and column.flags.aligned:
        column.take(rows, axis=0, out=taken, mode="clip")  # any other mode goes through a second buffer
    else:
        taken[...] = column[rows]  # `take` would copy the whole column first
    return taken


def concat(columns: Iterable[Column], allocate: Allocate = np.empty) -> Sequence[Any]:
    """The rows of all the columns, in order. If only one has any, it comes back as it is.

    Args:
        columns: Any columns.
        allocate: As for `take`.
    """
    parts: list[Any] = list(filter(len, columns))
    if len(parts) == 1:
        return _as_sequence(parts[0])
    kinds = set(map(type, parts))
    if kinds == {np.ndarray, Ragged}:  # the rows of some happen to be equally long
        parts = list(map(as_ragged, parts))
        kinds = set(map(type, parts))
    joined: Column | None = None
    if kinds == {Struct}:
        joined = parts[0].concat(parts, allocate)
    elif len(kinds) == 1 and isinstance(parts[0], Columnar):
        joined = parts[0].concat(parts)
    elif _are_like_arrays(parts):
        joined = np.concatenate(parts, out=allocate((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype))
    if joined is None:
        return list(itertools.chain.from_iterable(parts))
    return _as_sequence(joined)


def _as_sequence(column: Column) -> Sequence[Any]:
    """For the type checker, which doesn't take an array for a sequence."""
    return cast(Sequence[Any], column)


def _are_like_arrays(parts: Sequence[Any]) -> bool:
    return set(map(type, parts)) == {np.ndarray} and len({(part.shape[1:], part.dtype) for part in parts}) == 1


def as_ragged(column: Column) -> Column:
    """An array of arrays as a `Ragged`, and any other column as it is."""
    if type(column) is not np.ndarray or column.ndim < 2:
        return column
    count, length, *rest = column.shape
    return Ragged(column.reshape(count * length, *rest), np.arange(count + 1) * length)


def interleaved(columns: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """One row of each in turn. They are equally long."""
    if len(columns) == 1:
        return columns[0]
    order = np.arange(len(columns) * len(columns[0])).reshape(len(columns), -1).T.ravel()
    return _as_sequence(take(concat(columns), order))


def copied(column: Column, arrays: bool = True, policy: Policy = copy_object) -> Column:
    """The same rows, sharing nothing with the column that could be changed.

    Args:
        column: Any column.
        arrays: False if its arrays were made for it, so that only the objects in its lists need a copy.
        policy: As for `copy_value`.
    """
    if type(column) is Struct:
        return column.with_fields(copied(field, arrays, policy) for field in column.fields)
    if isinstance(column, Ragged):
        return column.with_values(copied(column.flat, arrays, policy), column.offsets - column.offsets[0])
    if isinstance(column, Columnar):
        return column.take(np.arange(len(column)))
    if isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
        column = column.tolist()
    if arrays or type(column) is list:
        column = copy_value(column, policy)
    return column


def from_samples(samples: Sequence[Any], allocate: Allocate = np.empty) -> Sequence[Any]:
    """The same rows, with those leaves stacked that are small arrays or NumPy numbers of one dtype.

    Args:
        samples: A list, or a column with lists in it.
        allocate: Gives the memory for the stacked arrays.
    """
    if type(samples) is Struct:
        return samples.with_fields(from_samples(_as_sequence(field), allocate) for field in samples.fields)
    if type(samples) is not list or len(samples) < 2:
        return samples
    first, kind = samples[0], type(samples[0])
    if operator.countOf(map(type, samples), kind) < len(samples):
        return samples
    if kind is tuple and first and len(set(map(len, samples))) == 1:
        return from_samples(Struct(_transposed(samples, range(len(first)))), allocate)
    if kind is dict and first and len(set(map(tuple, samples))) == 1:
        return from_samples(Struct(_transposed(samples, first), list(first)), allocate)
    if issubclass(kind, np.generic) and first.dtype.kind in "biuf":
        return _as_sequence(np.array(samples))
    if kind is np.ndarray and first.ndim and first.nbytes < LARGE and not first.dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError):  # their dtypes or their other dimensions differ
            offsets = offsets_of(list(map(len, samples)))
            values = allocate((int(offsets[-1]), *first.shape[1:]), first.dtype)
            return _as_sequence(rows_between(np.concatenate(samples, out=values, casting="no"), offsets))
    if all(map(is_plain_tensor, samples)) and first.nbytes < LARGE and len(set(map(_layout, samples))) == 1:
        return _as_sequence(stack_tensors(samples))
    return samples


def _transposed(samples: list[Any], names: Iterable[Any]) -> Iterator[list[Any]]:
    return (list(map(operator.itemgetter(name), samples)) for name in names)


def rows_between(values: NDArray[Any], offsets: Integers) -> Column:
    """A `Ragged`, or a plain array if all its rows are equally long. There is at least one."""
    ragged = Ragged(values, offsets)
    sizes = ragged.sizes
    if (sizes != sizes[0]).any():
        return ragged
    array: Column = ragged.flat.reshape(len(sizes), sizes[0], *values.shape[1:])
    return array


def paired(firsts: Sequence[Any], seconds: Column) -> Sequence[Any]:
    """A column of pairs, such as the items of a sequential node: each sample's name with its value."""
    if type(seconds) is list:
        return list(zip(firsts, seconds))
    return Struct((firsts, seconds))


def unpaired(pairs: Column) -> list[Any]:
    """The two columns that `paired` was given."""
    if type(pairs) is Struct:
        return pairs.fields
    return [[first for first, _ in pairs], [second for _, second in pairs]]


def has_failure(column: Column) -> bool:
    """Only a list can hold a failed sample."""
    return type(column) is list and Failed in map(type, column)
