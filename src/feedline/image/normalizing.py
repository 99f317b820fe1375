"""The last step of a recipe: from pixels to the floats that a model takes."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.image.adjustments import white_of
from feedline.image.shapes import Array


def normalize(
    image: ArrayLike, mean: ArrayLike, std: ArrayLike, *, channels_first: bool = False
) -> NDArray[np.float32]:
    """`(image - mean) / std` in float32, after scaling uint8 or uint16 to the range 0 to 1.

    Args:
        image: An array with its channels last. A batch or a video clip works too.
        mean: A number, or one for each channel.
        std: A number, or one for each channel.
        channels_first: Give (..., channels, height, width), as torch's layers take it.
    """
    pixels = np.asarray(image)
    white = white_of(pixels)
    means, stds = _per_channel(mean, "mean", pixels), _per_channel(std, "std", pixels)
    if not all(each > 0 for each in stds):
        raise ValueError(f"std must be positive, not {stds}")
    if white > 1 and max(means + stds) > 1:
        raise ValueError(
            f"{pixels.dtype} pixels are scaled to the range 0 to 1 first, so mean and std can't be over 1. "
            f"Divide them by {white}, or pass a float image"
        )
    offsets, factors = [each * white for each in means], [1 / (each * white) for each in stds]
    if not channels_first:
        return _interleaved(pixels, offsets, factors)
    pixels = np.atleast_3d(pixels)
    if pixels.shape[-1] > 4 and np.size(mean) == np.size(std) == 1:
        raise ValueError(
            f"channels_first=True moves the last axis of {pixels.shape}, which is too long to be taken for channels. "
            "If they are first already, leave it out. Give a batch of grey images their axis with [..., None]. "
            f"If there are {pixels.shape[-1]} channels, give a mean for each"
        )
    if pixels.dtype == np.uint8 and pixels.size and pixels.shape[-1] <= 4:
        return _planar(pixels, offsets, factors)
    return np.ascontiguousarray(np.moveaxis(_interleaved(pixels, offsets, factors), -1, -3))


def _interleaved(pixels: Array, offsets: list[float], factors: list[float]) -> NDArray[np.float32]:
    result = pixels.astype(np.float32, order="C")
    # NumPy is several times faster along whole rows than along three channels.
    rows = result.reshape(-1, int(np.prod(result.shape[-2:])))
    rows -= np.tile(np.array(offsets, np.float32), rows.shape[1] // len(offsets))
    rows *= np.tile(np.array(factors, np.float32), rows.shape[1] // len(factors))
    return result


def _planar(pixels: Array, offsets: list[float], factors: list[float]) -> NDArray[np.float32]:
    """Parts the channels while they are still bytes, and writes each float once."""
    *leading, height, width, channels = pixels.shape
    result = np.empty((*leading, channels, height, width), np.float32)
    for image, places in zip(pixels.reshape(-1, height, width, channels), result.reshape(-1, channels, height, width)):
        for plane, place, offset, factor in zip(cv2.split(image), places, offsets, factors):
            cv2.addWeighted(plane, factor, plane, 0, -offset * factor, place, cv2.CV_32F)
    return result


def _per_channel(values: ArrayLike, name: str, pixels: Array) -> list[float]:
    """A list, since on so few numbers NumPy would take nearly as long as it does on the pixels."""
    numbers: list[float] = np.asarray(values, np.float64).ravel().tolist()
    channels = pixels.shape[-1] if pixels.ndim > 2 else 1
    if len(numbers) not in (1, channels):
        raise ValueError(
            f"{name} has {len(numbers)} values, but an image of shape {pixels.shape} has {channels} channels "
            "(they come last)"
        )
    return numbers * (channels // len(numbers))
