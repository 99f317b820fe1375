"""An element crosses into tf.data as plain arrays, and is put together again there.

So no TensorFlow op runs on tf.data's Python threads, and each value is checked before tf.data could cast it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from feedline.data.structure import NUMBERS, child, child_path, fields, is_list_of
from feedline.errors import StructureError, private

ROOT = "element"

_REMEDY = "Pass spec= with None for each size that varies, or make the elements alike."
_CompositeTensor = private(private(tf, "__internal__", "tensorflow"), "CompositeTensor", "tensorflow")
_PYTHON_NUMBERS = (bool, int, float, complex)


def is_composite(value: Any) -> bool:
    return isinstance(value, _CompositeTensor)


def plain(value: Any) -> Any:
    """A tensor as a NumPy view or scalar. NumPy itself fails on a scalar tensor of bfloat16."""
    if not isinstance(value, tf.Tensor):
        return value
    return np.asarray(value) if value.ndim else value.numpy()


def to_array(value: Any, path: str) -> NDArray[Any]:
    """Text comes as objects, since NumPy's own string types drop trailing zero bytes."""
    value = plain(value)
    is_text = isinstance(value, (str, bytes)) or (is_list_of(value, (str, bytes)) and not is_list_of(value, NUMBERS))
    try:
        array = np.asarray(value, object if is_text else None)
        if array.dtype.kind in "SUT":
            return array.astype(object)
        if array.dtype.hasobject and not all(isinstance(item, (str, bytes)) for item in array.flat):
            raise TypeError("it holds something other than numbers or strings")
        tf.as_dtype(array.dtype)
    except (TypeError, ValueError) as error:
        raise StructureError(f"`{path}`, a {type(value).__name__}, can't become a tensor: {error}") from None
    return array


def flatten(value: Any, spec: Any, path: str = ROOT) -> list[NDArray[Any]]:
    """The arrays of an element, in the order of `flat_specs`."""
    if isinstance(spec, tf.TensorSpec):
        return [_dense(value, spec, path)]
    if spec is None:
        if value is not None:
            raise StructureError(f"`{path}` is a {type(value).__name__}, where the spec has None. {_REMEDY}")
        return []
    if isinstance(spec, tf.TypeSpec):
        if not (is_composite(value) and spec.is_compatible_with(value)):
            found = tf.type_spec_from_value(value) if is_composite(value) else type(value).__name__
            raise StructureError(f"`{path}` is a {found}, where the spec has a {spec}. {_REMEDY}")
        return [to_array(leaf, path) for leaf in tf.nest.flatten(value, expand_composites=True)]
    names = sorted(spec) if isinstance(spec, Mapping) else range(len(spec))
    present = range(len(value)) if type(value) is list else fields(value)
    if present is None or set(present) != set(names):
        found = f"a {type(value).__name__}" + ("" if present is None else f" of {list(present)}")
        raise StructureError(f"`{path}` is {found}, where the spec has a {type(spec).__name__} of {list(names)}")
    return [array for name in names for array in flatten(child(value, name), spec[name], child_path(path, value, name))]


def _dense(value: Any, spec: Any, path: str) -> NDArray[Any]:
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    is_ready = isinstance(value, (np.ndarray, np.generic)) and value.dtype == dtype and not dtype.hasobject
    array = np.asarray(value) if is_ready else to_array(value, path)
    if array.dtype != dtype:
        if not _takes_dtype(value, array, dtype):
            found = "strings" if array.dtype.hasobject else array.dtype
            raise StructureError(
                f"`{path}` holds {found}, where the spec has {spec.dtype.name}. Nothing is cast silently: "
                "convert it in your function, or pass another spec=."
            )
        array = array.astype(dtype)
    if not _fits(array.shape, spec.shape):
        raise StructureError(f"`{path}` has shape {array.shape}, where the spec has {spec.shape}. {_REMEDY}")
    return array


def _fits(sizes: tuple[int, ...], shape: Any) -> bool:
    if shape.rank is None:
        return True
    return len(sizes) == shape.rank and all(wanted in (None, size) for size, wanted in zip(sizes, shape.as_list()))


def _takes_dtype(value: Any, array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Python's numbers have no width of their own, so they take the spec's if they fit it."""
    if type(value) not in (*_PYTHON_NUMBERS, list) or (type(value) is list and _holds_numpy(value)):
        return False
    if not array.size:
        return True
    if array.dtype.hasobject or dtype.hasobject:
        return False
    if array.dtype.kind in "fc":
        return bool(np.can_cast(array.dtype, dtype, "same_kind"))
    return dtype.kind != "b" and bool((array.astype(dtype) == array).all())


def _holds_numpy(values: list[Any]) -> bool:
    return any(_holds_numpy(item) if type(item) is list else type(item) not in _PYTHON_NUMBERS for item in values)


def flat_specs(spec: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(spec, expand_composites=True) if leaf is not None]


def assemble(spec: Any, tensors: Iterator[Any]) -> Any:
    """The inverse of `flatten`, on tensors. `tf.nest` takes 30 µs a node, so the usual ones are done without it."""
    if isinstance(spec, tf.TensorSpec):
        return next(tensors)
    if type(spec) is tuple:
        return tuple(assemble(part, tensors) for part in spec)
    if type(spec) is dict:
        parts = {name: assemble(spec[name], tensors) for name in sorted(spec)}
        return {name: parts[name] for name in spec}
    flat = [None if leaf is None else next(tensors) for leaf in tf.nest.flatten(spec, expand_composites=True)]
    return tf.nest.pack_sequence_as(spec, flat, expand_composites=True)
