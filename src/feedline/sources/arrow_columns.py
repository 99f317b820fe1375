"""Arrow's columns become feedline's (`data/columns.py`), from which any few rows can be taken quickly.

Numbers, tensors and lists of numbers are arrays over Arrow's own buffers. Strings stay with Arrow until they are taken.
Everything else, such as structs and lists with nulls in them, is made row by row as it is taken, by a *taker*.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Integers, Ragged, concat, offsets_of, take
from feedline.errors import DataError, require
from feedline.order.permutation import Positions
from feedline.sources import arrow_shapes
from feedline.sources.arrow_shapes import ArrayShape, has_dtype, has_null_value, is_list, is_text
from feedline.sources.gathering import Lazy, Picks
from feedline.sources.rows import LARGE

Take = Callable[[Positions], Column]

_PLAIN_DTYPES: dict[str, np.dtype[Any]] = {  # by Arrow's names
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_SHORT, _MOST_SHARED = 64, 1 << 16  # bytes of a text, on average, and texts


def from_arrow(column: Any, field: Any = None, place: str = "a column") -> Column:
    """The rows that `take` gives of the result share no memory with it, unless they are immutable.

    Args:
        column: A chunked array.
        field: Holds the shape of a tensor whose library has not been imported.
        place: What an error calls it.
    """
    library = require("pyarrow", "parquet")
    if library.types.is_dictionary(column.type):
        if is_text(column.type.value_type) and len(column):
            return concat(map(Coded.of, column.chunks))
        column, field = column.cast(column.type.value_type), None
    kind = column.type
    if _fits_dtype(column):
        return numbers_of(column)
    if is_text(kind):
        if column.nbytes >= LARGE * len(column):  # each is copied only once, when it is wanted
            return _ByRow(len(column), functools.partial(_take_singly, column), place)
        return Texts(column.chunks)
    if library.types.is_integer(kind):  # with nulls, for which pyarrow would make floats of them all
        numbers = np.array([*column.fill_null(0).to_numpy(), None], object)[:-1]
        numbers[column.is_null().to_numpy()] = None
        return numbers
    if field is None:
        field = library.field("", kind)
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = arrow_shapes.array_shape(field)
    if shape is not None and shape.sizes:
        return _arrays(array, shape, place)
    return _ByRow(len(array), _nested_taker(array, field), place)


def numbers_of(column: Any) -> NDArray[Any]:
    """An array, or a chunked one, as NumPy's. pyarrow's own conversion imports pandas, which takes 0.3 s and 50 MB."""
    dtype = _PLAIN_DTYPES.get(str(column.type))
    array, *others = getattr(column, "chunks", None) or [column]
    if dtype is None or column.null_count or others or not len(column):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    numbers = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    numbers.flags.writeable = False
    return numbers


class Coded(Lazy):
    """Texts as places in a dictionary of Python objects, so that one which repeats is made and held once."""

    def __init__(self, codes: Integers, texts: NDArray[Any]) -> None:
        super().__init__(len(codes))
        self._codes, self._texts = codes, texts

    @classmethod
    def of(cls, array: Any) -> "Coded":
        texts, codes = np.append(array.dictionary.to_numpy(zero_copy_only=False), np.array([None])), array.indices
        if codes.null_count:
            codes = codes.cast("int32").fill_null(len(texts) - 1)
        is_small = len(texts) <= _MOST_SHARED // 4 and array.dictionary.nbytes <= _SHORT * len(texts)
        if is_small and (found := _SHARED.places_of(texts.tolist())):
            places, texts = found
            return cls(places.take(codes.to_numpy()), texts)
        return cls(codes.to_numpy(), texts)

    def take(self, rows: Integers) -> Column:
        return self._texts.take(self._codes.take(rows))

    def gathered(self, parts: Sequence["Coded"], picks: Picks) -> Column | None:
        if not self._shares_texts(parts):
            return None
        return self._texts.take(np.asarray(picks.taken([part._codes for part in parts])))

    def with_arrays(self, replace: Callable[[Any], Any]) -> Column:
        return Coded(replace(self._codes), self._texts)

    def likeness(self) -> Hashable:
        return Coded

    def concat(self, parts: Sequence["Coded"]) -> "Coded":
        if self._shares_texts(parts):
            return Coded(np.concatenate([part._codes for part in parts]), self._texts)
        dictionaries = {id(part._texts): part._texts for part in parts}
        firsts = dict(zip(dictionaries, offsets_of(list(map(len, dictionaries.values()))).tolist()))
        codes = [part._codes.astype(np.int32) + firsts[id(part._texts)] for part in parts]
        return Coded(np.concatenate(codes), np.concatenate(list(dictionaries.values())))

    def _shares_texts(self, parts: Sequence["Coded"]) -> bool:
        return all(part._texts is self._texts for part in parts)


class _SharedTexts:
    """One dictionary for the short texts of all blocks, so that a code means the same in each.

    A batch's texts are then few enough to stay in the processor's cache, which is what counts, since each is touched
    several times with the interpreter lock held. It only grows. When it is full, a new one takes over.
    """

    def __init__(self) -> None:
        self._places: dict[str | bytes | None, int] = {}
        self._texts: NDArray[Any] = np.empty(0, object)
        self._lock = threading.Lock()

    def places_of(self, texts: list[Any]) -> tuple[NDArray[np.uint16], NDArray[Any]] | None:
        """Their places, and the dictionary."""
        if not self._lock.acquire(timeout=0.1):  # after a fork, the thread that holds it may be gone
            return None
        try:
            if len(self._places) + len(texts) > len(self._texts):
                self._places, self._texts = {}, np.empty(_MOST_SHARED, object)
            for text in set(texts).difference(self._places):
                self._texts[len(self._places)] = text
                self._places[text] = len(self._places)
            return np.fromiter(map(self._places.__getitem__, texts), np.uint16, len(texts)), self._texts
        finally:
            self._lock.release()


_SHARED = _SharedTexts()


class Texts(Lazy):
    """Short strings or bytes. As Python objects they would take several times the memory."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        library = require("pyarrow", "parquet")
        wide = library.large_string() if "string" in str(chunks[0].type) else library.large_binary()
        self._array = chunks[0] if len(chunks) == 1 else library.concat_arrays([each.cast(wide) for each in chunks])
        self._kind = wide
        super().__init__(len(self._array))

    def take(self, rows: Integers) -> Column:
        texts: Column = self._array.take(rows).to_numpy(zero_copy_only=False)
        return texts

    def likeness(self) -> Hashable:
        return Texts, self._kind

    def concat(self, parts: Sequence["Texts"]) -> Column | None:
        if any(part._kind != self._kind for part in parts):
            return None
        return Texts([part._array for part in parts])


