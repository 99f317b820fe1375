"""Where the arrays of a batch are made.

Whoever runs a task passes down an `Allocate`, which works like `numpy.empty`. In a worker process it hands out shared
memory, so a batch that is written there reaches the consumer without another copy.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
T = TypeVar("T")

LARGE = 32 * 1024  # bytes of an array, from which on copying it costs more than handling it


class BatchMemory:
    """An `Allocate` that remembers its arrays. The collator leaves those where they are, and copies any other."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self.arrays: dict[int, object] = {}  # by id

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        array = self._allocate(shape, dtype)
        self.arrays[id(array)] = array
        return array


def adopt(allocate: Allocate, view: T) -> T:
    """Says that a view or a tensor lies in memory that `allocate` gave, and returns it."""
    if type(allocate) is BatchMemory:
        allocate.arrays[id(view)] = view
    return view


def is_from(allocate: Allocate, array: object) -> bool:
    """Whether the array is known to have been made for the batch."""
    return type(allocate) is BatchMemory and id(array) in allocate.arrays
