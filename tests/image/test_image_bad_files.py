import io
import struct
import subprocess
import sys
import zlib

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from feedline import image as fi
from feedline.errors import DataError
from feedline.image import jpeg

KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"]
# A crop of a sliver must notice damage anywhere in the file.
READERS = [
    fi.decode,
    lambda source: fi.resize(source, 16),
    lambda source: fi.random_resized_crop(source, np.random.default_rng(0), scale=(0.01, 0.01)),
]


def assert_refused(path, data, match=""):
    path.write_bytes(data)
    for read in READERS:
        with pytest.raises(DataError, match=f"{path.name}: .*{match}"):
            read(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "options"), [*[(kind, {}) for kind in KINDS], ("JPEG", {"progressive": True})])
def test_truncated_files_are_named(photo, encode, tmp_path, kind, options):
    data = encode(photo[200:328, :128], kind, **options)
    for length in (0, 1, 3, 20, 200, len(data) // 2, len(data) - 30):
        assert_refused(tmp_path / "cut.img", data[:length])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damage_in_the_middle_is_named(photo, encode, tmp_path, kind):
    data = encode(photo, kind)
    middle = len(data) // 2
    assert_refused(tmp_path / "hole.img", data[:middle] + data[middle + 4096 :])
    assert_refused(tmp_path / "zeroed.img", data[:middle] + bytes(4096) + data[middle + 4096 :])
    assert_refused(tmp_path / "doubled.img", data[:middle] + data[middle - 4096 :])


def test_other_content_is_quoted(tmp_path):
    assert_refused(tmp_path / "page.jpg", b"<html>404</html>", "<html>404")
    assert_refused(tmp_path / "script.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no valid header")


def test_pixels_with_no_known_range_are_refused(encode, tmp_path):
    assert_refused(tmp_path / "depth.tiff", encode(np.ones((4, 4), np.float32), "TIFF"), "scale it yourself")


def test_a_missing_file_and_a_wrong_argument_keep_their_types(tmp_path, photo):
    for source in (tmp_path / "gone.jpg", "memory://gone.jpg"):
        with pytest.raises(FileNotFoundError, match="gone"):
            fi.decode(source)
    with pytest.raises(TypeError, match="not ndarray"):
        fi.decode(photo)


def test_an_error_leaves_out_the_signature_of_a_url():
    fsspec.filesystem("memory").pipe("/signed.jpg?token=secret", b"no image")
    with pytest.raises(DataError, match=r"decode memory://signed\.jpg: "):
        fi.decode("memory://signed.jpg?token=secret")


@pytest.mark.parametrize("kind", KINDS)
def test_the_pixel_limit_is_exact(photo, encode, kind):
    data = encode(photo[:30, :40], kind)
    assert fi.decode(data, max_pixels=1200).shape == (30, 40, 3)
    with pytest.raises(DataError, match=r"40 pixels wide and 30 high.*max_pixels"):
        fi.resize(data, (8, 8), max_pixels=1199)


def test_a_thin_strip_is_not_blown_up(encode):
    with pytest.raises(DataError, match="limit"):
        fi.resize(encode(np.zeros((1, 60_000), np.uint8), "PNG"), 256)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_huge_images_are_refused_under_a_memory_cap(photo, encode, tmp_path):
    for side in (9_000, 12_000, 60_000):
        for progressive in (False, True):
            data = bytearray(encode(photo[:8, :8], progressive=progressive))
            struct.pack_into(">HH", data, data.index(b"\xff\xc2" if progressive else b"\xff\xc0") + 5, side, side)
            (tmp_path / f"{side}-{progressive}.jpg").write_bytes(data)
        data = bytearray(encode(photo[:8, :8], "PNG"))
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        (tmp_path / f"{side}.png").write_bytes(data)
    with open(tmp_path / "whole.ppm", "wb") as file:
        file.truncate(file.write(b"P6 20000 20000 255\n") + 3 * 20_000**2)
    script = """
import os, resource, psutil, feedline.image
cap = psutil.Process().memory_info().vms + (50 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in os.listdir():
    try:
        feedline.image.decode(name)
    except feedline.errors.DataError as error:
        print(name in str(error) and "max_pixels" in str(error))
"""
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path, timeout=60)
    assert output.split() == [b"True"] * 10


EDITS = st.lists(st.tuples(st.integers(0, 800), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(edits=EDITS, orientation=st.sampled_from([None, 6]))
def test_a_mutated_file_gives_pixels_or_a_data_error(photo, encode, kind, edits, orientation):
    data = bytearray(encode(photo[200:240, :33], kind, orientation))
    for offset, removed, added in edits:
        data[offset : offset + removed] = added
    try:
        pixels = fi.resize(data, (4, 5), max_pixels=100_000)
    except DataError as error:
        assert f"{len(data):,} bytes" in str(error)
    else:
        assert (pixels.shape, pixels.dtype) == ((4, 5, 3), np.uint8)


SEGMENTS = st.builds(
    lambda padding, code, body: padding + bytes([0xFF, code]) + struct.pack(">H", len(body) + 2) + body,
    st.sampled_from([b"", b"", b"\xff"]),
    st.sampled_from([0xE1, 0xE3, 0xEF, 0xFE]),
    st.binary(max_size=8) | st.sampled_from([b"\xff\xda", b"\xff\xe1"]),
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(segments=st.lists(SEGMENTS, max_size=4), orientation=st.sampled_from([None, 6]))
def test_the_header_walk_never_misses_an_orientation(photo, encode, segments, orientation):
    data = encode(photo[:8, :16], orientation=orientation)
    data = data[:2] + b"".join(segments) + data[2:]
    assert Image.open(io.BytesIO(data)).getexif().get(0x0112) == orientation
    assert fi.decode(data).shape == ((16, 8, 3) if orientation else (8, 16, 3))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(SEGMENTS | st.binary(max_size=4) | st.just(b"\xff\xe0\0\0")).map(b"".join))
def test_the_header_walk_ends_on_any_bytes(tail):
    assert not jpeg.has_plain_header(b"\xff\xd8" + tail) or b"\xff\xda" in tail