class _ByRow(Lazy):
    def __init__(self, length: int, take: Take, place: str) -> None:
        super().__init__(length)
        self._take, self._place = take, place

    def take(self, rows: Integers) -> Column:
        try:
            return self._take(rows.astype(np.int64, copy=False))
        except (OverflowError, ValueError, KeyError, NotImplementedError) as error:
            raise DataError(
                f"{self._place} has a value that Python can't hold, such as a date past the year 9999 ({error}). "
                "To leave the column out, choose the others with columns=[...]."
            ) from error


def _fits_dtype(array: Any) -> bool:
    return has_null_value(array.type) or (has_dtype(array.type) and not array.null_count)


def _take_singly(column: Any, rows: Positions) -> list[Any]:
    return [column[row].as_py() for row in rows.tolist()]


def _stored(array: Any) -> Any:
    """Without its extension type."""
    return getattr(array, "storage", array)


def _present(array: Any) -> NDArray[np.bool_]:
    return numbers_of(array.is_valid()) if array.null_count else np.ones(len(array), np.bool_)


def _running_total(counts: NDArray[Any]) -> Positions:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


def _item_edges(lists: Any) -> Positions:
    """Where each list begins and ends in `lists.flatten()`, which leaves the null ones out."""
    if hasattr(lists.type, "list_size"):
        return _running_total(lists.type.list_size * _present(lists))
    return _running_total(np.diff(numbers_of(lists.offsets)) * _present(lists))


def _array_taker(array: Any, shape: ArrayShape) -> Take:
    column = _arrays(array, shape, "a tensor")
    return lambda rows: list(take(column, rows))


