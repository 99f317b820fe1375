"""Finds out when many views of one array, as sliding windows are, would together be larger than the array.

Pickle copies each view by itself. That is right for a small slice of a large array, and ruinous for a million windows
over one series.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import frameworks
from feedline.introspection.pickle_walk import Reduced
from feedline.snapshot.mappings import bytes_of_storage


class Owner(NamedTuple):
    """The array, or the tensor's storage, that holds a view's memory."""

    address: int
    size: int
    holder: NDArray[Any] | frameworks.Storage

    def as_bytes(self) -> NDArray[np.uint8]:
        """All of its memory, without a copy."""
        if isinstance(self.holder, np.ndarray):
            return np.asarray(self.holder).ravel("K").view(np.uint8)
        return np.frombuffer(bytes_of_storage(self.holder), np.uint8)


def owner_of(view: NDArray[Any]) -> Owner | None:
    """None if it is no view."""
    owner = None
    base: Any = view.base
    while base is not None:
        if isinstance(base, np.ndarray):
            if base.flags.forc and not base.dtype.hasobject:
                owner = base
        elif (storage := frameworks.storage_of(base)) is not None:
            return Owner(storage.data_ptr(), storage.nbytes(), storage)
        base = getattr(base, "base", None)
    if owner is None:
        return None
    return Owner(owner.ctypes.data, owner.nbytes, owner)


class Views:
    """One for each pickle. Views are copied until the copies outweigh their owner, and from then on refer to it."""

    def __init__(self) -> None:
        self._copied: dict[tuple[int, int], int] = {}  # bytes, by the owner's address and size
        self._wholes: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def reduce(self, view: NDArray[Any]) -> Reduced:
        """NotImplemented, if it is to be copied."""
        owner = owner_of(view)
        if owner is None or not view.size or view.dtype.hasobject:
            return NotImplemented
        key = owner.address, owner.size
        self._copied[key] = self._copied.get(key, 0) + view.nbytes
        if self._copied[key] <= 2 * owner.size:
            return NotImplemented
        if key not in self._wholes:
            self._wholes[key] = owner.as_bytes()
        whole = self._wholes[key]
        if view is whole:
            return NotImplemented
        return np.ndarray, (view.shape, view.dtype, whole, view.ctypes.data - owner.address, view.strides)
