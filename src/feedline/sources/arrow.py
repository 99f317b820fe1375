"""Arrow columns, in a form from which any few rows can be taken quickly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import require
from feedline.order.permutation import Positions
from feedline.sources import arrow_shapes
from feedline.sources.arrow_shapes import ArrayShape, has_dtype, has_null_value, is_list
from feedline.sources.rows import LARGE, Column

Take = Callable[[Positions], Column]


def taker(column: Any, field: Any = None) -> Take:
    """A function from rows to their values, which share no memory with the column unless they are immutable.

    `column` is a chunked array. Its `field` holds the shape of a tensor whose library has not been imported.
    """
    library = require("pyarrow", "parquet")
    if library.types.is_dictionary(column.type):
        column, field = column.cast(column.type.value_type), None
    kind = column.type
    if _fits_dtype(column):
        return functools.partial(column.to_numpy().take, axis=0)
    if str(kind) in ("string", "large_string", "binary", "large_binary"):
        if column.nbytes >= LARGE * len(column):  # each is copied only when it is wanted
            return functools.partial(_take_singly, column)
        texts = column.to_numpy()  # pyarrow's `take` lets other threads in, and then waits for them
        return lambda rows: texts[rows].tolist()
    if library.types.is_integer(kind):  # with nulls, for which pyarrow would make floats of them all
        numbers = np.array([*column.fill_null(0).to_numpy(), None], object)[:-1]
        numbers[column.is_null().to_numpy()] = None
        return lambda rows: numbers[rows].tolist()
    if field is None:
        field = library.field("", kind)
    array = column.combine_chunks()
    shape = arrow_shapes.array_shape(field)
    if shape is not None and shape.sizes:
        return _array_taker(array, shape)
    return _nested_taker(array, field)


def _fits_dtype(array: Any) -> bool:
    return has_null_value(array.type) or (has_dtype(array.type) and not array.null_count)


def _take_singly(column: Any, rows: Positions) -> list[Any]:
    return [column[row].as_py() for row in rows.tolist()]


def _stored(array: Any) -> Any:
    """Without its extension type."""
    return getattr(array, "storage", array)


def _present(array: Any) -> NDArray[np.bool_]:
    present: NDArray[np.bool_] = array.is_valid().to_numpy(zero_copy_only=False)
    return present


def _running_total(counts: NDArray[Any]) -> Positions:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


def _item_edges(lists: Any) -> Positions:
    """Where each list begins and ends in `lists.flatten()`, which leaves the null ones out."""
    if hasattr(lists.type, "list_size"):
        return _running_total(lists.type.list_size * _present(lists))
    return _running_total(np.diff(lists.offsets.to_numpy()) * _present(lists))


def _array_taker(array: Any, shape: ArrayShape) -> Take:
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
    if whole.all() and not as_lists.any() and len(array) and lengths.min() == lengths.max():
        stacked = values.reshape(len(array), lengths[0], *rest).transpose(0, *(axis + 1 for axis in shape.axes))
        return functools.partial(np.ascontiguousarray(stacked).take, axis=0)

    def unusual(row: int, start: int, stop: int, length: int) -> Any:
        if not whole[row]:
            return array[row].as_py()
        items = np.fromiter(flat[start:stop].to_pylist(), object, stop - start)
        return items.reshape(length, *rest).transpose(shape.axes).tolist()

    usual = whole & ~as_lists

    def take(rows: Positions) -> list[Any]:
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

    return take


def _flat_values(flat: Any, edges: Positions) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The values in their own dtype, and which rows hold any that it can't stand for."""
    if _fits_dtype(flat):
        return flat.to_numpy(zero_copy_only=False), np.zeros(len(edges) - 1, np.bool_)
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

    def take(rows: Positions) -> list[Any]:
        values = zip(*(take_field(rows) for take_field in takers))
        return [dict(zip(names, row)) if is_present else None for row, is_present in zip(values, present[rows])]

    return take