def _arrays(array: Any, shape: ArrayShape, place: str) -> Column:
    """For rows that are each one array. A row with nulls that its dtype can't hold comes as nested lists."""
    array = _stored(array)
    flat, edges = array, np.arange(len(array) + 1)
    whole = np.ones(len(array), np.bool_)  # the rows that have a value for each place in their shape
    while is_list(flat.type):
        if flat.null_count:
            whole &= np.diff(_running_total(~_present(flat))[edges]) == 0
        flat, edges = _stored(flat.flatten()), _item_edges(flat)[edges]
    first, *inner = shape.sizes
    rest = [size or 0 for size in inner]
    lengths = np.diff(_item_edges(array)) if first is None else np.full(len(array), first)
    whole &= np.diff(edges) == lengths * math.prod(rest)

    values, as_lists = _flat_values(flat, edges)
    if whole.all() and not as_lists.any() and len(array):
        if lengths.min() == lengths.max():
            stacked = values.reshape(len(array), lengths[0], *rest).transpose(0, *(axis + 1 for axis in shape.axes))
            return np.ascontiguousarray(stacked)
        if not rest:
            return Ragged(values, edges)

    def unusual(row: int, start: int, stop: int, length: int) -> Any:
        if not whole[row]:
            return array[row].as_py()
        items = np.fromiter(flat[start:stop].to_pylist(), object, stop - start)
        return items.reshape(length, *rest).transpose(shape.axes).tolist()

    usual = whole & ~as_lists

    def take_rows(rows: Positions) -> list[Any]:
        taken = []
        spans = zip(rows.tolist(), usual[rows].tolist(), edges[rows].tolist(), edges[rows + 1].tolist())
        for row, is_usual, start, stop in spans:
            if not is_usual:
                taken.append(unusual(row, start, stop, lengths[row]))
            elif rest:
                taken.append(values[start:stop].reshape(lengths[row], *rest).transpose(shape.axes).copy())
            else:
                taken.append(values[start:stop].copy())
        return taken

    return _ByRow(len(array), take_rows, place)


def _flat_values(flat: Any, edges: Positions) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The values in their own dtype, and which rows hold any that it can't stand for."""
    if _fits_dtype(flat):
        return numbers_of(flat), np.zeros(len(edges) - 1, np.bool_)
    if not has_dtype(flat.type):  # a tensor of text
        return np.empty(0), np.ones(len(edges) - 1, np.bool_)
    zero = require("pyarrow", "parquet").scalar(0).cast(flat.type)
    return flat.fill_null(zero).to_numpy(zero_copy_only=False), np.diff(_running_total(~_present(flat))[edges]) > 0


def _nested_taker(array: Any, field: Any) -> Take:
    """For Python's own values, but that the tensors in them are arrays."""
    if not arrow_shapes.holds_tensors(field):
        if "_view" in str(array.type):  # `take` has no kernel for string and binary views, at any depth
            return functools.partial(_take_singly, array)
        return lambda rows: array.take(rows).to_pylist()
    if (shape := arrow_shapes.array_shape(field)) is not None:
        return _array_taker(array, shape)
    array = _stored(array)
    if arrow_shapes.is_variable_tensor(field):
        return _variable_tensor_taker(array, arrow_shapes.variable_tensor_axes(field))
    if is_list(array.type):
        return _list_taker(array)
    return _struct_taker(array)


def _variable_tensor_taker(array: Any, axes: list[int] | None) -> Take:
    parts = dict(zip((field.name for field in array.type), array.flatten()))
    take_data, shapes = _array_taker(parts["data"], ArrayShape.of([None])), parts["shape"].to_pylist()

    def tensor(data: Any, row: int) -> Any:
        if data is None:
            return None
        order = ArrayShape.of(shapes[row], axes).axes
        if isinstance(data, list):
            return np.fromiter(data, object, len(data)).reshape(shapes[row]).transpose(order).tolist()
        return data.reshape(shapes[row]).transpose(order).copy()

    return lambda rows: list(map(tensor, take_data(rows), rows.tolist()))


def _list_taker(array: Any) -> Take:
    take_items = _nested_taker(array.flatten(), array.type.value_field)
    edges, present = _item_edges(array), _present(array)

    def items(row: int) -> list[Any] | None:
        if not present[row]:
            return None
        return list(take_items(np.arange(edges[row], edges[row + 1])))

    return lambda rows: list(map(items, rows.tolist()))


def _struct_taker(array: Any) -> Take:
    names, present = [field.name for field in array.type], _present(array)
    takers = list(map(_nested_taker, array.flatten(), array.type))

    def take_rows(rows: Positions) -> list[Any]:
        values = zip(*(take_field(rows) for take_field in takers))
        return [dict(zip(names, row)) if is_present else None for row, is_present in zip(values, present[rows])]

    return take_rows
