"""Stretch a box of an array to a new shape, each case by the library that is fastest at it."""

import functools
import importlib
import importlib.util
import math
import threading
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from feedline.image.shapes import Array, Box, Shape

# It has no wheel for Linux on ARM, so the extra leaves it out there, and Pillow applies the same filter.
simd = importlib.import_module("cykooz_resizer") if importlib.util.find_spec("cykooz_resizer") else None

# A resizer keeps its scratch memory from call to call, and serves one thread at a time.
_per_thread = threading.local()

OPENCV_DTYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))


Interpolation = Literal["nearest", "bilinear", "bicubic"]
OPENCV_FILTERS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom"}


def check_interpolation(interpolation: str) -> None:
    if interpolation not in OPENCV_FILTERS:
        raise ValueError(f"interpolation must be 'nearest', 'bilinear' or 'bicubic', not {interpolation!r}")


def check_blendable(pixels: Array) -> None:
    if pixels.dtype not in OPENCV_DTYPES:
        raise TypeError(
            f"can't blend pixels of {pixels.dtype}. Convert the image to uint8, uint16, int16, float32 or float64; "
            "if it holds labels, pass it as mask="
        )


def resample(pixels: Array, box: Box, shape: Shape, antialias: bool, interpolation: Interpolation) -> Array:
    """As in cropping and then resizing, the filter sees no pixel outside the box."""
    check_interpolation(interpolation)
    if interpolation == "nearest":
        return nearest(pixels, box, shape)
    check_blendable(pixels)
    top, left = math.floor(box.top), math.floor(box.left)
    crop = pixels[top : math.ceil(box.bottom), left : math.ceil(box.right)]
    box = Box(box.top - top, box.left - left, box.bottom - top, box.right - left)
    # In enlarging, OpenCV's bilinear filter is the anti-aliased one too. Its bicubic one is sharper than Pillow's.
    is_enlarged = crop.shape[0] <= shape[0] and crop.shape[1] <= shape[1]
    if not antialias or (is_enlarged and interpolation == "bilinear"):
        method = _interpolate
    elif simd and crop.dtype == np.uint8:
        method = _convolve_bytes
    else:
        method = _convolve_planes
    return method(crop, box, shape, interpolation).reshape(shape + pixels.shape[2:])


def nearest(mask: Array, box: Box, shape: Shape) -> Array:
    """Takes the label under the centre of each new pixel, so that it stays aligned with a filtered image."""
    rows = _centres(box.top, box.bottom, shape[0])
    columns = _centres(box.left, box.right, shape[1])
    return mask[rows].take(columns, axis=1)


def _centres(start: float, stop: float, count: int) -> Array:
    return (start + np.arange(0.5, count) * (stop - start) / count).astype(np.intp)


def _interpolate(crop: Array, box: Box, shape: Shape, interpolation: Interpolation) -> Array:
    """Blends the 4 or 16 nearest pixels, however much the image shrinks."""
    if box == (0, 0, *crop.shape[:2]):
        return cv2.resize(crop, shape[::-1], interpolation=OPENCV_FILTERS[interpolation])
    step_y, step_x = (box.bottom - box.top) / shape[0], (box.right - box.left) / shape[1]
    to_source = np.array([[step_x, 0, box.left + (step_x - 1) / 2], [0, step_y, box.top + (step_y - 1) / 2]])
    flags = OPENCV_FILTERS[interpolation] | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(crop, to_source, shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _convolve_bytes(crop: Array, box: Box, shape: Shape, interpolation: Interpolation) -> Array:
    """Pillow's filter, with SIMD."""
    assert simd
    height, width, channels = np.atleast_3d(crop).shape
    kind = simd.PixelType["U8" if channels == 1 else f"U8x{channels}"]
    if not hasattr(_per_thread, "resizer"):
        _per_thread.resizer = simd.Resizer()
    if box == (0, 0, height, width):
        options = _options_for_all(interpolation)
    else:
        options = _options(interpolation, simd.CropBox(box.left, box.top, box.right - box.left, box.bottom - box.top))
    result = simd.ImageData(shape[1], shape[0], kind)
    _per_thread.resizer.resize(simd.ImageData(width, height, kind, crop.tobytes()), result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).copy()


def _options(interpolation: Interpolation, crop_box: object = None) -> object:
    assert simd
    method = simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[interpolation]])
    return simd.ResizeOptions(method, use_alpha=False, crop_box=crop_box)


_options_for_all = functools.cache(_options)


def _convolve_planes(crop: Array, box: Box, shape: Shape, interpolation: Interpolation) -> Array:
    """Pillow's filter, on one channel at a time in float32."""
    corners = (box.left, box.top, box.right, box.bottom)
    kernel = Image.Resampling[interpolation.upper()]
    planes = [
        np.asarray(Image.fromarray(plane.astype(np.float32)).resize(shape[::-1], kernel, corners))
        for plane in np.atleast_3d(crop).transpose(2, 0, 1)
    ]
    result = np.stack(planes, axis=-1)
    if crop.dtype.kind != "f":  # The bicubic filter overshoots.
        result = result.round().clip(np.iinfo(crop.dtype).min, np.iinfo(crop.dtype).max)
    return result.astype(crop.dtype)
