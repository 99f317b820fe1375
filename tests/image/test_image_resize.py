import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
from PIL import Image
from scipy import ndimage, stats

from feedline import image as fi
from feedline.image import resampling

SHAPES = [(224, 224), (50, 31), (421, 635), (500, 700), (600, 100), (1, 1)]


def with_pillow(pixels, shape):
    return Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BILINEAR)


def coordinates(shape):
    return np.stack(np.indices(shape), axis=-1)


def drawn_box(shape, rng, **options):
    """(top, left, height, width), read off a mask of coordinates. Enlarging keeps the first and last of them."""
    _, seen = fi.random_resized_crop(np.zeros(shape, np.uint8), rng, shape, mask=coordinates(shape), **options)
    return *seen[0, 0], *(seen[-1, -1] - seen[0, 0] + 1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("simd", [True, False])
def test_resize_is_pillows_filter(photo, distance, monkeypatch, shape, simd):
    if not simd:
        monkeypatch.setattr(resampling, "simd", None)
    assert distance(fi.resize(photo, shape), with_pillow(photo, shape)).max() <= 1


@pytest.mark.parametrize("shape", SHAPES)
def test_without_antialiasing_four_pixels_are_blended(photo, distance, shape):
    zoom = (shape[0] / 421, shape[1] / 635, 1)
    expected = ndimage.zoom(photo, zoom, order=1, grid_mode=True, mode="nearest")
    assert distance(fi.resize(photo, shape, antialias=False), expected).max() <= 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32, np.float64])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (4,)])
@pytest.mark.parametrize("shape", [(9, 14), (40, 50)])
def test_dtype_and_channels_are_kept(distance, dtype, channels, shape):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, *channels), dtype=np.uint8)
    planes = [with_pillow(plane.copy(), shape) for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0)]
    expected = np.dstack(planes).reshape(shape + channels).astype(dtype)
    assert distance(fi.resize(pixels.astype(dtype), shape), expected).max() <= 1


def test_one_number_is_the_shorter_side(photo, encode):
    assert fi.resize(photo, 256).shape == fi.resize(photo, [256]).shape == (256, 386, 3)
    assert fi.resize(encode(photo, orientation=6), np.int64(256)).shape == (386, 256, 3)


def test_a_pillow_image_is_converted_to_rgb(photo):
    palette = Image.fromarray(photo).convert("P")
    np.testing.assert_array_equal(fi.resize(palette, 64), fi.resize(np.asarray(palette.convert("RGB")), 64))


@pytest.mark.parametrize("seed", range(5))
def test_random_resized_crop_is_a_crop_and_then_a_resize(photo, distance, seed):
    top, left, height, width = drawn_box(photo.shape[:2], np.random.default_rng(seed))
    expected = with_pillow(photo[top : top + height, left : left + width], (224, 224))
    assert distance(fi.random_resized_crop(photo, np.random.default_rng(seed)), expected).max() <= 1


@pytest.mark.parametrize(("size", "decoded"), [(106, 421), (105, 211), (52, 106), (26, 53), (4, 53)])
def test_a_jpeg_is_decoded_no_larger_than_needed(photo, encode, distance, monkeypatch, size, decoded):
    data = encode(photo, quality=90)
    expected = fi.resize(fi.decode(data), size)
    real, seen = simplejpeg.decode_jpeg, []
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: seen.append(real(*a, **k)) or seen[-1])
    assert distance(fi.resize(data, size), expected).mean() < 1
    assert [len(pixels) for pixels in seen] == [decoded]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("antialias", [True, False])
def test_reduced_decoding_crops_the_same_place(encode, distance, orientation, antialias):
    # Smooth, so that the filter matters little, and steep, so that a shift of one stored pixel would show.
    waves = 128 + 60 * np.sin(coordinates((421, 635)) / 14).sum(axis=-1)
    data = encode(waves.astype(np.uint8), orientation=orientation, quality=98)
    for seed in range(4):
        reduced, full = (
            fi.random_resized_crop(source, np.random.default_rng(seed), (30, 40), antialias)
            for source in (data, fi.decode(data))
        )
        assert distance(reduced, full).mean() < 1


def test_tiny_jpegs(photo, encode):
    for height in range(1, 20):
        for width in (1, 4, 9, 17):
            data = encode(photo[:height, :width])
            np.testing.assert_allclose(fi.resize(data, (1, 1)), fi.resize(fi.decode(data), (1, 1)), atol=3)


def published_box(rows, columns, draw):
    """The method that torchvision documents for RandomResizedCrop, with its default ranges."""
    for _ in range(10):
        area = rows * columns * draw.uniform(0.08, 1)
        aspect = math.exp(draw.uniform(math.log(3 / 4), math.log(4 / 3)))
        height, width = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if 0 < height <= rows and 0 < width <= columns:
            return draw.randint(0, rows - height), draw.randint(0, columns - width), height, width
    height, width = (round(columns * 4 / 3), columns) if rows > columns else (rows, round(rows * 4 / 3))
    return (rows - height) // 2, (columns - width) // 2, height, width


@pytest.mark.parametrize("shape", [(30, 40), (64, 12), (5, 5)])
def test_crops_are_distributed_as_torchvisions(shape):
    rng, draw = np.random.default_rng(0), random.Random(0)
    ours = np.array([drawn_box(shape, rng) for _ in range(4000)]).T
    theirs = np.array([published_box(*shape, draw) for _ in range(40_000)]).T
    for measure in (*[lambda b, i=i: b[i] for i in range(4)], lambda b: b[2] * b[3], lambda b: b[3] / b[2]):
        assert stats.ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 0.001


def test_when_no_box_fits_the_centre_is_taken():
    rng = np.random.default_rng(0)
    assert drawn_box((3, 500), rng) == (0, 248, 3, 4)
    assert drawn_box((500, 3), rng) == (248, 0, 4, 3)
    assert drawn_box((9, 10), rng, scale=(2, 3)) == (0, 0, 9, 10)


@pytest.mark.parametrize("shape", [(7, 11), (101, 67)])
def test_masks_are_resized_as_pillows_nearest(shape):
    mask = np.arange(45 * 61, dtype=np.int32).reshape(45, 61)
    expected = np.asarray(Image.fromarray(mask).resize(shape[::-1], Image.Resampling.NEAREST))
    np.testing.assert_array_equal(
        fi.resize(np.zeros((45, 61, 3), np.uint8), shape, mask=mask)[1], expected, strict=True
    )


def test_an_encoded_mask_gives_its_labels_and_follows_a_reduced_jpeg(encode):
    labels = (coordinates((400, 600)) // 100).sum(axis=-1).astype(np.uint8) % 2
    mask = Image.fromarray(labels)
    mask.putpalette([9, 9, 9, 200, 0, 0])
    image, mask = fi.random_resized_crop(encode(labels * 255), np.random.default_rng(1), 48, mask=encode(mask, "PNG"))
    assert set(mask.flat) == {0, 1}
    assert ((image[..., 0] > 127) == mask).mean() > 0.99


def test_threads_give_the_same_pixels(photo, encode):
    data = encode(photo)

    def crop(seed):
        return fi.random_resized_crop(data, np.random.default_rng(seed), 100)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(crop, range(40))), list(map(crop, range(40))))
