"""RandAugment and TrivialAugment: random picks among fourteen operations, with torchvision's strengths.

A strength is a share, from 0 to 1, of an operation's greatest effect. The two policies differ in those greatest
effects, and in whether the strength is given or drawn. Five of the operations move pixels, and annotations follow them.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from feedline.arguments import whole_number
from feedline.image import adjustments
from feedline.image.annotations import Annotated, Annotations, Matrix, open_annotations
from feedline.image.loading import ImageLike, open_image
from feedline.image.resampling import Interpolation, check_interpolation
from feedline.image.shapes import Array, Fill, Shape
from feedline.image.warping import affine_matrix, warp, warp_annotations

MAX_MAGNITUDE = 30
_MOVES = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_BLENDS = {
    "brightness": adjustments.brightness,
    "saturation": adjustments.saturation,
    "contrast": adjustments.contrast,
    "sharpness": adjustments.sharpness,
}
OPERATIONS = ("identity", *_MOVES, *_BLENDS, "posterize", "solarize", "autocontrast", "equalize")


class Limits(NamedTuple):
    """The effects at full strength."""

    shear: float  # a slope
    shift_x: float  # pixels
    shift_y: float
    degrees: float
    blend: float  # how far a factor is from 1
    lost_bits: int


class Step(NamedTuple):
    operation: str
    strength: float  # from -1 to 1. An operation without a direction ignores the sign.


def rand_augment(
    image: ImageLike,
    rng: np.random.Generator,
    ops: int = 2,
    magnitude: float = 9,
    *,
    interpolation: Interpolation = "nearest",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """Apply random operations of one strength, as torchvision's `RandAugment` does.

    Args:
        image: A uint8 array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        ops: How many operations to apply.
        magnitude: Their strength, from 0 to 30.
        interpolation: "nearest", "bilinear" or "bicubic", for shears and rotations.
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    if not 0 <= magnitude <= MAX_MAGNITUDE:
        raise ValueError(f"magnitude must be from 0 to {MAX_MAGNITUDE}, not {magnitude!r}")
    source = open_image(image)
    annotations = open_annotations(source, mask, boxes, keypoints)
    height, width = source.shape
    limits = Limits(0.3, 150 / 331 * width, 150 / 331 * height, degrees=30, blend=0.9, lost_bits=4)
    steps = [_draw_step(rng, magnitude) for _ in range(whole_number("ops", ops))]
    return _apply(source.pixels(), annotations, steps, limits, interpolation, fill, mask_fill)


def trivial_augment(
    image: ImageLike,
    rng: np.random.Generator,
    *,
    interpolation: Interpolation = "nearest",
    mask: ImageLike | None = None,
    boxes: ArrayLike | None = None,
    keypoints: ArrayLike | None = None,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Annotated:
    """Apply one random operation at a random strength, as torchvision's `TrivialAugmentWide` does.

    Args:
        image: A uint8 array, a path, a URL, encoded bytes or a Pillow image.
        rng: The source of the draws.
        interpolation: "nearest", "bilinear" or "bicubic", for shears and rotations.
        mask, boxes, keypoints: They move with the image. Those that are given follow it in a tuple, in this order.
        fill: The value of added pixels: a number, or one for each channel.
        mask_fill: The label of added pixels.
    """
    source = open_image(image)
    annotations = open_annotations(source, mask, boxes, keypoints)
    limits = Limits(0.99, 32, 32, degrees=135, blend=0.99, lost_bits=6)
    step = _draw_step(rng, magnitude=int(rng.random() * (MAX_MAGNITUDE + 1)))
    return _apply(source.pixels(), annotations, [step], limits, interpolation, fill, mask_fill)


def _draw_step(rng: np.random.Generator, magnitude: float) -> Step:
    operation = OPERATIONS[int(rng.random() * len(OPERATIONS))]
    sign = -1 if rng.random() < 0.5 else 1
    return Step(operation, sign * magnitude / MAX_MAGNITUDE)


def _apply(
    original: Array,
    annotations: Annotations,
    steps: list[Step],
    limits: Limits,
    interpolation: Interpolation,
    fill: Fill,
    mask_fill: float,
) -> Annotated:
    check_interpolation(interpolation)
    if original.dtype != np.uint8:
        raise TypeError(
            f"this augmentation is defined on uint8 pixels, not {original.dtype}. "
            "Convert the image, and augment before normalize"
        )
    pixels, shape = original, (original.shape[0], original.shape[1])
    for step in steps:
        if step.operation in _MOVES:
            matrix = _matrix(step, limits, shape)
            pixels = warp(pixels, matrix, interpolation, fill)
            annotations = warp_annotations(annotations, matrix, shape, mask_fill)
        elif step.operation != "identity":
            pixels = adjustments.adjust(pixels, partial(_recolor, step, limits))
    if pixels is original:
        pixels = original.copy()
    return annotations.copy().after(pixels)


def _matrix(step: Step, limits: Limits, shape: Shape) -> Matrix:
    match step.operation:
        case "shear_x":
            return (1, -step.strength * limits.shear, 0), (0, 1, 0)
        case "shear_y":
            return (1, 0, 0), (-step.strength * limits.shear, 1, 0)
        case "translate_x":
            return (1, 0, int(step.strength * limits.shift_x)), (0, 1, 0)
        case "translate_y":
            return (1, 0, 0), (0, 1, int(step.strength * limits.shift_y))
        case _:
            return affine_matrix(shape, -step.strength * limits.degrees)


def _recolor(step: Step, limits: Limits, colors: Array) -> Array:
    match step.operation:
        case "posterize":
            return adjustments.posterize(colors, round(8 - abs(step.strength) * limits.lost_bits))
        case "solarize":
            return adjustments.solarize(colors, round(255 * (1 - abs(step.strength)), 6))
        case "autocontrast":
            return adjustments.autocontrast(colors)
        case "equalize":
            return adjustments.equalize(colors)
        case _:
            return _BLENDS[step.operation](colors, 1 + step.strength * limits.blend)
