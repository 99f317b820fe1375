"""Augmentations that hide a part of an image: behind a plain patch, or behind another image of its batch."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.arguments import whole_number
from feedline.image.loading import ImageLike, open_image
from feedline.image.shapes import Array, Fill, Range, check_box_ranges, check_probability, random_box


def random_erase(
    image: ImageLike,
    rng: np.random.Generator,
    p: float = 0.5,
    *,
    scale: Range = (0.02, 0.33),
    ratio: Range = (0.3, 3.3),
    fill: Fill | Literal["noise"] = 0,
    channels_first: bool = False,
) -> Array:
    """Overwrite a random rectangle, drawn as torchvision's `RandomErasing` draws it.

    Args:
        image: An array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        p: The probability of erasing.
        scale: The least and the greatest share of the image's area.
        ratio: The least and the greatest height over width.
        fill: A number, or one for each channel. "noise" is standard normal for floats, and uniform for integers.
        channels_first: The image is an array of shape (channels, height, width).
    """
    check_probability(p)
    check_box_ranges(scale, ratio)
    if isinstance(fill, str) and fill != "noise":
        raise ValueError(f"fill must be a number, one for each channel, or 'noise', not {fill!r}")
    if channels_first:
        result = np.array(image, order="C")
        pixels = open_image(np.moveaxis(result, 0, -1)).pixels()
    else:
        result = pixels = open_image(image).pixels().copy()
    if rng.random() >= p:
        return result
    rows, columns = pixels.shape[:2]
    if box := random_box((rows, columns), rng, scale, (1 / ratio[1], 1 / ratio[0]), largest=(rows - 1, columns - 1)):
        patch = pixels[int(box.top) : int(box.bottom), int(box.left) : int(box.right)]
        if isinstance(fill, str):
            patch[...] = _noise(patch, rng)
        else:
            patch[...] = np.full(patch.shape[1:], fill, patch.dtype)  # NumPy copies whole rows much faster
    return result


def mixup(
    images: ArrayLike, labels: ArrayLike, rng: np.random.Generator, classes: int, alpha: float = 1.0
) -> tuple[Array, NDArray[np.float32]]:
    """Blend each image with the one before it in the batch, as torchvision's `MixUp` does.

    Returns the images in their own dtype, and float32 labels of shape (batch, classes).

    Args:
        images: A batch, in any layout.
        labels: Class numbers, or probabilities of shape (batch, classes).
        rng: The source of the draw.
        classes: How many classes there are.
        alpha: One weight for the whole batch is drawn from Beta(alpha, alpha).
    """
    batch = np.asarray(images)
    targets = _probabilities(labels, classes, len(batch))
    weight = _draw_weight(rng, alpha)
    result = np.empty(batch.shape, batch.dtype)
    # An image at a time, so that what lies between stays in the processor's cache.
    for number in range(len(batch)):
        blend = np.float32(weight) * batch[number] + np.float32(1 - weight) * batch[number - 1]
        result[number] = blend if batch.dtype.kind == "f" else blend.round()
    return result, _mix_labels(targets, weight)


def cutmix(
    images: ArrayLike,
    labels: ArrayLike,
    rng: np.random.Generator,
    classes: int,
    alpha: float = 1.0,
    *,
    channels_first: bool = False,
) -> tuple[Array, NDArray[np.float32]]:
    """Paste into each image a rectangle of the one before it in the batch, as torchvision's `CutMix` does.

    Returns the images, and float32 labels of shape (batch, classes), mixed by the rectangle's area.

    Args:
        images: A batch of shape (batch, height, width) or (batch, ..., height, width, channels).
        labels: Class numbers, or probabilities of shape (batch, classes).
        rng: The source of the draws.
        classes: How many classes there are.
        alpha: The share to keep is drawn from Beta(alpha, alpha), once for the whole batch.
        channels_first: The shape is (batch, ..., channels, height, width).
    """
    result = np.array(images, order="C")
    if result.ndim == 3:
        planes = result[:, None]
    elif result.ndim > 3 and not channels_first:
        planes = np.moveaxis(result, -1, -3)
    else:
        planes = result
    if planes.ndim < 4 or planes.shape[-3] > 4:
        raise ValueError(
            f"cutmix takes a batch of images with up to 4 channels, not the shape {result.shape} with "
            f"{channels_first=}. Use it after .batch(), and say where the channels are"
        )
    targets = _probabilities(labels, classes, len(result))
    side = math.sqrt(1 - _draw_weight(rng, alpha))
    patch = planes[..., _random_span(planes.shape[-2], side, rng), _random_span(planes.shape[-1], side, rng)]
    patch[...] = np.roll(patch, 1, axis=0)
    return result, _mix_labels(targets, 1 - patch.size / planes.size)


def _noise(patch: Array, rng: np.random.Generator) -> Array:
    if patch.dtype.kind == "f":
        return rng.standard_normal(patch.shape, np.float32)
    return rng.integers(0, np.iinfo(patch.dtype).max, patch.shape, patch.dtype, endpoint=True)


def _draw_weight(rng: np.random.Generator, alpha: float) -> float:
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive, not {alpha!r}")
    return rng.beta(alpha, alpha)


def _random_span(length: int, share: float, rng: np.random.Generator) -> slice:
    """Its centre may be anywhere, so the edge may cut it."""
    centre, half = int(rng.random() * length), int(share * length / 2)
    return slice(max(centre - half, 0), centre + half)


def _probabilities(labels: ArrayLike, classes: int, count: int) -> NDArray[np.float32]:
    given, classes = np.asarray(labels), whole_number("classes", classes, least=1)
    if given.shape == (count, classes):
        return given.astype(np.float32)
    if given.shape != (count,) or given.dtype.kind not in "iu":
        raise ValueError(
            f"the labels of {count} images must be integers of shape ({count},) or probabilities of shape "
            f"({count}, {classes}), not {given.dtype} of shape {given.shape}. Mix after .batch()"
        )
    if given.min() < 0 or given.max() >= classes:
        raise ValueError(f"labels must be from 0 to {classes - 1}, but these go from {given.min()} to {given.max()}")
    result = np.zeros((count, classes), np.float32)
    result[np.arange(count), given] = 1
    return result


def _mix_labels(targets: NDArray[np.float32], weight: float) -> NDArray[np.float32]:
    return (weight * targets + (1 - weight) * np.roll(targets, 1, axis=0)).astype(np.float32)
