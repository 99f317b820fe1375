"""The eight ways in which EXIF says that stored pixels are to be turned upright."""

import itertools
import struct
from typing import NamedTuple

import cv2
from PIL import ExifTags, Image

from feedline.image.shapes import Array, Box, Shape


class Orientation(NamedTuple):
    """Steps from stored to upright, in this order."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @staticmethod
    def of(image: Image.Image) -> "Orientation":
        try:
            value = image.getexif().get(ExifTags.Base.Orientation)
        except (SyntaxError, ValueError, struct.error):  # Broken metadata is common, and the pixels are sound.
            return Orientation()
        return _BY_EXIF_VALUE.get(value, Orientation())

    def undone(self) -> "Orientation":
        """The steps from upright to stored."""
        if self.transpose:
            return Orientation(True, flip_rows=self.flip_columns, flip_columns=self.flip_rows)
        return self

    def turn_shape(self, shape: Shape) -> Shape:
        """From stored to upright, or back."""
        return (shape[1], shape[0]) if self.transpose else shape

    def stored_box(self, box: Box, upright_shape: Shape) -> Box:
        top, left, bottom, right = box
        height, width = upright_shape
        if self.flip_rows:
            top, bottom = height - bottom, height - top
        if self.flip_columns:
            left, right = width - right, width - left
        return Box(left, top, right, bottom) if self.transpose else Box(top, left, bottom, right)

    def upright(self, pixels: Array) -> Array:
        if self.transpose:
            pixels = cv2.transpose(pixels)
        if self.flip_rows:
            pixels = cv2.flip(pixels, 0)
        if self.flip_columns:
            pixels = cv2.flip(pixels, 1)
        return pixels

    def upright_pillow(self, image: Image.Image) -> Image.Image:
        """Unlike Pillow's `exif_transpose`, does not write the metadata back, which fails on many real files."""
        steps = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
        for step in itertools.compress(steps, self):
            image = image.transpose(step)
        return image


_BY_EXIF_VALUE: dict[object, Orientation] = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}
