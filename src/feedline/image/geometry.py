"""Operations that move whole pixels, and so work on any dtype."""

from typing import overload

import cv2
import numpy as np

from feedline.image.loading import ImageLike, open_image, open_mask
from feedline.image.resampling import OPENCV_DTYPES
from feedline.image.shapes import Array, Shape, Size, as_shape


@overload
def center_crop(image: ImageLike, size: Size, *, mask: None = None, fill: float = 0, mask_fill: float = 0) -> Array: ...
@overload
def center_crop(
    image: ImageLike, size: Size, *, mask: ImageLike, fill: float = 0, mask_fill: float = 0
) -> tuple[Array, Array]: ...
def center_crop(
    image: ImageLike, size: Size, *, mask: ImageLike | None = None, fill: float = 0, mask_fill: float = 0
) -> Array | tuple[Array, Array]:
    """The middle `size` pixels: a square's side, or (height, width). A smaller image is padded with `fill`.

    With a `mask`, returns `(image, mask)`.
    """
    shape = as_shape(size)
    source = open_image(image)
    pixels = source.pixels()
    corner = _margin(pixels.shape[0], shape[0]), _margin(pixels.shape[1], shape[1])
    result = _window(pixels, corner, shape, fill)
    return result if mask is None else (result, _window(open_mask(mask, source), corner, shape, mask_fill))


@overload
def translate(
    image: ImageLike, dx: float, dy: float, *, mask: None = None, fill: float = 0, mask_fill: float = 0
) -> Array: ...
@overload
def translate(
    image: ImageLike, dx: float, dy: float, *, mask: ImageLike, fill: float = 0, mask_fill: float = 0
) -> tuple[Array, Array]: ...
def translate(
    image: ImageLike, dx: float, dy: float, *, mask: ImageLike | None = None, fill: float = 0, mask_fill: float = 0
) -> Array | tuple[Array, Array]:
    """Move the content `dx` pixels right and `dy` down, rounded to whole pixels. What it leaves is set to `fill`.

    With a `mask`, returns `(image, mask)`.
    """
    source = open_image(image)
    pixels = source.pixels()
    corner, shape = (-round(float(dy)), -round(float(dx))), pixels.shape[:2]
    result = _window(pixels, corner, shape, fill)
    return result if mask is None else (result, _window(open_mask(mask, source), corner, shape, mask_fill))


@overload
def random_flip(image: ImageLike, rng: np.random.Generator, p: float = 0.5, *, mask: None = None) -> Array: ...
@overload
def random_flip(
    image: ImageLike, rng: np.random.Generator, p: float = 0.5, *, mask: ImageLike
) -> tuple[Array, Array]: ...
def random_flip(
    image: ImageLike, rng: np.random.Generator, p: float = 0.5, *, mask: ImageLike | None = None
) -> Array | tuple[Array, Array]:
    """Mirror left and right with probability `p`. With a `mask`, returns `(image, mask)`."""
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability, from 0 to 1, not {p!r}")
    source = open_image(image)
    pixels = source.pixels()
    change = _mirror if rng.random() < p else np.ndarray.copy
    return change(pixels) if mask is None else (change(pixels), change(open_mask(mask, source)))


def _margin(length: int, kept: int) -> int:
    """Rounds as torchvision does, which differs between cropping and padding."""
    return round((length - kept) / 2) if kept <= length else -((kept - length) // 2)


def _window(array: Array, corner: tuple[int, int], shape: Shape, fill: float) -> Array:
    """A copy of the part whose top left is at `corner`. It may reach beyond the array."""
    top, left = corner
    inside = array[max(top, 0) : max(top + shape[0], 0), max(left, 0) : max(left + shape[1], 0)]
    result = np.full(shape + array.shape[2:], fill, array.dtype)
    result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return result


def _mirror(array: Array) -> Array:
    # OpenCV is fifty times faster than NumPy on RGB, but changes dtypes that it lacks.
    if array.dtype in OPENCV_DTYPES and array.ndim == 3 and array.shape[2] <= 4:
        return cv2.flip(array, 1).reshape(array.shape)
    return array[:, ::-1].copy()
