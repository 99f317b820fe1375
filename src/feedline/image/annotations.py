"""Masks, boxes and keypoints, which follow an image through each geometric change.

A change is described twice: by a matrix, which moves coordinates, and by a function that moves a mask's labels.
Coordinates are (x, y), measured from the image's top left corner, so the first pixel's centre is at (0.5, 0.5).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from feedline.errors import DataError
from feedline.image.loading import MAX_PIXELS, ImageLike, Source, open_mask
from feedline.image.shapes import Array, Shape

# The new x and the new y, each from (x, y, 1).
Matrix = tuple[tuple[float, float, float], tuple[float, float, float]]
# An image, or a tuple that begins with one. With `Any` for the tuple, a type checker lets the caller use either.
Annotated = Array | Any

# Six could be two points with a visibility each, or three without.
_MOST_KEYPOINT_COLUMNS = 5


class Annotations(NamedTuple):
    """Each is None if the caller gave none."""

    mask: Array | None
    boxes: Array | None
    keypoints: Array | None

    def moved(self, matrix: Matrix, shape: Shape, move_mask: Callable[[Array], Array]) -> "Annotations":
        """After a change that gives an image of `shape`."""
        mask, boxes, keypoints = self
        if mask is not None:
            mask = move_mask(mask)
        if boxes is not None:
            boxes = _move_boxes(boxes, matrix, shape)
        if keypoints is not None:
            keypoints = keypoints.copy()
            keypoints[..., :2] = _move_points(keypoints[..., :2], matrix)
        return Annotations(mask, boxes, keypoints)

    def copy(self) -> "Annotations":
        return Annotations(*(None if annotation is None else annotation.copy() for annotation in self))

    def after(self, image: Array) -> Annotated:
        """What a public function returns: the image alone, or a tuple of it and the annotations that were given."""
        given = [annotation for annotation in self if annotation is not None]
        if given:
            return image, *given
        return image


def open_annotations(
    image: Source,
    mask: ImageLike | None,
    boxes: ArrayLike | None,
    keypoints: ArrayLike | None,
    max_pixels: int = MAX_PIXELS,
) -> Annotations:
    """Checks what the caller gave, and makes arrays of it."""
    if any(image.orientation) and (boxes is not None or keypoints is not None):
        raise DataError(
            "the image has an EXIF orientation, so its boxes or keypoints may not line up with it. Pass the image as "
            "decode(file, upright=False) if they were drawn on the pixels as they are stored, or as decode(file) if "
            "on the upright picture."
        )
    if mask is not None:
        mask = open_mask(mask, image, max_pixels)
    if boxes is not None:
        boxes = _coordinates(boxes, "boxes", ("left", "top", "right", "bottom"))
        if not (boxes[..., 2:4] >= boxes[..., :2]).all():
            raise ValueError(
                "a box ends before it begins, or holds a NaN. A box is (left, top, right, bottom) in pixels: "
                "if yours are (x, y, width, height), convert them with boxes[:, 2:4] += boxes[:, :2]"
            )
    if keypoints is not None:
        keypoints = _coordinates(keypoints, "keypoints", ("x", "y"))
        if keypoints.shape[-1] > _MOST_KEYPOINT_COLUMNS:
            raise ValueError(
                f"keypoints of shape {keypoints.shape} seem to have several points in a row, and only the first would "
                "move. Give each point a row of its own: for COCO's, np.reshape(keypoints, (-1, 17, 3))"
            )
    return Annotations(mask, boxes, keypoints)


def _coordinates(values: ArrayLike, name: str, columns: tuple[str, ...]) -> Array:
    """In float32, unless they are an array of float64."""
    array = np.asarray(values)
    if array.shape == (0,):
        array = np.zeros((0, len(columns)), np.float32)
    if array.ndim == 0 or array.shape[-1] < len(columns):
        raise ValueError(f"the last axis of {name} must begin with ({', '.join(columns)}). Its shape is {array.shape}")
    if isinstance(values, list | tuple) or array.dtype != np.float64:
        return array.astype(np.float32)
    return array


def _move_points(points: Array, matrix: Matrix) -> Array:
    factors = np.array(matrix, np.float64)
    moved: Array = points @ factors[:, :2].T + factors[:, 2]
    return moved


def _move_boxes(boxes: Array, matrix: Matrix, shape: Shape) -> Array:
    """The upright box around the moved corners, cut to the image. No row is dropped, so labels stay in step."""
    corners = _move_points(boxes[..., [[0, 1], [2, 1], [0, 3], [2, 3]]], matrix).clip(0, shape[::-1])
    result = boxes.copy()
    result[..., :2], result[..., 2:4] = corners.min(axis=-2), corners.max(axis=-2)
    # A box that has left the image lies flat on its edge. A later turn must not give it an area again.
    was_empty = (boxes[..., :2] == boxes[..., 2:4]).any(axis=-1)
    result[was_empty, 2:4] = result[was_empty, :2]
    return result
