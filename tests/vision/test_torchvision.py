"""`feedline.image` against torchvision: the pixels of each operation, and the distribution of each one's draws.

The bounds are those that docs/images.md states. With `-s`, the tests print what they measure.
"""

import numpy as np
import pytest

pytest.importorskip("torchvision", reason="torchvision is not installed: see .ci/vision")

import torch
from PIL import Image
from scipy import stats
from sklearn.datasets import load_sample_image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

from feedline import image as fi
from feedline.image import policies

PHOTO = np.array(load_sample_image("china.jpg")[130:354, 60:340])
DRAWS = 1500


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def tensor(pixels):
    return torch.from_numpy(pixels).movedim(-1, -3)


def array(image):
    return np.asarray(image.movedim(-3, -1) if torch.is_tensor(image) else image)


def distance(name, ours, theirs):
    apart = np.abs(ours.astype(float) - array(theirs))
    print(f"{name}: at most {apart.max():.2g}, on average {apart.mean():.3f}, over 1 in {(apart > 1).mean():.3%}")
    return apart


def assert_same_distribution(ours, theirs):
    """Each call gives a row of numbers, and each column is compared."""
    columns = [np.array([np.ravel(draw()) for _ in range(DRAWS)], float).T for draw in (ours, theirs)]
    least = min(stats.ks_2samp(*pair, method="asymp").pvalue for pair in zip(*columns, strict=True))
    print(f"the least p-value of {len(columns[0])} is {least:.3f}")
    assert least > 0.001


def rectangle(where):
    """Top, left, height, width and area."""
    rows, columns = np.flatnonzero(where.any(axis=1)), np.flatnonzero(where.any(axis=0))
    return [rows[0], columns[0], len(rows), len(columns), where.sum()] if len(rows) else [0] * 5


class Draws:
    """A generator whose numbers are given."""

    def __init__(self, *numbers):
        self.random = iter(numbers).__next__


@pytest.mark.parametrize("number", range(14), ids=policies.OPERATIONS)
@pytest.mark.parametrize("policy", [v2.RandAugment(), v2.TrivialAugmentWide()], ids=["rand", "trivial"])
def test_each_operation_of_a_policy_at_each_strength(policy, number):
    name, (strengths, is_signed) = list(policy._AUGMENTATION_SPACE.items())[number]
    assert len(policy._AUGMENTATION_SPACE) == len(policies.OPERATIONS)
    photo, ours, theirs = PHOTO // 4 * 3 + 20 if name == "AutoContrast" else PHOTO, [], []
    strengths = strengths(31, *photo.shape[:2])
    for magnitude in range(31):
        sign = -1 if magnitude % 2 else 1
        draws = (number + 0.5) / 14, 0.5 + sign / 4
        if isinstance(policy, v2.RandAugment):
            ours.append(fi.rand_augment(photo, Draws(*draws), 1, magnitude))
        else:
            ours.append(fi.trivial_augment(photo, Draws((magnitude + 0.5) / 31, *draws)))
        strength = 0 if strengths is None else float(strengths[magnitude]) * (sign if is_signed else 1)
        # In float32, a shift of 16 is 15.999999 and is cut to 15. Likewise, a threshold of 17 becomes one of 18.
        strength *= {"TranslateX": 1 + 1e-6, "TranslateY": 1 + 1e-6, "Solarize": 1 - 1e-6}.get(name, 1)
        arguments = name, strength, policy.interpolation, policy._fill
        theirs.append(np.asarray(policy._apply_image_or_video_transform(Image.fromarray(photo), *arguments)))
    apart = distance(name, np.stack(ours), np.stack(theirs))
    if name in ("ShearX", "ShearY", "Rotate"):  # Halfway between two pixels, either may be taken.
        assert (apart > 0).mean() < 0.01
    else:
        assert apart.max() <= (name in ("Brightness", "Color", "Contrast", "Sharpness", "AutoContrast"))


@pytest.mark.parametrize(
    ("name", "amounts"),
    [("brightness", (0.6, 1.4)), ("contrast", (0.6, 1.4)), ("saturation", (0, 1.4)), ("hue", (-0.5, -0.1, 0.02))],
)
def test_color_jitters_pixels(rng, name, amounts):
    adjust = getattr(functional, f"adjust_{name}")
    for amount in amounts:
        ours = fi.color_jitter(PHOTO, rng, **{name: (amount, amount)})
        assert distance(name, ours, adjust(tensor(PHOTO), amount)).max() <= 1
        assert distance(f"{name}, Pillow", ours, adjust(Image.fromarray(PHOTO), amount)).mean() < 1
        floats = PHOTO / np.float32(255)
        ours = fi.color_jitter(floats, rng, **{name: (amount, amount)})
        assert distance(f"{name}, floats", ours, adjust(tensor(floats), amount)).max() < 2e-4


def test_other_pixels():
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    normalized = np.moveaxis(fi.normalize(PHOTO, mean, std, channels_first=True), 0, -1)
    for name, ours, theirs, levels in [
        ("grayscale", fi.grayscale(PHOTO), functional.rgb_to_grayscale(Image.fromarray(PHOTO), 3), 1),
        ("solarize", fi.solarize(PHOTO), functional.solarize(tensor(PHOTO), 128), 0),
        *[
            (f"blur {sigma}", fi.blur(PHOTO, sigma), functional.gaussian_blur(tensor(PHOTO), 23, sigma), 1)
            for sigma in (0.1, 1.0, 2.0)
        ],
        ("normalize", normalized, functional.normalize(tensor(PHOTO) / 255, mean, std), 1e-6),
    ]:
        assert distance(name, ours, theirs).max() <= levels


