"""From whatever the user passes as an image or a mask to pixels, decoded as late as possible."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from feedline.errors import DataError
from feedline.image import formats, jpeg, resampling
from feedline.image.orientation import Orientation
from feedline.image.resampling import Interpolation
from feedline.image.shapes import Array, Box, Shape
from feedline.media.opening import ENCODED_TYPES, Encoded, blaming, open_encoded, size_of

MAX_PIXELS = 80_000_000
"""The default of `max_pixels`. It is 240 MB as RGB, and below the size at which Pillow starts to warn."""

# A larger file has its header checked before it is read into memory.
_LARGE_FILE_BYTES = 32 << 20

ImageLike = Encoded | Image.Image | ArrayLike
_AS_STORED = Orientation()


@dataclass(frozen=True)
class Decoded:
    array: Array
    orientation: Orientation = _AS_STORED  # the turn that it has been given

    @property
    def shape(self) -> Shape:
        return self.array.shape[0], self.array.shape[1]

    def pixels(self) -> Array:
        return self.array

    def resample(self, box: Box, shape: Shape, antialias: bool, interpolation: Interpolation) -> Array:
        return resampling.resample(self.array, box, shape, antialias, interpolation)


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

    def resample(self, box: Box, shape: Shape, antialias: bool, interpolation: Interpolation) -> Array:
        """Works as the pixels are stored, and turns only the small result."""
        box = self.orientation.stored_box(box, self.shape)
        shape = self.orientation.turn_shape(shape)
        reduction = jpeg.best_reduction(box, shape)
        box = Box(*(edge / reduction for edge in box))
        resized = resampling.resample(self._decode(reduction), box, shape, antialias, interpolation)
        return self.orientation.upright(resized)

    def _decode(self, reduction: int) -> Array:
        with blaming(self.name):
            return jpeg.decode(self.data, self.stored, reduction)


Source = Decoded | UndecodedJpeg


def decode(path_or_bytes: Encoded, *, upright: bool = True, max_pixels: int = MAX_PIXELS) -> Array:
    """Decode a file, a URL or encoded bytes into a uint8 RGB array of shape (height, width, 3).

    A truncated or corrupt image is a `DataError`.

    Args:
        path_or_bytes: A path, an fsspec URL, or the content of a file.
        upright: Turn it as its EXIF orientation says. False gives the pixels as they are stored, as `PIL.Image.open`
            does: use that for masks, boxes and points that were drawn on the stored pixels.
        max_pixels: A larger image is a `DataError`, raised from its header.
    """
    if not isinstance(path_or_bytes, ENCODED_TYPES):
        raise TypeError(f"decode takes a path, a URL or bytes, not {type(path_or_bytes).__name__}")
    return open_image(path_or_bytes, max_pixels, upright).pixels()


def open_image(image: ImageLike, max_pixels: int = MAX_PIXELS, upright: bool = True) -> Source:
    if not isinstance(image, ENCODED_TYPES):
        return Decoded(formats.to_rgb(image) if isinstance(image, Image.Image) else _checked(np.asarray(image)))
    name, data = _read(image, max_pixels)
    with blaming(name):
        if stored := jpeg.stored_shape(data):
            formats.check_pixels(*stored, max_pixels)
            return UndecodedJpeg(name, data, stored, jpeg.orientation(data) if upright else _AS_STORED)
        loaded, turn = formats.load(data, max_pixels, upright)
        return Decoded(formats.to_rgb(loaded), turn)


def open_mask(mask: ImageLike, image: Source, max_pixels: int = MAX_PIXELS) -> Array:
    """An encoded mask keeps its stored values: a palette gives indices, not colours."""
    turn = _AS_STORED
    if isinstance(mask, ENCODED_TYPES):
        name, data = _read(mask, max_pixels)
        with blaming(name):
            mask, turn = formats.load(data, max_pixels)
    labels = np.asarray(mask)
    fits = labels.shape[:2] == image.shape
    if turn != image.orientation:
        # Only a quarter turn of an oblong image shows, by the mask's shape, that the mask was drawn upright.
        shape_tells = turn.transpose != image.orientation.transpose and image.shape[0] != image.shape[1]
        if not (fits and shape_tells):
            raise DataError(
                f"the image, of shape {image.shape}, and its mask, of shape {labels.shape}, differ in their EXIF "
                "orientation, so they may not line up. Pass both as arrays: for the image, decode(file, upright=False) "
                "if the mask was drawn on the pixels as they are stored, or decode(file) if on the upright picture; "
                "for a mask in a file, numpy.asarray(PIL.Image.open(file)), which is not turned."
            )
    if not fits:
        raise ValueError(
            f"the mask's shape {labels.shape} must begin with the image's height and width, {image.shape}. "
            "If EXIF has turned the image but not the mask, use decode(file, upright=False)."
        )
    return labels


def _checked(array: Array) -> Array:
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > 4:
        raise ValueError(
            f"an image has the shape (height, width) or (height, width, 1 to 4 channels), not {array.shape}. "
            "Move channels last, and map before .batch(); pass an encoded image as bytes"
        )
    return array


def _read(source: Encoded, max_pixels: int) -> tuple[str, bytes]:
    """A name for errors, and the content."""
    name, file = open_encoded(source, "an image")
    with file:
        if size_of(file) > _LARGE_FILE_BYTES:
            with blaming(name):
                formats.identify(file, max_pixels)
            file.seek(0)
        return name, file.read()
