"""Changes to the values of pixels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def normalize(image: ArrayLike, mean: ArrayLike, std: ArrayLike) -> NDArray[np.float32]:
    """`(image - mean) / std` in float32, after scaling uint8 or uint16 to the range 0 to 1.

    `mean` and `std` are numbers, or have one number for each channel. A batch of images works too.
    """
    pixels = np.asarray(image)
    white = _white(pixels)
    mean, std = _per_channel(mean, "mean", pixels), _per_channel(std, "std", pixels)
    if not (std > 0).all():
        raise ValueError(f"std must be positive, not {std}")
    if white > 1 and max(mean.max(), std.max()) > 1:
        raise ValueError(
            f"{pixels.dtype} pixels are scaled to the range 0 to 1 first, so mean and std can't be over 1. "
            f"Divide them by {white}, or pass a float image"
        )
    result = pixels.astype(np.float32, order="C")
    # NumPy is several times faster along whole rows than along three channels.
    rows = result.reshape(-1, int(np.prod(result.shape[-2:])))
    rows -= np.tile((mean * white).astype(np.float32), rows.shape[1] // mean.size)
    rows *= np.tile((1 / (std * white)).astype(np.float32), rows.shape[1] // std.size)
    return result


def _white(pixels: NDArray[np.generic]) -> int:
    if pixels.dtype.kind == "f":
        return 1
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return (1 << 8 * pixels.itemsize) - 1
    raise TypeError(f"normalize takes uint8, uint16 or float pixels, not {pixels.dtype}. Convert the image first")


def _per_channel(values: ArrayLike, name: str, pixels: NDArray[np.generic]) -> NDArray[np.float64]:
    numbers = np.asarray(values, np.float64).ravel()
    channels = pixels.shape[-1] if pixels.ndim > 2 else 1
    if numbers.size not in (1, channels):
        raise ValueError(
            f"{name} has {numbers.size} values, but an image of shape {pixels.shape} has {channels} channels "
            "(they come last)"
        )
    return numbers
