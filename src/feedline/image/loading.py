"""From whatever the user passes as an image or a mask to pixels, decoded as late as possible."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from feedline.errors import DataError
from feedline.image import formats, jpeg, resampling
from feedline.image.orientation import Orientation
from feedline.image.shapes import Array, Box, Shape
from feedline.sources.files import is_url, without_secrets

# 240 MB as RGB, and below the size at which Pillow starts to warn.
MAX_PIXELS = 80_000_000
# A larger file has its header checked before it is read into memory.
_LARGE_FILE_BYTES = 32 << 20

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview
ImageLike = Encoded | Image.Image | ArrayLike
_ENCODED = (str, os.PathLike, bytes, bytearray, memoryview)


@dataclass(frozen=True)
class Decoded:
    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape[0], self.array.shape[1]

    def pixels(self) -> Array:
        return self.array

    def resample(self, box: Box, shape: Shape, antialias: bool) -> Array:
        return resampling.bilinear(self.array, box, shape, antialias)


@dataclass(frozen=True)
class UndecodedJpeg:
    name: str
    data: bytes
    stored: Shape
    orientation: Orientation

    @property
    def shape(self) -> Shape:
        return self.orientation.turn_shape(self.stored)

    def pixels(self) -> Array:
        return self.orientation.upright(self._decode(1))

    def resample(self, box: Box, shape: Shape, antialias: bool) -> Array:
        """Works as the pixels are stored, and turns only the small result."""
        box = self.orientation.stored_box(box, self.shape)
        shape = self.orientation.turn_shape(shape)
        reduction = jpeg.best_reduction(box, shape)
        box = Box(*(edge / reduction for edge in box))
        return self.orientation.upright(resampling.bilinear(self._decode(reduction), box, shape, antialias))

    def _decode(self, reduction: int) -> Array:
        with _blaming(self.name):
            return jpeg.decode(self.data, self.stored, reduction)


def decode(path_or_bytes: Encoded, *, max_pixels: int = MAX_PIXELS) -> Array:
    """Decode a file, a URL or encoded bytes into an upright uint8 RGB array of shape (height, width, 3).

    A truncated or corrupt image, or one of more than `max_pixels`, is a `DataError`.
    """
    if not isinstance(path_or_bytes, _ENCODED):
        raise TypeError(f"decode takes a path, a URL or bytes, not {type(path_or_bytes).__name__}")
    return open_image(path_or_bytes, max_pixels).pixels()


def open_image(image: ImageLike, max_pixels: int = MAX_PIXELS) -> Decoded | UndecodedJpeg:
    if not isinstance(image, _ENCODED):
        return Decoded(formats.to_rgb(image) if isinstance(image, Image.Image) else _checked(np.asarray(image)))
    name, data = _read(image, max_pixels)
    with _blaming(name):
        if stored := jpeg.stored_shape(data):
            formats.check_pixels(*stored, max_pixels)
            return UndecodedJpeg(name, data, stored, jpeg.orientation(data))
        return Decoded(formats.to_rgb(formats.load(data, max_pixels)))


def open_mask(mask: ImageLike, shape: Shape, max_pixels: int = MAX_PIXELS) -> Array:
    """An encoded mask keeps its stored values: a palette gives indices, not colours."""
    if isinstance(mask, _ENCODED):
        name, data = _read(mask, max_pixels)
        with _blaming(name):
            mask = formats.load(data, max_pixels)
    labels = np.asarray(mask)
    if labels.shape[:2] != shape:
        raise ValueError(f"the mask's shape {labels.shape} must begin with the image's height and width, {shape}")
    return labels


def _checked(array: Array) -> Array:
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > 4:
        raise ValueError(
            f"an image has the shape (height, width) or (height, width, 1 to 4 channels), not {array.shape}. "
            "Move channels last, and map before .batch(); pass an encoded image as bytes"
        )
    return array


def _read(source: Encoded, max_pixels: int) -> tuple[str, bytes]:
    """A name for errors, and the content. A failure to read keeps its own type, since the data may be sound."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return f"an image of {len(data):,} bytes", data
    path = os.fspath(source)
    if is_url(path):
        filesystem, location = fsspec.url_to_fs(path)
        return without_secrets(path), filesystem.cat_file(location)
    with open(os.path.expanduser(path), "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > _LARGE_FILE_BYTES:
            with _blaming(path):
                formats.identify(file, max_pixels)
            file.seek(0)
        return path, file.read()


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """On damaged input, Pillow's plugins raise nearly every type of exception."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise DataError(f"Can't decode {name}: {error}") from error
