"""A batch as one picture, to see what a pipeline gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from feedline.arguments import whole_number
from feedline.image.shapes import Array
from feedline.tensors import is_tensor

_GAP = 2


def grid(batch: Any, columns: int = 8) -> Image.Image:
    """Lay images out side by side, as a Pillow image: a notebook shows it, and it has `.save(path)`.

    uint8 pixels are shown as they are. Others, such as normalized ones, are stretched from the batch's least value to
    its greatest.

    Args:
        batch: An array or tensor of images with their channels last or first, or a list of images of any sizes. Of a
            tuple or a dict, such as (images, labels), the first member that holds images is shown. A list of such
            samples works too.
        columns: How many images go in a row.
    """
    columns = whole_number("columns", columns, least=1)
    images = [_channels_last(image) for image in _find_images(batch, least_axes=3)]
    if not images:
        raise ValueError(
            "grid found no images. It takes an array of shape (batch, height, width), with or without an axis of 1 to "
            "4 channels, a list of images, or a tuple or dict that holds one of these"
        )
    if any(image.dtype != np.uint8 for image in images):
        images = _stretched(images)
    columns = min(columns, len(images))
    height, width = (max(image.shape[axis] for image in images) + _GAP for axis in (0, 1))
    rows = -(-len(images) // columns)
    canvas = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
    for number, image in enumerate(images):
        row, column = divmod(number, columns)
        canvas[row * height :, column * width :][: image.shape[0], : image.shape[1]] = image
    return Image.fromarray(canvas)


def _find_images(value: Any, least_axes: int) -> list[Array]:
    """An array of two axes is a grey image among the samples of a list, but a table of labels in a batch."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, list) and not _is_batch_with_labels(value):
        return [image for sample in value for image in _find_images(sample, least_axes=2)]
    if isinstance(value, tuple | list):
        return next(filter(None, (_find_images(member, least_axes) for member in value)), [])
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy lacks bfloat16
    array = np.asarray(value)
    if array.ndim < least_axes or array.size == 0:
        return []
    is_one_image = array.ndim == 2 or (array.ndim == 3 and (least_axes == 2 or array.shape[2] <= 4))
    if is_one_image:
        return [array]
    return [image for part in array for image in _find_images(part, least_axes=2)]


def _is_batch_with_labels(members: list[Any]) -> bool:
    """torch's loader gives (images, labels) as a list."""
    return len(members) > 1 and getattr(members[0], "ndim", 0) >= 4 > getattr(members[1], "ndim", 0)


def _channels_last(image: Array) -> Array:
    """Grey or RGB, without alpha."""
    image = np.atleast_3d(image)
    if image.shape[2] > 4:
        image = np.moveaxis(image, 0, -1)
    if image.shape[2] > 4:
        raise ValueError(f"grid shows images with 1 to 4 channels, not {min(image.shape[1:])}. Choose some of them")
    return image[..., :3] if image.shape[2] >= 3 else image[..., :1]


def _stretched(images: list[Array]) -> list[Array]:
    floats = [np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0) for image in images]
    least, most = min(image.min() for image in floats), max(image.max() for image in floats)
    return [((image - least) * (255 / (most - least or 1))).round().astype(np.uint8) for image in floats]
