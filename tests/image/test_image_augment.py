"""Against Pillow, SciPy and plain arithmetic. tests/vision compares pixels and draws with torchvision's."""

import colorsys
import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

import feedline as fl
from feedline import image as fi
from feedline.image import policies

COLOR = [
    lambda image, rng: fi.color_jitter(image, rng),
    lambda image, rng: fi.color_jitter(image, rng, 0.4, 0.4, 0.4, 0.2),
    lambda image, rng: fi.color_jitter(image, rng, saturation=0.9, hue=0.5),
    lambda image, rng: fi.solarize(image),
    lambda image, rng: fi.blur(image, 0),
    lambda image, rng: fi.blur(image, 1.5),
    lambda image, rng: fi.affine(image, 20, (0.5, 0), 1.1, 5),
    lambda image, rng: fi.random_erase(image, rng, 1),
    lambda image, rng: fi.random_crop(image, rng, image.shape[:2], 3, padding_mode="reflect"),
]
GEOMETRIC = [
    lambda image, rng, **more: fi.resize(image, (50, 200), **more),
    lambda image, rng, **more: fi.random_resized_crop(image, rng, 100, interpolation="bicubic", **more),
    lambda image, rng, **more: fi.center_crop(image, (41, 120), **more),
    lambda image, rng, **more: fi.random_crop(image, rng, (90, 70), 4, **more),
    lambda image, rng, **more: fi.translate(image, 7, -9, **more),
    lambda image, rng, **more: fi.random_flip(image, rng, **more),
    lambda image, rng, **more: fi.affine(image, rng.uniform(-180, 180), (3, -2), 1.1, (9, -5), **more),
    lambda image, rng, **more: fi.rand_augment(image, rng, 1, 15, **more),
    lambda image, rng, **more: fi.trivial_augment(image, rng, **more),
]


def seeded(seed=0):
    return np.random.default_rng(seed)


class Draws:
    """A generator whose numbers are given."""

    def __init__(self, *numbers):
        self.random = iter(numbers).__next__


def odd_images(photo):
    """Grey, with alpha, tiny, and in unusual layouts. All are read-only."""
    part = np.dstack([photo[200:220, 100:130], photo[:20, :30, 0]])
    images = [part, part[..., :3], part[..., :2], part[..., :1], part[..., 0], part[:1, :1, :3], part[:1, :3, 0]]
    images += [part[:2, :1], part[::-1, ::2, 2::-1], np.asfortranarray(part[..., :3])]
    for image in images:
        image.flags.writeable = False
    return images


def assert_is_new(result, image):
    assert (result.shape, result.dtype) == (image.shape, image.dtype)
    assert result.flags.writeable and result.flags.c_contiguous and not np.shares_memory(result, image)


@pytest.mark.parametrize("operation", COLOR)
def test_every_kind_of_image_gives_the_same_picture(photo, operation):
    for image in odd_images(photo):
        expected = operation(np.ascontiguousarray(image), seeded())
        for other, white in [
            (image, 255),
            (image * np.uint16(257), 65535),
            (image / 255, 1),
            (image / np.float32(255), 1),
        ]:
            result = operation(other, seeded())
            assert_is_new(result, other)
            assert np.abs(result * (255 / white) - expected).max() <= 5  # OpenCV warps some dtypes in 1/32 pixels


@pytest.mark.parametrize("number", range(len(policies.OPERATIONS)))
def test_each_operation_of_a_policy_takes_every_kind_of_uint8_image(photo, number):
    for image in odd_images(photo):
        result, plain = (
            fi.rand_augment(each, Draws((number + 0.5) / 14, 0), 1, 20) for each in (image, np.ascontiguousarray(image))
        )
        assert_is_new(result, image)
        np.testing.assert_array_equal(result, plain)


@pytest.mark.parametrize(
    ("name", "with_pillow", "levels"),
    [
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(1.45), 1),
        ("saturation", lambda image: ImageEnhance.Color(image).enhance(1.45), 1),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(1.45), 1),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(1.45), 1),
        ("posterize", lambda image: ImageOps.posterize(image, 6), 0),
        ("solarize", lambda image: ImageOps.solarize(image, 127.5), 0),
        ("autocontrast", ImageOps.autocontrast, 1),
        ("equalize", ImageOps.equalize, 0),
    ],
)
def test_colour_operations_are_pillows_and_leave_alpha_alone(photo, distance, name, with_pillow, levels):
    dull, place = photo // 2 + 40, (policies.OPERATIONS.index(name) + 0.5) / 14
    for image in (dull, dull[..., 1], np.full((30, 30, 3), 9, np.uint8)):
        result = fi.rand_augment(image, Draws(place, 0.9), 1, 15)
        assert distance(result, with_pillow(Image.fromarray(image))).max() <= levels
        alpha = photo[: len(image), : image.shape[1], 0]
        with_alpha = fi.rand_augment(np.dstack([image, alpha]), Draws(place, 0.9), 1, 15)
        np.testing.assert_array_equal(with_alpha, np.dstack([result, alpha]))


