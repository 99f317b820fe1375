"""Copies batches to JAX's devices ahead of their use. `lookahead.py` keeps the queue, and this places one batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.structure import child, child_path, fields, map_leaves
from feedline.errors import DataError, StructureError, require
from feedline.lookahead import Prefetched, prefetched

jax = require("jax", "jax")


def prefetch(loader: Iterable[Any], sharding: Any = None, *, depth: int = 2) -> Prefetched:
    """The loader's batches with each array of numbers as a `jax.Array`, copied while the training step runs.

    Args:
        loader: Any iterable of batches. Its length, its state and its other attributes show through.
        sharding: A device, a `jax.sharding.Sharding`, or a structure of them like the batch's; or None for the default.
        depth: How many batches are copied ahead.
    """

    def start(batch: Any) -> Callable[[], Any]:
        # JAX copies in the background, and holds on to each array for as long as it reads or aliases it.
        placed = _place(batch, sharding)
        return lambda: placed

    return prefetched(loader, lambda: start, depth)


class _Move(NamedTuple):
    array: Any
    sharding: Any


def _place(batch: Any, sharding: Any) -> Any:
    """In one call of `device_put`, since a call costs more than a small leaf does."""
    leaves = list(_leaves(batch, sharding, "batch"))
    moves = [leaf for leaf in leaves if type(leaf) is _Move]
    shardings = [move.sharding for move in moves] if _is_structure(sharding) else sharding
    moved = iter(jax.device_put([move.array for move in moves], shardings))
    placed = (next(moved) if type(leaf) is _Move else leaf for leaf in leaves)
    return map_leaves(lambda _: next(placed), batch)


def _is_structure(sharding: Any) -> bool:
    return isinstance(sharding, list) or fields(sharding) is not None


def _leaves(value: Any, sharding: Any, path: str) -> Iterator[Any]:
    """Each as a `_Move`, or as it is to stay."""
    names, by_field = fields(value), _is_structure(sharding)
    if by_field and (names is None or set(names) != set(fields(sharding) or ())):
        raise StructureError(f"the structure of the sharding, {sharding!r}, is not that of `{path}`")
    if names is None:
        yield _leaf(value, sharding, path)
    for name in names or ():
        own = child(sharding, name) if by_field else sharding
        yield from _leaves(child(value, name), own, child_path(path, value, name))


def _leaf(leaf: Any, sharding: Any, path: str) -> Any:
    if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
        return _Move(leaf, sharding)
    if not hasattr(leaf, "__array__") or (array := np.asarray(leaf)).dtype.kind in "OSUTMm":
        return leaf
    if array.dtype.kind in "iu":
        _expect_to_fit(array, path)
    if not getattr(sharding, "is_fully_addressable", True):  # each process of the job holds its own part of the batch
        return jax.make_array_from_process_local_data(sharding, array)
    return _Move(array, sharding)


def _expect_to_fit(integers: NDArray[Any], path: str) -> None:
    """JAX narrows 64-bit integers unless told otherwise, and would let them wrap around."""
    narrow = jax.dtypes.canonicalize_dtype(integers.dtype)
    if narrow != integers.dtype and np.count_nonzero(integers.astype(narrow) != integers):
        raise DataError(
            f"`{path}` holds integers from {integers.min()} to {integers.max()}, which JAX would cut to {narrow}. "
            "Leave that leaf out of the batch, or call jax.config.update('jax_enable_x64', True)."
        )
