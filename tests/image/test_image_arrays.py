import numpy as np
import pytest
from PIL import Image

from feedline import image as fi

GRID = np.arange(1, 13, dtype=np.uint8).reshape(3, 4)
RNG = np.random.default_rng(0)

# With arguments that change nothing, where returning the input would be easiest, and with ones that do.
OPERATIONS = [
    lambda image, **mask: fi.resize(image, image.shape[:2], **mask),
    lambda image, **mask: fi.resize(image, 5, **mask),
    lambda image, **mask: fi.random_resized_crop(image, RNG, 40, **mask),
    lambda image, **mask: fi.center_crop(image, image.shape[:2], **mask),
    lambda image, **mask: fi.translate(image, 0, 0, **mask),
    lambda image, **mask: fi.random_flip(image, RNG, 0, **mask),
    lambda image, **mask: fi.random_flip(image, RNG, 1, **mask),
]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda array: array[::-1, ::2]])
def test_results_are_the_callers_own_and_masks_keep_their_dtype(photo, operation, layout):
    for dtype, depth in [(bool, ()), (np.int64, (1,)), (np.float16, (7,)), (np.uint8, (1,)), (np.float32, (2, 2))]:
        image, mask = layout(photo[:12, :20]), layout(np.ones((12, 20, *depth), dtype))
        image.flags.writeable = mask.flags.writeable = False
        results = operation(image, mask=mask)
        assert results[0].shape[:2] == results[1].shape[:2]
        for result, given in [*zip(results, (image, mask)), (operation(image), image)]:
            assert (result.dtype, result.shape[2:]) == (given.dtype, given.shape[2:])
            assert result.flags.writeable and result.flags.c_contiguous
            assert not np.shares_memory(result, given)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_wrong_shapes_are_refused(photo, operation):
    with pytest.raises(ValueError, match="mask's shape"):
        operation(photo, mask=np.zeros((635, 421)))
    for wrong in (photo.transpose(2, 0, 1), photo[None]):
        with pytest.raises(ValueError, match="channels last"):
            operation(wrong)


@pytest.mark.parametrize(
    ("shape", "corner"),
    [((224, 224), (98, 206)), ((222, 226), (100, 204)), ((424, 640), (-1, -2)), ((500, 1), (-39, 317))],
)
def test_center_crop_rounds_and_pads_as_torchvision(photo, shape, corner):
    top, left = corner
    expected = Image.fromarray(photo).crop((left, top, left + shape[1], top + shape[0]))
    image, mask = fi.center_crop(photo, shape, mask=photo[..., 0])
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(mask, image[..., 0])


@pytest.mark.parametrize(("dx", "dy"), [(44.8, 0), (0, -44.8), (-7, 13), (634, 420), (635, 0), (0, -9999), (9999, 1)])
def test_translate_matches_pillow(photo, dx, dy):
    expected = Image.fromarray(photo).transform((635, 421), Image.Transform.AFFINE, (1, 0, -dx, 0, 1, -dy))
    np.testing.assert_array_equal(fi.translate(photo, dx, dy), expected)


def test_image_and_mask_have_their_own_fills():
    image, mask = fi.translate(GRID, 2, -1, mask=GRID, fill=99, mask_fill=255)
    assert image.tolist() == [[99, 99, 5, 6], [99, 99, 9, 10], [99] * 4]
    assert mask.tolist() == [[255, 255, 5, 6], [255, 255, 9, 10], [255] * 4]
    image, mask = fi.center_crop(GRID, (1, 6), mask=GRID, fill=99, mask_fill=255)
    assert (image.tolist(), mask.tolist()) == ([[99, 5, 6, 7, 8, 99]], [[255, 5, 6, 7, 8, 255]])


def test_half_of_the_images_are_mirrored_with_their_masks(photo):
    rng, original, mirrored = np.random.default_rng(0), photo[200:203, :4], 0
    for _ in range(1000):
        image, mask = fi.random_flip(original, rng, mask=GRID)
        step = 1 if mask[0, 0] == 1 else -1
        assert (image == original[:, ::step]).all() and (mask == GRID[:, ::step]).all()
        mirrored += step == -1
    assert 450 < mirrored < 550


def test_normalize(photo):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = ((photo / 255 - mean) / std).astype(np.float32)
    for image in (photo, photo.astype(np.uint16) * 257, np.asfortranarray(photo / 255), photo / np.float32(255)):
        result = fi.normalize(image, mean, std)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert result.flags.c_contiguous and not np.shares_memory(result, image)
    np.testing.assert_allclose(fi.normalize([photo, photo], mean, std), [expected, expected], atol=1e-5)
    np.testing.assert_allclose(fi.normalize(GRID, 0.5, 0.5), GRID / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda image: fi.normalize(image, (124, 116, 104), 58), ValueError, "Divide them by 255"),
        (lambda image: fi.normalize(image, (0.5, 0.5), 1), ValueError, "2 values.*3 channels"),
        (lambda image: fi.normalize(image, 0, (1, 0, 1)), ValueError, "std must be positive"),
        (lambda image: fi.normalize(image.astype(int), 0, 1), TypeError, "not int64"),
        (lambda image: fi.resize(image.astype(int), 8), TypeError, "mask="),
        (lambda image: fi.resize(image, 0.5), TypeError, "size must be"),
        (lambda image: fi.resize(image, (8, 8, 3)), ValueError, "size must be"),
        (lambda image: fi.center_crop(image, 0), ValueError, "size must be"),
        (lambda image: fi.random_flip(image, RNG, 50), ValueError, "probability"),
        (lambda image: fi.random_resized_crop(image, RNG, scale=(1, 0.5)), ValueError, "least, most"),
    ],
)
def test_bad_arguments_say_what_is_wrong(photo, call, error, message):
    with pytest.raises(error, match=message):
        call(photo)