@pytest.mark.parametrize("turns", [-0.5, -0.1, 0.03, 0.4])
def test_hue_turns_the_colour_circle(photo, turns):
    image = photo[::40, ::40]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3).tolist()]
    expected = np.reshape([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv], image.shape)
    assert np.abs(fi.color_jitter(image, seeded(), hue=(turns, turns)) - expected).max() < 0.51


def test_grayscale_has_three_channels(photo, distance):
    assert distance(fi.grayscale(photo), Image.fromarray(photo).convert("L").convert("RGB")).max() <= 1
    for image in odd_images(photo):
        assert fi.grayscale(image).shape == fi.grayscale(image / 255).shape == (*image.shape[:2], 3)


@pytest.mark.parametrize("sigma", [0.1, 0.7, 2, 30])
def test_blur_is_scipys(photo, sigma):
    image = photo[200:260, :50]
    expected = ndimage.gaussian_filter(image / 1, sigma, mode="mirror", radius=int(np.ceil(3 * sigma)), axes=(0, 1))
    assert np.abs(fi.blur(image, sigma) - expected).max() < 0.51


@pytest.mark.parametrize("shape", [(100, 150), (500, 700), (50, 900)])
def test_bicubic_is_pillows(photo, distance, shape):
    expected = Image.fromarray(photo).resize(shape[::-1], Image.Resampling.BICUBIC)
    assert distance(fi.resize(photo, shape, interpolation="bicubic"), expected).mean() < 0.3
    deep = fi.resize(photo * np.uint16(257), shape, interpolation="bicubic")
    assert np.abs(deep / 257 - expected).mean() < 0.4
    assert np.abs(deep / 257 - expected).max() < 30  # An overshoot that wrapped round would be 255 off.


def test_a_quarter_turn_is_exact_and_the_rest_is_filled(photo):
    square = photo[200:231, :31]
    for interpolation in ("nearest", "bilinear", "bicubic"):
        np.testing.assert_array_equal(fi.affine(square, 90, interpolation=interpolation), np.rot90(square, -1))
    labels = np.arange(31 * 31 * 2).reshape(31, 31, 2) + 2**40
    image, mask = fi.affine(square, translate=(2, 0), mask=labels, fill=(1, 2, 3), mask_fill=-1)
    assert (image[:, :2] == (1, 2, 3)).all() and (mask[:, :2] == -1).all()
    np.testing.assert_array_equal(mask[:, 2:], labels[:, :-2], strict=True)
    assert (fi.affine(square, translate=(2, 0), fill=9)[:, :2] == 9).all()


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_random_crop_takes_every_window_of_the_padded_image(mode):
    image, rng = np.arange(1, 13, dtype=np.uint8).reshape(3, 4), seeded()
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 4, mode), (9, 9)).reshape(-1, 81)
    drawn = [fi.random_crop(image, rng, 9, 4, padding_mode=mode, mask=image) for _ in range(200)]
    assert {crop.tobytes() for pair in drawn for crop in pair} == {window.tobytes() for window in windows}
    assert {fi.random_crop(image, rng, (4, 4))[0, 0] for _ in range(50)} == {0, 1}


@pytest.mark.parametrize("operation", GEOMETRIC)
def test_boxes_and_keypoints_stay_on_their_pixels(operation):
    labels, rng = np.zeros((60, 80), np.uint8), seeded()
    labels[20:36, 30:54] = 1
    places = np.dstack(np.meshgrid(np.arange(80), np.arange(60), indexing="xy")) + 0.5
    points = np.array([[[40.5, 30.5, 2], [31.5, 21.5, 1]]])
    for _ in range(30):
        given = {"mask": np.dstack([labels, places]), "boxes": [[30, 20, 54, 36, 7]], "keypoints": points}
        image, mask, boxes, keypoints = operation(labels * 200, rng, **given)
        assert (boxes.dtype, boxes[0, 4], keypoints.dtype) == (np.float32, 7, np.float64)
        assert keypoints[0, :, 2].tolist() == [2, 1] and not np.shares_memory(keypoints, points)
        assert mask.shape[:2] == image.shape
        rows, columns = np.nonzero(mask[..., 0])
        if len(rows):
            hull = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            is_cut = 0 in hull[:2] or hull[2] == image.shape[1] or hull[3] == image.shape[0]
            assert ((boxes[0, :4] - hull) * [1, 1, -1, -1] <= 1).all()
            assert is_cut or np.abs(boxes[0, :4] - hull).max() <= 1.5
        for (x, y, _), original in zip(keypoints[0], points[0]):
            if 0 <= x < image.shape[1] and 0 <= y < image.shape[0]:
                assert np.abs(mask[int(y), int(x), 1:] - original[:2]).max() <= 1


