"""Operations that resize. Given a JPEG, they decode it at the smallest scale that serves."""

import math
from typing import overload

import numpy as np

from feedline.errors import DataError
from feedline.image.loading import MAX_PIXELS, ImageLike, open_image, open_mask
from feedline.image.resampling import nearest
from feedline.image.shapes import Array, Box, Shape, Size, as_shape

Range = tuple[float, float]


@overload
def resize(
    image: ImageLike, size: Size, antialias: bool = True, *, mask: None = None, max_pixels: int = MAX_PIXELS
) -> Array: ...
@overload
def resize(
    image: ImageLike, size: Size, antialias: bool = True, *, mask: ImageLike, max_pixels: int = MAX_PIXELS
) -> tuple[Array, Array]: ...
def resize(
    image: ImageLike, size: Size, antialias: bool = True, *, mask: ImageLike | None = None, max_pixels: int = MAX_PIXELS
) -> Array | tuple[Array, Array]:
    """Resize bilinearly to (height, width), or so that the shorter side is `size`, if that is one number.

    With a `mask`, returns `(image, mask)`.
    """
    shape = as_shape(size)
    source = open_image(image, max_pixels)
    if np.size(size) == 1:
        shorter = min(source.shape)
        shape = shape[0] * source.shape[0] // shorter, shape[1] * source.shape[1] // shorter
        _check_growth(source.shape, shape, max_pixels)
    box = Box(0, 0, *source.shape)
    result = source.resample(box, shape, antialias)
    return result if mask is None else (result, nearest(open_mask(mask, source, max_pixels), box, shape))


@overload
def random_resized_crop(
    image: ImageLike,
    rng: np.random.Generator,
    size: Size = 224,
    antialias: bool = True,
    *,
    mask: None = None,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    max_pixels: int = MAX_PIXELS,
) -> Array: ...
@overload
def random_resized_crop(
    image: ImageLike,
    rng: np.random.Generator,
    size: Size = 224,
    antialias: bool = True,
    *,
    mask: ImageLike,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    max_pixels: int = MAX_PIXELS,
) -> tuple[Array, Array]: ...
def random_resized_crop(
    image: ImageLike,
    rng: np.random.Generator,
    size: Size = 224,
    antialias: bool = True,
    *,
    mask: ImageLike | None = None,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    max_pixels: int = MAX_PIXELS,
) -> Array | tuple[Array, Array]:
    """Resize a random part of the image to `size`: a square's side, or (height, width).

    The part is drawn as torchvision draws it: `scale` bounds its share of the area, and `ratio` its width over its
    height. With a `mask`, returns `(image, mask)`.
    """
    shape = as_shape(size)
    if not (0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale and ratio must each be a positive (least, most), not {scale} and {ratio}")
    source = open_image(image, max_pixels)
    box = _random_box(source.shape, rng, scale, ratio)
    result = source.resample(box, shape, antialias)
    return result if mask is None else (result, nearest(open_mask(mask, source, max_pixels), box, shape))


def _check_growth(old: Shape, new: Shape, max_pixels: int) -> None:
    """A strip one pixel high is a tiny file, and gigabytes once its shorter side is 256."""
    if new[0] * new[1] > max(max_pixels, old[0] * old[1]):
        raise DataError(
            f"Resizing an image of shape {old} to {new} would pass the limit of {max_pixels:,} pixels. "
            "Give size as (height, width), or pass a higher max_pixels"
        )


def _random_box(shape: Shape, rng: np.random.Generator, scale: Range, ratio: Range) -> Box:
    """Ten tries at a box that fits; failing that, the largest central one of an allowed ratio."""
    rows, columns = shape
    for _ in range(10):
        area = rows * columns * (scale[0] + (scale[1] - scale[0]) * rng.random())
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** rng.random()
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = int(rng.random() * (rows - height + 1)), int(rng.random() * (columns - width + 1))
            break
    else:
        height = max(1, min(rows, round(columns / ratio[0])))
        width = max(1, min(columns, round(rows * ratio[1])))
        top, left = (rows - height) // 2, (columns - width) // 2
    return Box(top, left, top + height, left + width)
