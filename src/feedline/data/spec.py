"""The specs that `.check` takes: an element's structure, with a shape and dtype, a type or None for each leaf.

The spec and the element are walked side by side, and the first difference is an error that spells the way to it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.data.structure import child, child_path, fields
from feedline.errors import StructureError
from feedline.tensors import dtype_name, is_tensor


def check(spec: Any, element: Any, path: str = "element") -> Any:
    """Return the element if it matches the spec."""
    if _is_shape_and_dtype(spec):
        _check_array(spec[0], spec[1], element, path)
    elif isinstance(spec, np.dtype) or _is_number_type(spec):
        _check_array(None, spec, element, path)
    elif isinstance(spec, type):
        if not isinstance(element, spec):
            raise StructureError(f"`{path}` should be a {spec.__name__}, but is a {type(element).__name__}")
    elif hasattr(spec, "shape") and hasattr(spec, "dtype"):
        _check_array(spec.shape, spec.dtype, element, path)
    elif spec is not None:
        _check_container(spec, element, path)
    return element


def _is_number_type(spec: Any) -> bool:
    return isinstance(spec, type) and (spec in (bool, int, float, complex) or issubclass(spec, np.generic))


def _is_shape_and_dtype(spec: Any) -> bool:
    return (
        type(spec) is tuple
        and len(spec) == 2
        and isinstance(spec[0], (tuple, list))
        and all(size is None or type(size) is int for size in spec[0])
        and fields(spec[1]) is None
    )


def _check_container(spec: Any, element: Any, path: str) -> None:
    names = fields(spec)
    if names is None:
        raise TypeError(f"{spec!r} is no spec for `{path}`: give (shape, dtype), a type, an example array or None")
    found = range(len(element)) if isinstance(element, list) else fields(element)
    if found is None or isinstance(spec, Mapping) != isinstance(element, Mapping) or set(found) != set(names):
        what = f"a {type(element).__name__}" + ("" if found is None else f" of {list(found)}")
        raise StructureError(f"`{path}` should be a {type(spec).__name__} of {list(names)}, but is {what}")
    for name in names:
        check(child(spec, name), child(element, name), child_path(path, element, name))


def _check_array(shape: Any, dtype: Any, leaf: Any, path: str) -> None:
    if fields(leaf) is not None:
        raise StructureError(f"`{path}` should be an array or a number, but is a {type(leaf).__name__}")
    array = leaf if is_tensor(leaf) else np.asarray(leaf)
    found = tuple(array.shape)
    if shape is not None and (
        len(found) != len(shape) or any(size not in (None, -1, actual) for size, actual in zip(shape, found))
    ):
        raise StructureError(f"`{path}` should have shape {tuple(shape)}, but has {found}")
    found_dtype = dtype_name(array) if is_tensor(array) else array.dtype.name
    if dtype is not None and not _dtype_matches(dtype, found_dtype):
        raise StructureError(f"`{path}` should have dtype {_name(dtype)}, but has {found_dtype}")


def _dtype_matches(expected: Any, found: str) -> bool:
    if isinstance(expected, type) and expected in (bool, int, float, complex, str, bytes):
        return expected.__name__ in found  # `int` stands for every width of integer, and so on
    return _name(expected) == found


def _name(dtype: Any) -> str:
    if isinstance(dtype, type):
        return np.dtype(dtype).name if issubclass(dtype, np.generic) else dtype.__name__
    if isinstance(dtype, str) and dtype != "bfloat16":
        return np.dtype(dtype).name
    return dtype_name(getattr(dtype, "name", dtype))