@pytest.mark.parametrize("operation", GEOMETRIC)
def test_annotations_may_be_empty_and_change_no_draw(photo, operation):
    image, boxes, keypoints = operation(photo[:60, :80], seeded(), boxes=[], keypoints=np.zeros((0, 17, 3), int))
    assert (boxes.shape, keypoints.shape) == ((0, 4), (0, 17, 3))
    np.testing.assert_array_equal(image, operation(photo[:60, :80], seeded()))


def test_exact_coordinates_and_a_box_that_leaves():
    image, points = np.zeros((10, 20, 3), np.uint8), [[1, 2], [5, 6], [9, 9]]
    _, boxes, keypoints = fi.random_flip(image, seeded(), 1, boxes=[[1, 2, 5, 6]], keypoints=points, pairs=[(0, 1)])
    assert (boxes.tolist(), keypoints.tolist()) == ([[15, 2, 19, 6]], [[15, 6], [19, 2], [11, 9]])
    assert fi.random_flip(image, seeded(), 0, keypoints=points, pairs=[(0, 1)])[1].tolist() == points
    _, boxes, keypoints = fi.translate(image, -6, 0, boxes=[[1, 2, 5, 6], [4, 0, 9, 3]], keypoints=points[:1])
    assert (boxes.tolist(), keypoints.tolist()) == ([[0, 2, 0, 6], [0, 0, 3, 3]], [[-5, 2]])
    [gone, _] = fi.affine(image, 45, scale=0.5, boxes=boxes)[1]
    assert gone[0] == gone[2]


def test_boxes_on_a_turned_photograph_are_refused(photo, encode):
    data = encode(photo[:30, :40], orientation=6)
    with pytest.raises(fl.DataError, match="upright=False"):
        fi.resize(data, 8, boxes=[[0, 0, 1, 1]])
    assert fi.resize(fi.decode(data), (80, 30), boxes=[[0, 0, 1, 1]])[1].tolist() == [[0, 0, 1, 2]]


def test_random_erase_fills_one_rectangle():
    image, rng = np.ones((40, 50, 3), np.float32), seeded()
    for seed in range(20):
        erased = fi.random_erase(image, seeded(seed), 1, fill=(2, 3, 4))
        [rectangle] = ndimage.find_objects((erased[..., 0] != 1).astype(int))
        assert (erased[rectangle] == (2, 3, 4)).all() and 0.015 < erased[rectangle].size / image.size < 0.35
        planar = fi.random_erase(image.transpose(2, 0, 1), seeded(seed), 1, fill=(2, 3, 4), channels_first=True)
        np.testing.assert_array_equal(planar, erased.transpose(2, 0, 1))
    assert 30 < sum(fi.random_erase(image, rng, 0.25).min() == 0 for _ in range(200)) < 70
    noise = fi.random_erase(image, rng, 1, scale=(0.3, 0.3), fill="noise")
    assert abs(noise[noise != 1].mean()) < 0.1 and abs(noise[noise != 1].std() - 1) < 0.1
    assert len(np.unique(fi.random_erase(image.astype(np.uint8), rng, 1, scale=(0.3, 0.3), fill="noise"))) > 200


@pytest.mark.parametrize("mix", [fi.mixup, fi.cutmix])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3), (2, 20, 30, 1)])
def test_mixed_labels_tell_how_much_of_each_image_there_is(mix, shape):
    values, labels, rng = np.array([0, 100, 250]), np.array([2, 0, 3]), seeded()
    for dtype in (np.uint8, np.float32, np.float16) * 3:
        images = np.stack([np.full(shape, value, dtype) for value in values])
        images.flags.writeable = False
        mixed, targets = mix(images, labels, rng, 4)
        assert_is_new(mixed, images)
        assert (targets.shape, targets.dtype) == ((3, 4), np.float32)
        np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(mixed.reshape(3, -1).mean(axis=1, dtype="d"), targets[:, labels] @ values, atol=0.51)
    np.testing.assert_array_equal(mix(images, np.eye(4)[labels], seeded(), 4)[1], mix(images, labels, seeded(), 4)[1])


