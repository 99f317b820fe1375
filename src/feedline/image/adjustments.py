"""The single changes of tone and colour that `color` and `policies` are made of, defined as in torchvision.

Each takes grey or RGB pixels of shape (height, width, channels), leaves them unchanged, and returns the same shape and
dtype. Each is one or two passes of OpenCV over the pixels as they are: a look-up table, a matrix or a weighted sum.
"""

import math
import operator
from collections.abc import Callable

import cv2
import numpy as np

from feedline.image.shapes import Array

_LUMA = (0.299, 0.587, 0.114)
_TO_GREY, _UNCHANGED = np.array([_LUMA] * 3), np.eye(3)


def white_of(pixels: Array) -> int:
    if pixels.dtype.kind == "f":
        return 1
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return (1 << 8 * pixels.itemsize) - 1
    raise TypeError(f"the pixels must be uint8, uint16 or floats, not {pixels.dtype}. Convert the image first")


def colors_of(pixels: Array) -> Array:
    """An image as the functions here take it: with an axis of channels, and without alpha."""
    white_of(pixels)
    colors = np.atleast_3d(pixels)
    if colors.shape[2] in (2, 4):
        colors = colors[..., :-1]
    if pixels.dtype.kind == "f":
        return colors.astype(np.float32, copy=False)
    return colors.astype(pixels.dtype.newbyteorder("="), copy=False)


def adjust(pixels: Array, change: Callable[[Array], Array]) -> Array:
    """A new image of the same shape, dtype and alpha, whose colours have been through `change`."""
    colors = colors_of(pixels)
    if colors.dtype.kind == "f" and not 0 <= colors.min() <= colors.max() <= 1:
        raise ValueError(
            f"float pixels must lie between 0 and 1, not {colors.min():g} and {colors.max():g}. "
            "Scale or clip them, and change colours before normalize"
        )
    changed = change(colors)
    if changed is not colors and changed.size == pixels.size:
        return changed.astype(pixels.dtype, order="C", copy=False).reshape(pixels.shape)
    result = pixels.copy()
    np.atleast_3d(result)[..., : colors.shape[2]] = changed
    return result


def grey(colors: Array) -> Array:
    if colors.shape[2] == 1:
        return colors
    return cv2.cvtColor(colors, cv2.COLOR_RGB2GRAY)[..., None]


def brightness(colors: Array, factor: float) -> Array:
    return _in_range(cv2.addWeighted(colors, factor, colors, 0, 0), colors)


def contrast(colors: Array, factor: float) -> Array:
    means = cv2.mean(colors)
    mean = sum(map(operator.mul, means, _LUMA)) if colors.shape[2] == 3 else means[0]
    return _in_range(cv2.addWeighted(colors, factor, colors, 0, (1 - factor) * mean), colors)


def saturation(colors: Array, factor: float) -> Array:
    if colors.shape[2] == 1:
        return colors
    return _in_range(cv2.transform(colors, factor * _UNCHANGED + (1 - factor) * _TO_GREY), colors)


def hue(colors: Array, turns: float) -> Array:
    """In floats, which is no slower than in bytes, where the hue would be rounded to 256 steps."""
    if colors.shape[2] == 1:
        return colors
    hsv = colors.astype(np.float32, order="C")
    cv2.cvtColor(hsv, cv2.COLOR_RGB2HSV, hsv)
    rows = hsv.reshape(len(hsv), -1)
    rows += np.tile(np.array([turns % 1 * 360, 0, 0], np.float32), hsv.shape[1])
    rgb = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, hsv)
    if colors.dtype == np.uint8:
        return cv2.convertScaleAbs(rgb)
    if colors.dtype == np.uint16:
        return rgb.round().astype(np.uint16)
    return _in_range(rgb, colors)


def sharpness(colors: Array, factor: float) -> Array:
    """Away from a smoothed image, or towards it. The outermost pixels stay as they are."""
    # The smoothed image is 9 parts of the mean of 3x3 pixels, and 4 more of the middle one.
    weight = (1 - factor) * 9 / 13
    result = _in_range(cv2.addWeighted(cv2.blur(colors, (3, 3)), weight, colors, 1 - weight, 0), colors)
    result[0], result[-1], result[:, 0], result[:, -1] = colors[0], colors[-1], colors[:, 0], colors[:, -1]
    return result


def solarize(colors: Array, threshold: float) -> Array:
    if colors.dtype == np.uint8:  # To invert a byte is to flip all its bits.
        _, flips = cv2.threshold(colors, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)
        return np.bitwise_xor(colors, flips.reshape(colors.shape))
    return np.where(colors >= threshold, white_of(colors) - colors, colors)


def posterize(colors: Array, bits: int) -> Array:
    """Keeps the highest bits of uint8 pixels."""
    return np.bitwise_and(colors, np.uint8(256 - (256 >> bits)))


def autocontrast(colors: Array) -> Array:
    """Stretches each channel of uint8 pixels to the whole range."""
    planes = list(cv2.split(colors))
    for number, plane in enumerate(planes):
        darkest, brightest, _, _ = cv2.minMaxLoc(plane)
        if brightest > darkest:
            factor = 255 / (brightest - darkest)
            planes[number] = cv2.convertScaleAbs(plane, alpha=factor, beta=-darkest * factor)
    return cv2.merge(planes).reshape(colors.shape)


def equalize(colors: Array) -> Array:
    """Flattens the histogram of each channel of uint8 pixels, by Pillow's rule. OpenCV's own rule differs."""
    planes = list(cv2.split(colors))
    for number, plane in enumerate(planes):
        counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts
        if step := darker[counts.nonzero()[0][-1]] // 255:
            planes[number] = cv2.LUT(plane, np.minimum((darker + step // 2) // step, 255).astype(np.uint8))
    return cv2.merge(planes).reshape(colors.shape)


def _in_range(result: Array, colors: Array) -> Array:
    """OpenCV clips integers but not floats, and drops the axis of a single channel."""
    if result.dtype.kind == "f":
        result.clip(0, 1, out=result)
    return result.reshape(colors.shape)
