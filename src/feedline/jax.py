"""Batches that are already on JAX's devices."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError, StructureError, require
from feedline.lookahead import Prefetched, prefetched
from feedline.pipeline.structure import child, child_path, fields, rebuild

jax = require("jax", "jax")

__all__ = ["prefetch"]


def prefetch(loader: Iterable[Any], sharding: Any = None, *, depth: int = 2) -> Prefetched:
    """The loader's batches with each array of numbers as a `jax.Array`, copied `depth` batches ahead.

    sharding: a device, a `jax.sharding.Sharding`, or a structure of them like the batch's. None is the default device.
    """

    def start(batch: Any) -> Callable[[], Any]:
        # JAX copies in the background, and holds on to each array for as long as it reads or aliases it.
        placed = _place(batch, sharding, "batch")
        return lambda: placed

    return prefetched(loader, lambda: start, depth)


def _place(value: Any, sharding: Any, path: str) -> Any:
    names = fields(value)
    by_field = isinstance(sharding, (dict, list, tuple)) or fields(sharding) is not None
    if by_field and (names is None or set(names) != set(fields(sharding) or ())):
        raise StructureError(f"the structure of the sharding, {sharding!r}, is not that of `{path}`")
    if names is None:
        return _put(value, sharding, path)
    children = [
        _place(child(value, name), child(sharding, name) if by_field else sharding, child_path(path, value, name))
        for name in names
    ]
    return rebuild(value, names, children)


def _put(leaf: Any, sharding: Any, path: str) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, sharding)
    if not hasattr(leaf, "__array__") or (array := np.asarray(leaf)).dtype.kind in "OSUTMm":
        return leaf
    _expect_to_fit(array, path)
    if not getattr(sharding, "is_fully_addressable", True):  # each process of the job holds its own part of the batch
        return jax.make_array_from_process_local_data(sharding, array)
    return jax.device_put(array, sharding)


def _expect_to_fit(array: NDArray[Any], path: str) -> None:
    """JAX narrows 64-bit integers unless told otherwise, and would let them wrap around."""
    if (
        array.dtype.kind in "iu"
        and array.size
        and (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype
    ):
        limits = np.iinfo(narrow)
        if array.min() < limits.min or array.max() > limits.max:
            raise DataError(
                f"`{path}` holds integers from {array.min()} to {array.max()}, which JAX would cut to {narrow}. "
                "Leave that leaf out of the batch, or call jax.config.update('jax_enable_x64', True)."
            )
