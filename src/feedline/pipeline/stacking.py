"""One leaf of many samples becomes one array. Nothing is broadcast or cast: dtypes promote as in `numpy.stack`."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.pipeline.structure import NUMBERS, is_list_of
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor, is_tensor

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
Stack = Callable[[Sequence[Any], str, Any, Allocate], Any]

_TINY = 1024  # bytes
_shape, _dtype, _ndim = map(operator.attrgetter, ("shape", "dtype", "ndim"))


class Mismatch(Exception):
    """The sample in `row` doesn't fit the one in row `other`. The caller knows which samples those are."""

    def __init__(self, row: int, path: str, found: str, expected: str, remedy: str = "", other: int = 0) -> None:
        self.row, self.path, self.found, self.expected = row, path, found, expected
        self.remedy, self.other = remedy, other

    def describe(self, samples: Sequence[Any]) -> str:
        return (
            f"sample {samples[self.row]!r} has {self.found} at `{self.path}`, "
            f"where sample {samples[self.other]!r} has {self.expected}. {self.remedy}"
        ).rstrip()


def expect_alike(column: Sequence[Any], path: str, trait: Callable[[Any], str], remedy: str = "") -> None:
    """Raise for the first value whose trait is not the commonest one."""
    traits = [trait(value) for value in column]
    if len(set(traits)) > 1:
        usual = max(dict.fromkeys(traits), key=traits.count)
        row = next(row for row, found in enumerate(traits) if found != usual)
        raise Mismatch(row, path, traits[row], usual, remedy, traits.index(usual))


def type_name(value: object) -> str:
    return f"a value of type {type(value).__qualname__}"


def stack(column: Sequence[Any], path: str, pad: Any, allocate: Allocate) -> Any:
    first = column[0]
    if pad is None or isinstance(first, NUMBERS):
        try:
            if (quick := _stack_uniform(first, column, allocate)) is not None:
                return quick
        except (TypeError, ValueError, RuntimeError, AttributeError):
            pass  # they differ somehow: the general route promotes them, or says how
    elif _are_sequences(first, column):
        return _pad_sequences(first, column, path, pad, allocate)
    kinds = {_kind(value) for value in {type(value): value for value in column}.values()}
    if any(type(value) is list and not is_list_of(value, NUMBERS) for value in column):
        kinds = {_kind(value) for value in column if type(value) is not list or value}
    if kinds == {"other"}:
        return list(column)
    if "other" in kinds:
        expect_alike(column, path, lambda value: type_name(value) if _kind(value) == "other" else "numbers")
    if "tensor" in kinds:
        return _stack_tensors(column, path, pad, allocate)
    if any(isinstance(value, np.ndarray) and hasattr(value, "mask") for value in column):
        masks = _stack_arrays([np.ma.getmaskarray(value) for value in column], path, pad is not None or None, allocate)
        return np.ma.array(_stack_arrays(column, path, pad, allocate), mask=masks)
    return _stack_arrays(column, path, pad, allocate)


def _stack_uniform(first: Any, column: Sequence[Any], allocate: Allocate) -> Any:
    """The usual cases in one call each, or None."""
    kind = type(first)
    if kind is np.ndarray and first.ndim:
        are_plain = operator.countOf(map(type, column), kind) == len(column)  # a mask would get lost
        return stack_same_arrays(first, column, allocate) if are_plain else None
    if isinstance(first, NUMBERS) or (kind is list and first and isinstance(first[0], NUMBERS)):
        numbers = np.array(column)
        # It promotes two at a time, which for mixed NumPy scalars can end higher than `numpy.stack` does.
        if numbers.dtype.kind in "biufc" and (numbers.itemsize == 8 or len(set(map(type, column))) == 1):
            batch = allocate(numbers.shape, numbers.dtype)
            batch[...] = numbers
            return batch
    elif kind is str or kind is bytes:
        return list(column) if len(set(map(type, column))) == 1 else None
    elif is_tensor(first):
        return sys.modules["torch"].stack(column)
    return None


def stack_same_arrays(first: NDArray[Any], column: Sequence[Any], allocate: Allocate) -> NDArray[Any] | None:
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


def _pad_sequences(first: Any, column: Sequence[Any], path: str, pad: Any, allocate: Allocate) -> NDArray[Any]:
    lengths = list(map(len, column))
    batch = allocate((len(column), max(lengths)), first.dtype)
    if min(lengths) < max(lengths):
        batch[...] = exact_pad(pad, first.dtype, path)
    for row, length, sequence in zip(batch, lengths, column):
        row[:length] = sequence
    return batch


