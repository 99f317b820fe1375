"""Real photographs with no download: the two that scikit-learn ships, cut again in different places."""

import importlib.util
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.datasets import Sized
from benchmarks.support.storage import kept


def jpegs(count: int, width: int = 500, height: int = 375) -> list[bytes]:
    folder = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"
    originals = [Image.open(path) for path in sorted(folder.glob("*.jpg"))]
    rng = random.Random(0)
    files = [io.BytesIO() for _ in range(count)]
    for number, file in enumerate(files):
        original = originals[number % len(originals)]
        left, top = rng.randint(0, original.width - width), rng.randint(0, original.height - height)
        original.crop((left, top, left + width, top + height)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


def jpeg_files() -> list[str]:
    """Even ones are of the bluer photograph."""
    paths = [f"jpegs/{number}.jpg" for number in range(32)]
    return [kept(path, lambda path, data=data: Path(path).write_bytes(data)) for path, data in zip(paths, jpegs(32))]


class Photographs(Sized):
    """Pillow's decode, a random square crop, and a resize to 224x224."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.files = jpegs(32)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)]))
        side = random.randint(256, image.height)
        left, top = random.randint(0, image.width - side), random.randint(0, image.height - side)
        crop = image.crop((left, top, left + side, top + side))
        return np.asarray(crop.resize((224, 224), Image.Resampling.BILINEAR)), index
