"""What Pillow reads: every format but the JPEGs that `jpeg` takes."""

import io
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.image.orientation import Orientation
from feedline.image.shapes import Array

# All plugins now, so that forked workers share them.
Image.init()

# Not all that Pillow knows: for PostScript it would run Ghostscript, whatever the file's name.
FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000") if name in Image.OPEN
]


def check_pixels(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(
            f"it is {width} pixels wide and {height} high, over the limit of {max_pixels:,} pixels. "
            "If you trust it, pass a higher max_pixels"
        )


def identify(file: IO[bytes], max_pixels: int) -> Image.Image:
    """Reads only the header."""
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        raise ValueError(
            f"it has no valid header of {', '.join(FORMATS)}; its first bytes are {file.read(16)!r}"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"{error} If you trust it, raise both max_pixels and PIL.Image.MAX_IMAGE_PIXELS in your function"
        ) from None
    check_pixels(image.height, image.width, max_pixels)
    return image


def load(data: bytes, max_pixels: int, upright: bool = True) -> tuple[Image.Image, Orientation]:
    """The first frame in the file's own mode, and the turn that it has been given."""
    image = identify(io.BytesIO(data), max_pixels)
    if image.format == "PNG":
        # Loading skips the checksums of the pixel data, and verifying uses the image up.
        image.verify()
        image = identify(io.BytesIO(data), max_pixels)
    if image.format == "TIFF":  # It turns itself upright as it loads, and then forgets its orientation.
        turn = Orientation.of(image)
        image.load()
        if upright:
            return image, turn
        return turn.undone().upright_pillow(image), Orientation()
    image.load()  # First, because a PNG may keep its EXIF data after the pixels.
    turn = Orientation.of(image) if upright else Orientation()
    return turn.upright_pillow(image), turn


def to_rgb(image: Image.Image) -> Array:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        # Pillow's own conversion clips at 255, which turns nearly every pixel white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(
            "its pixels are signed, 32-bit or floating-point, with no set level for white. "
            "Read it with numpy.asarray(PIL.Image.open(path)) and scale it yourself"
        )
    elif image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")  # Pillow warns when asked to go straight to RGB.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
