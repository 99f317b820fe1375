"""One leaf of many samples becomes one array. Nothing is broadcast, and no value changes.

`stack` tries the usual cases first, each in one or two calls of NumPy: rows that are an array already, arrays of one
shape and dtype, numbers, strings. Whatever those decline takes the general route, which looks at each value. There,
dtypes promote as in `numpy.stack`, but for integers that would become floats which can't hold them, and samples that
can't share an array raise a `Mismatch` that says which one is the odd one. Leaves that are no numbers stay a list.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import frameworks
from feedline.data import pandas_samples
from feedline.data.columns import Column, Ragged, Strings, lengths, rows_between
from feedline.data.copying import copy_value
from feedline.data.memory import Allocate, is_from
from feedline.data.structure import NUMBERS
from feedline.data.tables import library_of
from feedline.tensors import is_tensor, stack_tensors

FOR_NULLS = "For the nulls of a Parquet or Arrow file, pass fill=."

_TINY = 1024  # bytes of an array that is quicker to join as bytes
_SHORT = 1024  # items in a row, up to which padding through a mask is quicker than row by row
_EXACT_FLOATS = 2**53  # up to here, a float64 holds every integer
_shape, _dtype, _ndim = map(operator.attrgetter, ("shape", "dtype", "ndim"))


class Mismatch(Exception):
    """The sample in `row` doesn't fit the one in row `other`, or with None a size that was asked for.

    The collator knows only rows. Its caller knows which samples those are, and words the error with `describe`.
    """

    def __init__(self, row: int, path: str, found: str, expected: str, remedy: str = "", other: int | None = 0) -> None:
        self.row, self.path, self.found, self.expected = row, path, found, expected
        self.remedy, self.other = remedy, other

    def describe(self, samples: Sequence[Any]) -> str:
        contrast = f"but {self.expected}"
        if self.other is not None:
            contrast = f"where sample {samples[self.other]!r} has {self.expected}"
        return f"sample {samples[self.row]!r} has {self.found} at `{self.path}`, {contrast}. {self.remedy}".rstrip()


def expect_alike(column: Sequence[Any], path: str, trait: Callable[[Any], str], remedy: str = "") -> None:
    """Raise for the first value whose trait is not the commonest one."""
    traits = [trait(value) for value in column]
    if len(set(traits)) > 1:
        usual = max(dict.fromkeys(traits), key=traits.count)
        row = next(row for row, found in enumerate(traits) if found != usual)
        raise Mismatch(row, path, traits[row], usual, remedy, traits.index(usual))


def type_name(value: object) -> str:
    return f"a value of type {type(value).__qualname__}"


def stack(column: Column, path: str, pad: Any, allocate: Allocate) -> Any:
    """One leaf of the batch: an array, a tensor, or a list of other objects.

    Args:
        column: That leaf of each sample.
        path: What an error calls the leaf.
        pad: What fills up arrays of unequal shapes, or None if they must be equal.
        allocate: Gives the memory for an array.
    """
    if type(column) is list:
        return _stack_list(column, path, pad, allocate)
    if type(column) is Strings:
        return list(column)
    if is_from(allocate, column) and not (isinstance(column, np.ndarray) and _holds_strings(column)):
        return column
    if type(column) is Ragged and _holds_numbers(column.values):
        column = rows_between(column.values, column.offsets)
        if type(column) is Ragged and pad is not None:
            return pad_rows(column, path, pad, allocate)
    if isinstance(column, np.ndarray) and _holds_numbers(column):
        batch = allocate(column.shape, column.dtype)
        batch[...] = column
        return batch
    if is_tensor(column):
        tensor: Any = column
        return tensor.clone()
    return _stack_list(list(column), path, pad, allocate)


def _holds_numbers(array: Any) -> bool:
    """Or other values that are nothing more than their bytes."""
    return type(array) in (np.ndarray, np.memmap) and not array.dtype.hasobject and not _holds_strings(array)


def _holds_strings(array: NDArray[Any]) -> bool:
    """One in each row. A batch has those in a list."""
    return array.ndim == 1 and array.dtype.kind in "SUT"


def _stack_list(column: list[Any], path: str, pad: Any, allocate: Allocate) -> Any:
    first = column[0]
    if type(first) is np.ndarray and first.dtype.hasobject:
        column = list(map(copy_value, column))  # stacking copies only the references
    if pad is None or isinstance(first, (*NUMBERS, str, bytes)):
        try:
            if (quick := _stack_uniform(first, column, allocate)) is not None:
                return quick
        except (TypeError, ValueError, RuntimeError, AttributeError):
            pass  # they differ somehow: the general route promotes them, or says how
    elif _are_sequences(first, column):
        return pad_rows(column, path, pad, allocate)
    kinds = {_kind(value) for value in {type(value): value for value in column}.values()}
    if list in map(type, column):  # an empty one is whatever the others are
        kinds = {_kind(value) for value in column if type(value) is not list or value} or {"array"}
    if kinds == {"other"}:
        return list(map(copy_value, column))
    if "other" in kinds:
        remedy = "Give them one type in a .map(), which may fill in missing values, or use .batch(n, collate=list)."
        if any(value is None or _is_list_with_none(value) for value in column):
            remedy += f' {FOR_NULLS} For the gaps in a DataFrame, use its fillna(-1), or astype("float64") to get NaN.'
        expect_alike(column, path, _content_name, remedy)
    if hasattr(first, "iloc") and (found := pandas_samples.reordered(column)) is not None:
        row, labels, usual = found
        remedy = "Give them one order, as with .reindex(...), or call .to_numpy() to stack them by position."
        raise Mismatch(row, path, f"the labels {labels}", f"{usual}", remedy)
    if "tensor" in kinds:
        for framework in frameworks.imported():
            if (batch := framework.stack(column, path, pad)) is not None:
                return batch
    if any(isinstance(value, np.ndarray) and hasattr(value, "mask") for value in column):
        masks = _stack_arrays([np.ma.getmaskarray(value) for value in column], path, pad is not None or None, allocate)
        return np.ma.array(_stack_arrays(column, path, pad, allocate), mask=masks)
    return _stack_arrays(column, path, pad, allocate)


def _is_list_with_none(value: Any) -> bool:
    return type(value) is list and any(item is None or _is_list_with_none(item) for item in value)


def _content_name(value: Any) -> str:
    if _kind(value) != "other":
        return "numbers"
    return "a list that holds None" if _is_list_with_none(value) else type_name(value)


def _stack_uniform(first: Any, column: Sequence[Any], allocate: Allocate) -> Any:
    """The usual cases in one call each, or None."""
    kind = type(first)
    if kind is np.ndarray and first.ndim:
        are_plain = operator.countOf(map(type, column), kind) == len(column)  # a mask would get lost
        return stack_same_arrays(first, column, allocate) if are_plain else None
    if isinstance(first, NUMBERS) or (kind is list and first and isinstance(first[0], NUMBERS)):
        numbers = np.array(column)
        if _may_be_rounded(numbers):
            return None
        # It promotes two at a time, which for mixed NumPy scalars can end higher than `numpy.stack` does.
        if numbers.dtype.kind in "biufc" and (numbers.itemsize == 8 or len(set(map(type, column))) == 1):
            batch = allocate(numbers.shape, numbers.dtype)
            batch[...] = numbers
            return batch
    elif kind is str or kind is bytes:
        return list(column) if operator.countOf(map(type, column), kind) == len(column) else None
    elif is_tensor(first) and operator.countOf(map(_dtype, column), first.dtype) == len(column):
        return stack_tensors(column)
    return None


def stack_same_arrays(first: NDArray[Any], column: Sequence[Any], allocate: Allocate) -> NDArray[Any] | None:
    """For plain arrays like the first. If one is unlike, it gives None, or raises TypeError or ValueError."""
    count, shape, dtype = len(column), first.shape, first.dtype
    if 0 < first.nbytes <= _TINY and dtype.kind in "biuf" and first.flags.c_contiguous:
        # Joining bytes costs a quarter of what concatenate does for each row, which pays for the checks.
        if operator.countOf(map(_shape, column), shape) + operator.countOf(map(_dtype, column), dtype) < 2 * count:
            return None
        joined = b"".join(column)
        batch = allocate((count, *shape), dtype)
        batch[...] = np.ndarray(batch.shape, dtype, joined)
        return batch
    if operator.countOf(map(len, column), shape[0]) < count:
        return None
    batch = allocate((count, *shape), dtype)
    # This checks the other dimensions and the dtypes.
    np.concatenate(column, out=batch.reshape(count * shape[0], *shape[1:]), casting="no")
    return batch


def _are_sequences(first: Any, column: Sequence[Any]) -> bool:
    """Plain arrays of one dimension and one dtype of numbers, as tokens are."""
    if set(map(type, column)) != {np.ndarray} or first.dtype.kind not in "biufc" or not first.dtype.isnative:
        return False
    return operator.countOf(map(_dtype, column), first.dtype) == len(column) == operator.countOf(map(_ndim, column), 1)


def pad_rows(column: Column, path: str, pad: Any, allocate: Allocate) -> NDArray[Any]:
    """For arrays of one dtype that differ only in length."""
    first, sizes = column[0], lengths(column)
    longest = int(sizes.max())
    batch = allocate((len(column), longest, *first.shape[1:]), first.dtype)
    if sizes.min() < longest:
        batch[...] = exact_pad(pad, first.dtype, path)
    if type(column) is Ragged and longest <= _SHORT:
        batch[np.arange(longest, dtype=np.int16) < sizes.astype(np.int16)[:, None]] = column.flat
    else:
        for row, (size, sequence) in enumerate(zip(sizes.tolist(), column)):
            batch[row, :size] = sequence
    return batch


def _kind(value: Any) -> str:
    if is_tensor(value):
        return "tensor"
    if isinstance(value, (str, bytes)):
        return "other"
    if isinstance(value, NUMBERS) or (type(value) is list and _are_numbers(value)):
        return "array"
    return "array" if hasattr(value, "__array__") or hasattr(value, "__array_interface__") else "other"


def _are_numbers(items: Sequence[Any]) -> bool:
    """Or lists or tuples of numbers, as boxes are."""
    others = {kind for kind in set(map(type, items)) if not issubclass(kind, NUMBERS)}
    return not others or all(type(item) in (list, tuple) and _are_numbers(item) for item in items)


def _may_be_rounded(array: NDArray[Any]) -> bool:
    """Whether NumPy may have changed an integer in making this array. Only 64-bit ones are ever cut short."""
    return array.dtype.kind in "fc" and array.itemsize >= 8 and bool((np.abs(array) >= _EXACT_FLOATS).any())


def exact_array(values: Any) -> NDArray[Any]:
    """`numpy.asarray`, but with an OverflowError where that would change an integer."""
    array = np.asarray(values)
    if hasattr(values, "iloc") and library_of(values) == "pandas" and _may_be_rounded(array):
        rounded = pandas_samples.rounded_integer(values, array)
        if rounded is not None:
            raise OverflowError(
                f"{array.dtype} would change the integer {rounded}. Fill any gaps, and make a DataFrame a dict of its "
                "columns, with dict(table.items()), so that each keeps its dtype."
            )
    if not isinstance(values, (list, tuple)) or not _may_be_rounded(array):
        return array
    numbers = np.array(values, object).ravel().tolist()
    if all(isinstance(number, (int, np.integer, np.bool_)) for number in numbers):
        integers = list(map(int, numbers))
        if (dtype := _integer_dtype(min(integers), max(integers))) is not None:
            return np.array(integers, dtype).reshape(array.shape)
    for number, stored in zip(numbers, array.ravel().tolist()):
        if isinstance(number, (int, np.integer)) and int(number) != stored:
            raise OverflowError(
                f"no dtype holds the integer {number} as well as the numbers beside it: {array.dtype} would change it. "
                "Convert them to one type first."
            )
    return array


def _integer_dtype(least: int, most: int) -> np.dtype[Any] | None:
    for dtype in np.int64, np.uint64:
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    return None


def common_dtype(arrays: Sequence[NDArray[Any]], path: str) -> np.dtype[Any]:
    """The one that NumPy promotes them to, unless that would change an integer."""
    dtypes = {array.dtype for array in arrays}
    dtype: np.dtype[Any] = np.result_type(*dtypes)
    if len(dtypes) == 1 or dtype.kind not in "fc":
        return dtype
    for row, array in enumerate(arrays):
        if array.dtype.kind in "iu" and array.astype(dtype).tolist() != array.tolist():
            if all(each.kind in "biu" for each in dtypes):
                filled = [each for each in arrays if each.size]
                least, most = min(int(each.min()) for each in filled), max(int(each.max()) for each in filled)
                if (integers := _integer_dtype(least, most)) is not None:
                    return integers
            raise rounding_mismatch(row, arrays, dtype, path)
    return dtype


def rounding_mismatch(row: int, arrays: Sequence[Any], dtype: Any, path: str) -> Mismatch:
    other = next(number for number, array in enumerate(arrays) if array.dtype != arrays[row].dtype)
    remedy = "Convert them to one type in a .map(), or use .batch(n, collate=list)."
    return Mismatch(row, path, f"an integer that {dtype} would change", str(arrays[other].dtype), remedy, other)


def with_shaped_empties(arrays: list[Any], column: Sequence[Any]) -> list[Any]:
    """An empty list has no dtype or rank of its own, so it takes those of its neighbours. So does `array([])` among
    arrays of more dimensions, as an image without boxes has."""
    model = next((array for array in arrays if array.ndim and tuple(array.shape) != (0,)), None)
    if model is None:
        model = next((array for array, value in zip(arrays, column) if type(value) is not list), None)
    if model is None or not model.ndim:
        return arrays
    shaped = []
    for array, value in zip(arrays, column):
        is_blank = tuple(array.shape) == (0,) and (type(value) is list or model.ndim > 1)
        shaped.append(model[:0] if is_blank else array)
    return shaped


def _stack_arrays(column: Sequence[Any], path: str, pad: Any, allocate: Allocate) -> NDArray[Any]:
    arrays = with_shaped_empties([_as_array(value, row, path) for row, value in enumerate(column)], column)
    expect_alike(arrays, path, lambda array: "text" if array.dtype.kind in "SUT" else "numbers")
    if all(type(value) is list and not array.size for array, value in zip(arrays, column)):
        dtype = np.asarray(0.0 if pad is None else pad).dtype
    else:
        dtype = common_dtype(arrays, path)
    if pad is None:
        expect_same_shape(arrays, path)
    else:
        expect_same_rank(arrays, path)
    batch = allocate((len(arrays), *largest_shape(arrays)), dtype)
    if len({array.shape for array in arrays}) > 1:
        batch[...] = exact_pad(pad, dtype, path)
    fill_corners(batch, arrays)
    return batch


def _as_array(value: Any, row: int, path: str) -> NDArray[Any]:
    try:
        return exact_array(value)
    except OverflowError as error:
        raise Mismatch(row, path, "numbers of several types", "no one dtype", f"There, {error}", row) from None
    except ValueError:
        remedy = "Make them equally long in a .map(), or keep the lists with .batch(n, collate=list)."
        raise Mismatch(
            row, path, "nested lists of unequal length", "an array needs one shape", remedy, other=None
        ) from None


def expect_same_shape(arrays: Sequence[Any], path: str) -> None:
    remedy = "Give them one shape, or use .batch(n, pad=0) or .batch(n, collate=...)."
    expect_alike(arrays, path, lambda array: f"shape {tuple(array.shape)}", remedy)


def expect_same_rank(arrays: Sequence[Any], path: str) -> None:
    if len({array.ndim for array in arrays}) > 1:
        expect_alike(arrays, path, lambda array: f"{array.ndim} dimensions", "Padding can't add a dimension.")


def largest_shape(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(max, zip(*{array.shape for array in arrays})))


def fill_corners(batch: Any, arrays: Sequence[Any]) -> Any:
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape), ...)] = array
    return batch


def exact_pad(pad: Any, dtype: np.dtype[Any], path: str) -> NDArray[Any]:
    """The pad in this dtype. It raises if that would make it another integer, as -1 would become 255."""
    with np.errstate(invalid="ignore"):
        value = np.asarray(pad).astype(dtype)
    if dtype.kind in "biu" and value != pad:
        raise ValueError(f"pad={pad!r} doesn't fit the {dtype} at `{path}`. Give each leaf its own pad value.")
    return value
