"""Sizes and boxes, and random ones. Rows always come before columns."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, int]
Size = int | Sequence[int]
Range = tuple[float, float]
Fill = float | Sequence[float]  # one value, or one for each channel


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


def resized_shape(shape: Shape, size: Size) -> Shape:
    """`size` is (height, width), or one number for the shorter side."""
    height, width = as_shape(size)
    if np.size(size) == 1:
        return height * shape[0] // min(shape), width * shape[1] // min(shape)
    return height, width


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability, from 0 to 1, not {p!r}")


def check_box_ranges(scale: Range, ratio: Range) -> None:
    if not (0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale and ratio must each be a positive (least, most), not {scale} and {ratio}")


def random_box(shape: Shape, rng: np.random.Generator, scale: Range, ratio: Range, largest: Shape) -> Box | None:
    """Ten tries at a box of at most `largest`. `scale` bounds its share of the area, and `ratio` width over height."""
    rows, columns = shape
    for _ in range(10):
        area = rows * columns * (scale[0] + (scale[1] - scale[0]) * rng.random())
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** rng.random()
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= largest[0] and 0 < width <= largest[1]:
            top, left = int(rng.random() * (rows - height + 1)), int(rng.random() * (columns - width + 1))
            return Box(top, left, top + height, left + width)
    return None


def random_crop_box(shape: Shape, rng: np.random.Generator, scale: Range, ratio: Range) -> Box:
    """A random box that fits; failing that, the largest central one of an allowed ratio."""
    if box := random_box(shape, rng, scale, ratio, largest=shape):
        return box
    rows, columns = shape
    height = max(1, min(rows, round(columns / ratio[0])))
    width = max(1, min(columns, round(rows * ratio[1])))
    top, left = (rows - height) // 2, (columns - width) // 2
    return Box(top, left, top + height, left + width)
