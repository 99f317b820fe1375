"""Operations that resize. Given a JPEG, they decode it at the smallest scale that serves."""

import numpy as np
from numpy.typing import ArrayLike

from feedline.errors import DataError
from feedline.image.annotations import Annotated, Annotations, open_annotations
from feedline.image.loading import MAX_PIXELS, ImageLike, open_image
from feedline.image.resampling import Interpolation, nearest
from feedline.image.shapes import Box, Range, Shape, Size, as_shape, check_box_ranges, random_crop_box, resized_shape


def resize(
    image: ImageLike,
    size: Size,
    antialias: bool = True,
    *,
    interpolation: Interpolation = "bilinear",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Annotated:
    """Resize the whole image.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        size: (height, width), or one number for the shorter side.
        antialias: Widen the filter as the image shrinks, as Pillow does.
        interpolation: "nearest", "bilinear" or "bicubic".
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        max_pixels: A larger file is a `DataError`.
    """
    source = open_image(image, max_pixels)
    shape = resized_shape(source.shape, size)
    if np.size(size) == 1:
        _check_growth(source.shape, shape, max_pixels)
    annotations = open_annotations(source, mask, boxes, keypoints, max_pixels)
    box = Box(0, 0, *source.shape)
    return _stretched(annotations, box, shape).after(source.resample(box, shape, antialias, interpolation))


def random_resized_crop(
    image: ImageLike,
    rng: np.random.Generator,
    size: Size = 224,
    antialias: bool = True,
    *,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    interpolation: Interpolation = "bilinear",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Annotated:
    """Resize a random part of the image. The part is drawn as torchvision draws it.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        size: A square's side, or (height, width).
        antialias: Widen the filter as the image shrinks, as Pillow does.
        scale: The least and the greatest share of the image's area.
        ratio: The least and the greatest width over height.
        interpolation: "nearest", "bilinear" or "bicubic".
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        max_pixels: A larger file is a `DataError`.
    """
    shape = as_shape(size)
    check_box_ranges(scale, ratio)
    source = open_image(image, max_pixels)
    annotations = open_annotations(source, mask, boxes, keypoints, max_pixels)
    box = random_crop_box(source.shape, rng, scale, ratio)
    return _stretched(annotations, box, shape).after(source.resample(box, shape, antialias, interpolation))


def _stretched(annotations: Annotations, box: Box, shape: Shape) -> Annotations:
    zoom_y, zoom_x = shape[0] / (box.bottom - box.top), shape[1] / (box.right - box.left)
    matrix = (zoom_x, 0, -box.left * zoom_x), (0, zoom_y, -box.top * zoom_y)
    return annotations.moved(matrix, shape, lambda mask: nearest(mask, box, shape))


def _check_growth(old: Shape, new: Shape, max_pixels: int) -> None:
    """A strip one pixel high is a tiny file, and gigabytes once its shorter side is 256."""
    if new[0] * new[1] > max(max_pixels, old[0] * old[1]):
        raise DataError(
            f"Resizing an image of shape {old} to {new} would pass the limit of {max_pixels:,} pixels. "
            "Give size as (height, width), or pass a higher max_pixels"
        )
