"""Rotation, scaling, shear and shifts by parts of a pixel, as one affine map."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from feedline.image.annotations import Annotated, Annotations, Matrix, open_annotations
from feedline.image.loading import ImageLike, open_image
from feedline.image.resampling import OPENCV_FILTERS, Interpolation, check_blendable, check_interpolation
from feedline.image.shapes import Array, Fill, Shape

Point = tuple[float, float]  # x and y


def affine(
    image: ImageLike,
    angle: float = 0,
    translate: Point = (0, 0),
    scale: float = 1,
    shear: float | Point = 0,
    *,
    interpolation: Interpolation = "bilinear",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """Shear, scale and turn the content about its centre, and then move it, as torchvision's `affine` does.

    The result has the size of the image. It is not anti-aliased, so to shrink much, use `resize`.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        angle: Degrees clockwise.
        translate: Pixels to the right, and down.
        scale: Over 1 enlarges.
        shear: Degrees along x, or along x and y.
        interpolation: "nearest", "bilinear" or "bicubic".
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    check_interpolation(interpolation)
    shear_x, shear_y = np.append(shear, 0)[:2]
    if not (scale > 0 and abs(shear_x) < 90 and abs(shear_y) < 90 and np.isfinite([angle, scale, *translate]).all()):
        raise ValueError(
            "affine takes finite numbers, a positive scale and a shear between -90 and 90 degrees, "
            f"not {angle=}, {translate=}, {scale=}, {shear=}"
        )
    source = open_image(image)
    annotations = open_annotations(source, mask, boxes, keypoints)
    matrix = affine_matrix(source.shape, angle, translate, scale, (shear_x, shear_y))
    pixels = warp(source.pixels(), matrix, interpolation, fill)
    return warp_annotations(annotations, matrix, source.shape, mask_fill).after(pixels)


def affine_matrix(shape: Shape, angle: float, shift: Point = (0, 0), scale: float = 1, shear: Point = (0, 0)) -> Matrix:
    cos, sin = scale * math.cos(math.radians(angle)), scale * math.sin(math.radians(angle))
    slope_x, slope_y = (math.tan(math.radians(degrees)) for degrees in shear)
    # The product of the rotation, the shear along y, and the shear along x.
    xx, yx = cos + sin * slope_y, sin - cos * slope_y
    xy, yy = -xx * slope_x - sin, -yx * slope_x + cos
    x, y = shape[1] / 2, shape[0] / 2
    return (xx, xy, x + shift[0] - xx * x - xy * y), (yx, yy, y + shift[1] - yx * x - yy * y)


def warp(pixels: Array, matrix: Matrix, interpolation: Interpolation, fill: Fill) -> Array:
    check_blendable(pixels)
    # OpenCV counts from the centre of the first pixel, and not from its corner.
    centred = np.array([(x, y, shift + (x + y - 1) / 2) for x, y, shift in matrix])
    border = np.full(pixels.shape[2:] or 1, fill, np.float64).tolist()
    size = pixels.shape[1], pixels.shape[0]
    flags = OPENCV_FILTERS[interpolation]
    return cv2.warpAffine(pixels, centred, size, flags=flags, borderValue=border).reshape(pixels.shape)


def warp_annotations(annotations: Annotations, matrix: Matrix, shape: Shape, mask_fill: float) -> Annotations:
    def warp_mask(mask: Array) -> Array:
        # OpenCV lacks most dtypes. So it moves each pixel's number, seen as four bytes, and NumPy fetches the labels.
        numbers = np.arange(shape[0] * shape[1], dtype=np.int32).view(np.uint8).reshape(*shape, 4)
        origins = warp(numbers, matrix, "nearest", 255).view(np.int32)[..., 0]
        result: Array = mask.reshape(-1, *mask.shape[2:]).take(origins, axis=0)
        result[origins == -1] = mask_fill
        return result

    return annotations.moved(matrix, shape, warp_mask)