def _kind(value: Any) -> str:
    if is_tensor(value):
        return "tensor"
    if isinstance(value, (str, bytes)):
        return "other"
    if isinstance(value, NUMBERS) or is_list_of(value, NUMBERS):
        return "array"
    return "array" if hasattr(value, "__array__") or hasattr(value, "__array_interface__") else "other"


def _stack_tensors(column: Sequence[Any], path: str, pad: Any, allocate: Allocate) -> Any:
    torch = sys.modules["torch"]
    tensors = [torch.as_tensor(value) for value in column]
    if pad is None:
        _expect_same_shape(tensors, path)
        return torch.stack(tensors)
    _expect_same_rank(tensors, path)
    dtype = torch.cat([tensor.new_empty(0) for tensor in tensors]).dtype
    batch = torch.empty((len(tensors), *_largest_shape(tensors)), dtype=dtype)
    if len({tensor.shape for tensor in tensors}) > 1:
        batch.fill_(pad if dtype.is_floating_point else exact_pad(pad, as_array(batch).dtype, path).item())
    return _fill_corners(batch, tensors)


def _stack_arrays(column: Sequence[Any], path: str, pad: Any, allocate: Allocate) -> NDArray[Any]:
    arrays = [_as_array(value, row, path) for row, value in enumerate(column)]
    expect_alike(arrays, path, lambda array: "text" if array.dtype.kind in "SUT" else "numbers")
    # An empty list has no dtype of its own, and must not turn its neighbours' integers into floats.
    dtypes = {array.dtype for array, value in zip(arrays, column) if array.size or type(value) is not list}
    dtype = np.result_type(*dtypes) if dtypes else np.asarray(0.0 if pad is None else pad).dtype
    if pad is None:
        _expect_same_shape(arrays, path)
    else:
        _expect_same_rank(arrays, path)
    batch = allocate((len(arrays), *_largest_shape(arrays)), dtype)
    if len({array.shape for array in arrays}) > 1:
        batch[...] = exact_pad(pad, dtype, path)
    _fill_corners(batch, arrays)
    return batch


def _as_array(value: Any, row: int, path: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except ValueError:
        raise Mismatch(row, path, "nested lists of unequal length", "no one shape", other=row) from None


def _expect_same_shape(arrays: Sequence[Any], path: str) -> None:
    remedy = "Give them one shape, or use .batch(n, pad=0) or .batch(n, collate=...)."
    expect_alike(arrays, path, lambda array: f"shape {tuple(array.shape)}", remedy)


def _expect_same_rank(arrays: Sequence[Any], path: str) -> None:
    if len({array.ndim for array in arrays}) > 1:
        expect_alike(arrays, path, lambda array: f"{array.ndim} dimensions", "Padding can't add a dimension.")


def _largest_shape(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(max, zip(*{array.shape for array in arrays})))


def _fill_corners(batch: Any, arrays: Sequence[Any]) -> Any:
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape), ...)] = array
    return batch


def exact_pad(pad: Any, dtype: np.dtype[Any], path: str) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        value = np.asarray(pad).astype(dtype)
    if dtype.kind in "biu" and value != pad:
        raise ValueError(f"pad={pad!r} doesn't fit the {dtype} at `{path}`. Give each leaf its own pad value.")
    return value


class Rows:
    """Large leaves, each copied into the batch as soon as it is made, while it is still in the CPU's cache."""

    LARGE = 32 * 1024

    @classmethod
    def suits(cls, leaf: Any) -> bool:
        if type(leaf) is np.ndarray or type(leaf) is np.memmap:
            return leaf.nbytes >= cls.LARGE and not leaf.dtype.hasobject
        return is_plain_tensor(leaf) and not leaf.requires_grad and math.prod(leaf.shape) * leaf.itemsize >= cls.LARGE

    def __init__(self, first: Any, capacity: int, allocate: Allocate) -> None:
        self._like = type(first), first.shape, first.dtype
        self._tensor_dtype = dtype_name(first) if is_tensor(first) else None
        self._batch = allocate((capacity, *first.shape), self._array(first).dtype)
        self._filled = 0
        self._misfits: list[Any] = []

    def _array(self, leaf: Any) -> Any:
        return as_array(leaf) if self._tensor_dtype else leaf

    def append(self, leaf: Any) -> None:
        if self._misfits or type(leaf) is not self._like[0] or (leaf.shape, leaf.dtype) != self._like[1:]:
            self._misfits.append(leaf)
        else:
            self._batch[self._filled] = self._array(leaf)
            self._filled += 1

    def finish(self, path: str, allocate: Allocate, stack: Stack) -> Any:
        batch = self._batch[: self._filled]
        if self._tensor_dtype:
            batch = as_tensor(batch, self._tensor_dtype)
        return stack([*batch, *self._misfits], path, None, allocate) if self._misfits else batch