@pytest.mark.parametrize("shape", [(100, 90), (300, 400)])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resizing(shape, antialias, interpolation):
    theirs = functional.resize(tensor(PHOTO), shape, InterpolationMode(interpolation), antialias=antialias)
    ours = fi.resize(PHOTO, shape, antialias, interpolation=interpolation)
    apart = distance(f"{interpolation} {antialias=} {shape}", ours, theirs)
    assert apart.mean() < 0.3 and (apart > 1).mean() <= (0.005 if interpolation == "bicubic" else 0)


@pytest.mark.parametrize("arguments", [(30, (5, -9), 1.2, (10, -4)), (-100, (0, 0), 0.7, (0, 0))])
def test_affine(arguments):
    boxes, points = np.array([[90, 80, 150, 120], [0, 0, 200, 100.0]]), np.array([[100, 110.0]])
    ours = fi.affine(PHOTO, *arguments, mask=PHOTO[..., 0], boxes=boxes, keypoints=points)
    size = {"canvas_size": PHOTO.shape[:2]}
    given = [
        tensor(PHOTO),
        tv_tensors.Mask(PHOTO[..., 0]),
        tv_tensors.BoundingBoxes(boxes, format="XYXY", **size),
        tv_tensors.KeyPoints(points, **size),
    ]
    image, mask, *coordinates = (functional.affine(each, *arguments, InterpolationMode.BILINEAR) for each in given)
    assert distance("affine", ours[0], image).max() <= 1
    assert (ours[1] != mask.numpy()).mean() < 0.001
    for mine, theirs in zip(ours[2:], coordinates):
        np.testing.assert_allclose(mine, theirs.numpy(), atol=1e-3)


def test_grid_takes_tensors():
    batch = tensor(np.stack([PHOTO, PHOTO]))
    np.testing.assert_array_equal(np.asarray(fi.grid([batch, torch.arange(2)]))[:, :280], PHOTO)
    assert fi.grid(batch.to(torch.bfloat16).requires_grad_()).size == (562, 224)


def test_mirrored_keypoints_differ_by_one_pixel(rng):
    _, points = fi.random_flip(PHOTO, rng, 1, keypoints=[[10, 20]])
    theirs = functional.horizontal_flip(tv_tensors.KeyPoints([[10.0, 20]], canvas_size=PHOTO.shape[:2]))
    assert (points - theirs.numpy()).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fi.rand_augment, v2.RandAugment()),
        (fi.trivial_augment, v2.TrivialAugmentWide()),
        (lambda image, rng: fi.color_jitter(image, rng, 0.4, 1.2, 0.4, 0.1), v2.ColorJitter(0.4, 1.2, 0.4, 0.1)),
    ],
    ids=["rand_augment", "trivial_augment", "color_jitter"],
)
def test_draws_that_show_in_the_pixels(rng, ours, theirs):
    small = np.ascontiguousarray(PHOTO[::8, ::8] // 4 * 3 + 20)

    def summary(image):
        # The noise hides differences in rounding, which are no matter of the draws.
        numbers = [*image.mean(axis=(0, 1)), image.std(), image[:9].mean(), image[:, :9].mean(), image[-9:].mean()]
        return numbers + rng.normal(0, 3, len(numbers))

    assert_same_distribution(lambda: summary(ours(small, rng)), lambda: summary(array(theirs(Image.fromarray(small)))))


def test_draws_of_crops(rng):
    image, box = np.zeros((30, 45, 3), np.uint8), np.array([[20, 12, 25, 18.0]])
    given = tv_tensors.BoundingBoxes(box, format="XYXY", canvas_size=(30, 45), clamping_mode="hard")
    for ours, theirs in [
        (lambda: fi.random_crop(image, rng, (28, 32), 4, boxes=box), v2.RandomCrop((28, 32), 4)),
        (lambda: fi.random_resized_crop(image, rng, 16, boxes=box), v2.RandomResizedCrop(16)),
    ]:
        assert_same_distribution(
            lambda ours=ours: ours()[1].round(3), lambda theirs=theirs: theirs(given).numpy().round(3)
        )


def test_draws_of_random_erase(rng):
    image, erase = np.ones((30, 45, 1), np.uint8), v2.RandomErasing(0.8, ratio=(0.3, 2))
    assert_same_distribution(
        lambda: rectangle(fi.random_erase(image, rng, 0.8, ratio=(0.3, 2))[..., 0] == 0),
        lambda: rectangle(erase(tensor(image))[0].numpy() == 0),
    )


@pytest.mark.parametrize(("ours", "theirs"), [(fi.mixup, v2.MixUp), (fi.cutmix, v2.CutMix)])
def test_draws_of_mixing(rng, ours, theirs):
    images, labels = np.ones((3, 20, 30, 1), "f") * np.arange(3, dtype="f")[:, None, None, None], np.arange(3)
    theirs = theirs(alpha=0.7, num_classes=3)

    def summary(mixed, targets):
        return np.round([*rectangle(np.squeeze(mixed[0]) > 1), mixed[0].mean(), *targets[0]], 4)

    assert_same_distribution(
        lambda: summary(*ours(images, labels, rng, 3, 0.7)),
        lambda: summary(*map(np.asarray, theirs(tensor(images), torch.from_numpy(labels)))),
    )
