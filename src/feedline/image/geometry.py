"""Operations that move whole pixels, and so work on any dtype."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike

from feedline.arguments import whole_number
from feedline.image.annotations import Annotated, Annotations, open_annotations
from feedline.image.loading import ImageLike, open_image
from feedline.image.resampling import OPENCV_DTYPES
from feedline.image.shapes import Array, Fill, Shape, Size, as_shape, check_probability

Corner = tuple[int, int]  # top and left
PaddingMode = Literal["constant", "reflect"]


def center_crop(
    image: ImageLike,
    size: Size,
    *,
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """The middle of the image. A smaller image is padded.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        size: A square's side, or (height, width).
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    shape = as_shape(size)
    source = open_image(image)
    corner = _margin(source.shape[0], shape[0]), _margin(source.shape[1], shape[1])
    annotations = _cropped(open_annotations(source, mask, boxes, keypoints), corner, shape, mask_fill)
    return annotations.after(_window(source.pixels(), corner, shape, fill))


def random_crop(
    image: ImageLike,
    rng: np.random.Generator,
    size: Size,
    padding: int = 0,
    *,
    padding_mode: PaddingMode = "constant",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """A part of the padded image, from a random place. An image that is still too small lands at a random place.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        size: A square's side, or (height, width).
        padding: Pixels to add on each side first.
        padding_mode: "constant" adds `fill`. "reflect" mirrors the image and its mask, but adds no boxes or keypoints.
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    shape, padding = as_shape(size), whole_number("padding", padding)
    if padding_mode not in ("constant", "reflect"):
        raise ValueError(f"padding_mode must be 'constant' or 'reflect', not {padding_mode!r}")
    source = open_image(image)
    annotations = open_annotations(source, mask, boxes, keypoints)
    top = _random_margin(source.shape[0] + 2 * padding, shape[0], rng) - padding
    left = _random_margin(source.shape[1] + 2 * padding, shape[1], rng) - padding
    annotations = _cropped(annotations, (top, left), shape, mask_fill, padding_mode)
    return annotations.after(_window(source.pixels(), (top, left), shape, fill, padding_mode))


def translate(
    image: ImageLike,
    dx: float,
    dy: float,
    *,
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """Move the content by whole pixels.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        dx: Pixels to the right. It is rounded.
        dy: Pixels down. It is rounded.
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    source = open_image(image)
    corner = -round(float(dy)), -round(float(dx))
    annotations = _cropped(open_annotations(source, mask, boxes, keypoints), corner, source.shape, mask_fill)
    return annotations.after(_window(source.pixels(), corner, source.shape, fill))


def random_flip(
    image: ImageLike,
    rng: np.random.Generator,
    p: float = 0.5,
    *,
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    pairs: Sequence[tuple[int, int]] = (),
) -> Annotated:
    """Mirror left and right, or return a copy.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draw.
        p: The probability of mirroring.
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        pairs: The numbers of keypoints that change places in a mirror, such as those of the left and the right eye.
    """
    check_probability(p)
    source = open_image(image)
    annotations = open_annotations(source, mask, boxes, keypoints)
    if rng.random() >= p:
        return annotations.copy().after(source.pixels().copy())
    annotations = annotations.moved(((-1, 0, source.shape[1]), (0, 1, 0)), source.shape, _mirror)
    if annotations.keypoints is not None:
        for left, right in pairs:
            annotations.keypoints[..., [left, right], :] = annotations.keypoints[..., [right, left], :]
    return annotations.after(_mirror(source.pixels()))


def _margin(length: int, kept: int) -> int:
    """Rounds as torchvision does, which differs between cropping and padding."""
    return round((length - kept) / 2) if kept <= length else -((kept - length) // 2)


def _random_margin(length: int, kept: int, rng: np.random.Generator) -> int:
    room = length - kept
    return min(room, 0) + int(rng.random() * (abs(room) + 1))


def _cropped(
    annotations: Annotations, corner: Corner, shape: Shape, mask_fill: float, mode: PaddingMode = "constant"
) -> Annotations:
    matrix = (1, 0, -corner[1]), (0, 1, -corner[0])
    return annotations.moved(matrix, shape, lambda mask: _window(mask, corner, shape, mask_fill, mode))


def _window(array: Array, corner: Corner, shape: Shape, fill: Fill, mode: PaddingMode = "constant") -> Array:
    """A copy of the part whose top left is at `corner`. It may reach beyond the array."""
    top, left = corner
    if mode == "reflect":
        rows, columns = _reflected(top, shape[0], array.shape[0]), _reflected(left, shape[1], array.shape[1])
        return array.take(rows, axis=0).take(columns, axis=1)
    inside = array[max(top, 0) : max(top + shape[0], 0), max(left, 0) : max(left + shape[1], 0)]
    result = np.full(shape + array.shape[2:], fill, array.dtype)
    result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return result


def _reflected(start: int, count: int, length: int) -> Array:
    """Indices from `start` on, which turn back at the first and the last pixel of an axis."""
    period = max(2 * (length - 1), 1)
    indices = np.arange(start, start + count) % period
    turned: Array = np.minimum(indices, period - indices)
    return turned


def _mirror(array: Array) -> Array:
    # OpenCV is fifty times faster than NumPy on RGB, but changes dtypes that it lacks.
    if array.dtype in OPENCV_DTYPES and array.ndim == 3 and array.shape[2] <= 4:
        return cv2.flip(array, 1).reshape(array.shape)
    return array[:, ::-1].copy()
