"""Sizes and boxes. Rows always come before columns."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, int]
Size = int | Sequence[int]


class Box(NamedTuple):
    """Measured between the edges of pixels: a whole image is `Box(0, 0, height, width)`."""

    top: float
    left: float
    bottom: float
    right: float


def as_shape(size: Size) -> Shape:
    """A number stands for a square."""
    try:
        sides = [operator.index(side) for side in ([size] if isinstance(size, int) else np.ravel(size))]
    except TypeError:
        raise TypeError(f"size must be an integer or (height, width) in integers, not {size!r}") from None
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(f"size must be a positive integer or (height, width), not {size!r}")
    return sides[0], sides[-1]