def test_channels_first(photo):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    for image in (photo, photo[::-1, ::2], photo * np.uint16(257), photo / 255, np.stack([photo[:9], photo[9:18]])):
        result = fi.normalize(image, mean, std, channels_first=True)
        expected = np.moveaxis(fi.normalize(image, mean, std), -1, -3)
        np.testing.assert_allclose(result, expected, atol=1e-6)
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        assert result.flags.c_contiguous
    for image in odd_images(photo):
        expected = np.atleast_3d(image).transpose(2, 0, 1) / 127.5 - 1
        np.testing.assert_allclose(fi.normalize(image, 0.5, 0.5, channels_first=True), expected, atol=1e-6)
    batch = photo[:40, :30].reshape(2, 20, 30, 3)
    planar, _ = fi.cutmix(batch.transpose(0, 3, 1, 2), [0, 1], seeded(), 2, channels_first=True)
    np.testing.assert_array_equal(planar.transpose(0, 2, 3, 1), fi.cutmix(batch, [0, 1], seeded(), 2)[0])


def test_grid_shows_a_batch_however_it_is_given(photo):
    batch = photo[200:230, :12].reshape(3, 10, 12, 3).copy()
    batch[0, 0, :2, 0] = 0, 255
    expected = np.full((22, 26, 3), 255, np.uint8)
    expected[:10, :12], expected[:10, 14:], expected[12:, :12] = batch
    labels, planar = np.eye(3), fi.normalize(batch, 0.5, 0.2, channels_first=True)
    samples = [(image, 1) for image in batch]
    for given in (batch, list(batch), samples, planar, (labels, batch), [planar, labels], {"y": ["a"], "x": batch}):
        np.testing.assert_array_equal(fi.grid(given, columns=2), expected)
    assert fi.grid(batch[..., 0]).size == fi.grid(batch[None]).size == (40, 10)
    assert fi.grid([photo[:5, :9, 0], photo[:20, :6]]).size == (20, 20)
    assert Image.open(io.BytesIO(fi.grid(batch[0])._repr_png_())).size == (12, 10)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda image: fi.rand_augment(image / 255, seeded()), TypeError, "uint8 pixels, not float64"),
        (lambda image: fi.rand_augment(image, seeded(), magnitude=31), ValueError, "from 0 to 30"),
        (lambda image: fi.trivial_augment(image, seeded(), interpolation="cubic"), ValueError, "'bicubic'"),
        (lambda image: fi.color_jitter(image / 1, seeded(), 0.4), ValueError, "between 0 and 1"),
        (lambda image: fi.color_jitter(image, seeded(), hue=20), ValueError, "hue must be"),
        (lambda image: fi.color_jitter(image, seeded(), -1), ValueError, "brightness must be"),
        (lambda image: fi.solarize(image / 255, 128), ValueError, "from 0 to 1"),
        (lambda image: fi.blur(image, 1e9), ValueError, "from 0 to 100"),
        (lambda image: fi.affine(image, scale=0), ValueError, "positive scale"),
        (lambda image: fi.affine(image.astype(int), 5), TypeError, "mask="),
        (lambda image: fi.random_crop(image, seeded(), 8, -1), ValueError, "padding must be"),
        (lambda image: fi.random_erase(image, seeded(), fill="random"), ValueError, "'noise'"),
        (lambda image: fi.resize(image, 8, boxes=[[50, 50, 10, 10]]), ValueError, "width, height"),
        (lambda image: fi.resize(image, 8, boxes=[[1, 2]]), ValueError, "left, top, right, bottom"),
        (lambda image: fi.resize(image, 8, keypoints=np.ones((2, 51))), ValueError, "a row of its own"),
        (lambda image: fi.normalize(image.T, 0.5, 0.5, channels_first=True), ValueError, "first already"),
        (lambda image: fi.mixup(image[None], [5], seeded(), 5), ValueError, "from 0 to 4"),
        (lambda image: fi.mixup(image, 1, seeded(), 5), ValueError, r"after \.batch"),
        (lambda image: fi.cutmix(image.T[None], [0], seeded(), 5), ValueError, "where the channels are"),
        (lambda image: fi.grid((np.arange(3), ["a"])), ValueError, "no images"),
    ],
)
def test_bad_arguments_say_what_is_wrong(photo, call, error, message):
    with pytest.raises(error, match=message):
        call(photo)
