import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image


@pytest.fixture(scope="session")
def photo():
    """A detailed photograph whose sides no JPEG block size divides."""
    pixels = np.array(load_sample_image("china.jpg")[:421, :635])
    pixels.flags.writeable = False
    return pixels


@pytest.fixture(scope="session")
def encode():
    def encode(image, kind="JPEG", orientation=None, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        if orientation is not None:
            options["exif"] = Image.Exif()
            options["exif"][0x0112] = orientation
        file = io.BytesIO()
        image.save(file, kind, **options)
        return file.getvalue()

    return encode


@pytest.fixture(scope="session")
def distance():
    def distance(actual, expected):
        expected = np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        return np.abs(actual.astype(float) - expected)

    return distance
