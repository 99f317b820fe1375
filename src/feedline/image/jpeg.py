"""JPEG through libjpeg-turbo, which decodes at a reduced scale and reports damage that Pillow passes over."""

import io
import math
import re

import simplejpeg
from PIL import JpegImagePlugin

from feedline.image.orientation import Orientation
from feedline.image.shapes import Array, Box, Shape

# Reduced decoding averages blocks, which is a poor filter. With a further halving left to the proper one, the
# result is close to that of a full decode. Pillow's `thumbnail` leaves the same gap.
REDUCING_GAP = 2

_START = b"\xff\xd8\xff"
_START_OF_SCAN, _END = b"\xff\xda", b"\xff\xd9"
# Frame headers, tables, comments, and all application segments but APP1, which is where EXIF and XMP go.
_PLAIN_MARKERS = frozenset(bytes([0xFF, code]) for code in (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xE0, 0xFE))
_PLAIN_MARKERS |= {bytes([0xFF, code]) for code in range(0xE2, 0xF0)}


def stored_shape(data: bytes) -> Shape | None:
    """None for another format, and for a header so unusual that it is left to Pillow."""
    if not data.startswith(_START):
        return None
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a chroma subsampling that simplejpeg has no name for
        return None
    return height, width


def orientation(data: bytes) -> Orientation:
    return Orientation() if has_plain_header(data) else Orientation.of(JpegImagePlugin.JpegImageFile(io.BytesIO(data)))


def has_plain_header(data: bytes) -> bool:
    """True only if there is surely no orientation. Asking Pillow would add a twentieth to a small image's time."""
    offset = 2
    while (marker := data[offset : offset + 2]) in _PLAIN_MARKERS:
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return marker == _START_OF_SCAN


def best_reduction(box: Box, shape: Shape) -> int:
    """By how much decoding may shrink an image whose `box` is to become `shape`.

    The other eighths that libjpeg offers have no SIMD code, and are slower than a full decode.
    """
    height, width = box.bottom - box.top, box.right - box.left
    if min(height, width) < 8:  # The scale is asked for by size, and here several scales give one size.
        return 1
    room = min(height / shape[0], width / shape[1]) / REDUCING_GAP
    return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


def decode(data: bytes, stored: Shape, reduction: int = 1) -> Array:
    """Always to the end of the file: damage in the middle often shows only as a surplus or a lack of bytes there."""
    least = {"min_height": math.ceil(stored[0] / reduction), "min_width": math.ceil(stored[1] / reduction)}
    pixels: Array
    try:
        pixels = simplejpeg.decode_jpeg(data, **least)
    except ValueError as error:
        if not _is_harmless(str(error), data):
            raise
        pixels = simplejpeg.decode_jpeg(data, strict=False, **least)
    return pixels


def _is_harmless(complaint: str, data: bytes) -> bool:
    """Some cameras pad a scan with zeros, or leave fields blank that only progressive files use."""
    # Only the first complaint is reported, so one that comes before the end would hide a truncation.
    is_whole = _END in data[data.rfind(_START_OF_SCAN) :]
    if surplus := re.search(r"(\d+) extraneous bytes before marker 0x(\w\w)", complaint):
        marker = bytes.fromhex("ff" + surplus[2])
        return bytes(int(surplus[1])) + marker in data and (is_whole or marker == _END)
    return "Invalid SOS parameters" in complaint and is_whole
