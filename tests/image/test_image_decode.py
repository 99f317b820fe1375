import io
import os
import subprocess
import sys
import zipfile

import cv2
import fsspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from feedline import image as fi
from feedline.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")


def with_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA"))[..., :3]


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("JPEG", "RGB", {"subsampling": subsampling}) for subsampling in (0, 1, 2)],
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"restart_marker_rows": 1}),
        ("JPEG", "L", {}),
        *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        ("PNG", "P", {"transparency": bytes(range(200))}),
        ("GIF", "P", {"transparency": 3}),
        ("GIF", "P", {"save_all": True, "append_images": [Image.new("P", (9, 9))]}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (9, 9))]}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        ("WEBP", "RGBA", {}),
        *[(kind, "RGB", {}) for kind in ("BMP", "PPM", "AVIF", "JPEG2000")],
    ],
)
def test_every_kind_of_file_gives_pillows_pixels_whatever_its_name(photo, encode, tmp_path, kind, mode, options):
    original = Image.fromarray(photo[150:251, 100:233]).convert(mode)
    if mode.endswith("A"):
        original.putalpha(original.convert("L"))
    data = encode(original, kind, **options)
    path = tmp_path / ("misnamed.png" if kind == "JPEG" else "misnamed.jpg")
    path.write_bytes(data)
    pixels = fi.decode(path)
    np.testing.assert_array_equal(pixels, with_pillow(data), strict=True)
    assert pixels.flags.writeable and pixels.flags.c_contiguous


def test_cmyk_jpeg_with_black_ink(photo, encode, distance):
    data = encode(Image.frombytes("CMYK", (635, 421), np.dstack([255 - photo, photo[::-1, :, 0]]).tobytes()))
    assert distance(fi.decode(data), with_pillow(data)).max() <= 2


@pytest.mark.parametrize("sampling", ["411", "440"])
def test_rare_chroma_subsampling(photo, sampling):
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    data = cv2.imencode(".jpg", photo, options)[1].tobytes()
    np.testing.assert_array_equal(fi.decode(data), with_pillow(data))


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm"])
@pytest.mark.parametrize("grey", [True, False])
def test_16_bits_are_scaled_not_clipped(photo, distance, suffix, grey):
    expected = photo[:40, :50, [0, 0, 0] if grey else [0, 1, 2]]
    deep = expected.astype(np.uint16) * 257
    data = cv2.imencode(suffix, deep[..., 0] if grey else deep[..., ::-1])[1].tobytes()
    assert distance(fi.decode(data), expected).max() == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied(photo, encode, kind, orientation):
    data = encode(photo[200:230, 100:150], kind, orientation)
    pixels = fi.decode(data)
    assert pixels.shape == ((50, 30, 3) if 5 <= orientation <= 8 else (30, 50, 3))
    np.testing.assert_array_equal(pixels, with_pillow(data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0\1"])
def test_damaged_exif_does_not_cost_the_picture(photo, encode, kind, exif):
    data = encode(photo[:20], kind, dpi=(72, 72), exif=b"Exif\0\0" + exif)
    np.testing.assert_array_equal(fi.decode(data), fi.decode(encode(photo[:20], kind)))


def blank_scan_fields(data):
    fields = data.index(b"\xff\xda") + 11
    return data[:fields] + bytes(3) + data[fields + 3 :]


@pytest.mark.parametrize(
    "quirk",
    [
        lambda data: data + b"a video clip follows",
        lambda data: data[:-2] + bytes(100) + data[-2:],
        lambda data: data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
        blank_scan_fields,
    ],
)
def test_harmless_quirks_are_read_but_hide_no_truncation(photo, encode, quirk):
    data = encode(photo)
    np.testing.assert_array_equal(fi.decode(quirk(data)), fi.decode(data))
    with pytest.raises(DataError):
        fi.decode(quirk(data)[:-2000])


@pytest.mark.parametrize(
    ("options", "marker"), [({"progressive": True}, b"\xff\xc4"), ({"restart_marker_rows": 1}, b"\xff\xd1")]
)
def test_padding_in_the_middle_hides_no_truncation(photo, encode, options, marker):
    data = encode(photo, **options)
    place = data.index(marker, data.index(b"\xff\xda"))
    padded = data[:place] + bytes(64) + data[place:]
    np.testing.assert_array_equal(fi.decode(padded), fi.decode(data))
    with pytest.raises(DataError):
        fi.decode(padded[: len(padded) // 2])


def test_paths_urls_and_buffers(photo, encode, tmp_path):
    data = encode(photo)
    path = tmp_path / "café [1].jpg"
    path.write_bytes(data)
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", data)
    fsspec.filesystem("memory").pipe("/image-tests/a[1].jpg", data)
    urls = [f"file://{path}", "memory://image-tests/a[1].jpg", f"zip://a.jpg::{tmp_path}/photos.zip"]
    for source in [path, str(path), np.str_(path), bytearray(data), memoryview(data), *urls]:
        np.testing.assert_array_equal(fi.decode(source), with_pillow(data))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_import_starts_no_thread_and_use_imports_nothing_more(photo, encode, tmp_path):
    (tmp_path / "a").write_bytes(encode(photo, orientation=6))
    (tmp_path / "b").write_bytes(encode(photo, "PNG"))
    script = """
import os, sys, feedline.image
print(len(os.listdir("/proc/self/task")))
before = set(sys.modules)
feedline.image.resize("a", 32), feedline.image.resize("b", 32)
print(set(sys.modules) - before)
"""
    # As in a worker. Otherwise NumPy's own import starts threads.
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True, timeout=60)
    assert output.split() == ["1", "set()"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_turn_can_be_left_out(photo, encode, kind, orientation):
    part = photo[200:230, 100:150]
    stored = np.asarray(Image.open(io.BytesIO(encode(part, kind))))
    np.testing.assert_array_equal(fi.decode(encode(part, kind, orientation), upright=False), stored, strict=True)


WITH_MASKS = [
    lambda image, mask: fi.resize(image, (24, 24), mask=mask),
    lambda image, mask: fi.random_resized_crop(image, np.random.default_rng(0), 24, mask=mask, scale=(0.9, 1)),
    lambda image, mask: fi.center_crop(image, 24, mask=mask),
    lambda image, mask: fi.translate(image, 1, 2, mask=mask),
    lambda image, mask: fi.random_flip(image, np.random.default_rng(0), 1, mask=mask),
]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("width", [32, 48])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_lines_up_with_a_turned_image_or_is_refused(encode, kind, width, orientation):
    labels = np.zeros((32, width), np.uint8)
    labels[:8, :24] = 1
    plain, turned = encode(labels * 255, kind), encode(labels * 255, kind, orientation)
    plain_mask, turned_mask = encode(labels, "PNG"), encode(labels, "PNG", orientation)
    sound = [(turned, turned_mask), (fi.decode(turned, upright=False), plain_mask)]
    doubtful = [(turned, plain_mask), (turned, labels), (plain, turned_mask), (labels * 255, turned_mask)]
    upright_labels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(turned_mask))))
    if upright_labels.shape != labels.shape:
        sound.append((turned, upright_labels))
    for operation in WITH_MASKS:
        for pair in sound:
            image, mask = operation(*pair)
            assert ((image[..., 0] > 127) == mask).mean() > 0.97
        for pair in doubtful:
            with pytest.raises(DataError, match=r"EXIF orientation.*upright=False"):
                operation(*pair)
