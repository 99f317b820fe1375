"""Changes to the values of pixels, which leave them where they are."""

import math

import cv2
import numpy as np

from feedline.image import adjustments
from feedline.image.loading import ImageLike, open_image
from feedline.image.resampling import check_blendable
from feedline.image.shapes import Array, Range

# The time of a blur grows with its width.
MAX_SIGMA = 100


def color_jitter(
    image: ImageLike,
    rng: np.random.Generator,
    brightness: float | Range = 0,
    contrast: float | Range = 0,
    saturation: float | Range = 0,
    hue: float | Range = 0,
) -> Array:
    """Change four properties by random amounts and in a random order, as torchvision's `ColorJitter` does.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        brightness: 0.4 draws a factor from 0.6 to 1.4. A pair is the least and the greatest factor.
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: 0.1 draws a shift from -0.1 to 0.1 of the colour circle, and 0.5 is the most. It may be a pair too.
    """
    steps = [
        (adjustments.brightness, 1, _jitter_range("brightness", brightness, 1, (0, math.inf))),
        (adjustments.contrast, 1, _jitter_range("contrast", contrast, 1, (0, math.inf))),
        (adjustments.saturation, 1, _jitter_range("saturation", saturation, 1, (0, math.inf))),
        (adjustments.hue, 0, _jitter_range("hue", hue, 0, (-0.5, 0.5))),
    ]

    def jitter(colors: Array) -> Array:
        for change, neutral, (least, most) in sorted(steps, key=lambda _: rng.random()):
            amount = least + (most - least) * rng.random()
            if amount != neutral:
                colors = change(colors, amount)
        return colors

    return adjustments.adjust(open_image(image).pixels(), jitter)


def grayscale(image: ImageLike) -> Array:
    """The brightness of each pixel, in three equal channels. Alpha is dropped.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
    """
    pixels = open_image(image).pixels()
    grey = adjustments.grey(adjustments.colors_of(pixels))
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB).astype(pixels.dtype, copy=False)


def blur(image: ImageLike, sigma: float) -> Array:
    """A Gaussian blur of every channel, which reaches three times `sigma` and mirrors the image at its edges.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        sigma: The standard deviation in pixels, from 0 to 100.
    """
    if not 0 <= sigma <= MAX_SIGMA:
        raise ValueError(f"sigma must be from 0 to {MAX_SIGMA} pixels, not {sigma!r}")
    pixels = open_image(image).pixels()
    check_blendable(pixels)
    kernel = cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, float(sigma), cv2.CV_32F)
    # Twice as fast as cv2.GaussianBlur, which works in fixed point.
    return cv2.sepFilter2D(pixels, -1, kernel, kernel).reshape(pixels.shape)


def solarize(image: ImageLike, threshold: float | None = None) -> Array:
    """Invert every value at or above a threshold.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        threshold: In the units of the pixels. By default it is half of white: 128 for uint8, and 0.5 for floats.
    """
    pixels = open_image(image).pixels()
    white = adjustments.white_of(pixels)
    level = white / 2 if threshold is None else threshold
    if not 0 <= level <= white + 1:
        raise ValueError(f"the threshold for {pixels.dtype} pixels must be from 0 to {white}, not {threshold!r}")
    return adjustments.adjust(pixels, lambda colors: adjustments.solarize(colors, level))


def _jitter_range(name: str, value: float | Range, neutral: float, bounds: Range) -> Range:
    if isinstance(value, tuple | list):
        least, most = value
    else:
        least, most = max(neutral - value, bounds[0]), neutral + value
    if not (bounds[0] <= least <= most <= bounds[1] and math.isfinite(most)):
        raise ValueError(
            f"{name} must be a spread of 0 or more, or (least, most), and stay between {bounds[0]} and {bounds[1]}, "
            f"not {value!r}"
        )
    return least, most
