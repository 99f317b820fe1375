"""`python -m feedline.demo [FOLDER]`: photographs decoded and augmented by a lambda in worker processes."""

import argparse
import time
from pathlib import Path

import numpy as np

import feedline as fl
from feedline.errors import require

SIZE = 224


def photographs(folder: Path | None) -> list[Path]:
    """The JPEGs under a folder; by default the two that scikit-learn ships, many times over."""
    if folder is None:
        return sorted((Path(require("sklearn", "demo").__path__[0]) / "datasets" / "images").glob("*.jpg")) * 256
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    return [path for path in paths if not path.name.startswith(".")]


def random_square(size: tuple[int, int], rng: np.random.Generator) -> tuple[int, int, int, int]:
    width, height = size
    side = max(1, int(min(width, height) * rng.uniform(0.6, 1)))
    left, top = int(rng.integers(width - side + 1)), int(rng.integers(height - side + 1))
    return left, top, left + side, top + side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of JPEG photographs")
    folder = parser.parse_args().folder
    if not (paths := photographs(folder)):
        parser.error(f"there is no .jpg or .jpeg file under {folder}")
    pillow = require("PIL.Image", "demo")
    pipeline = (
        fl.source(paths)
        .shuffle()
        .map(lambda path: pillow.open(path).convert("RGB"))
        .random_map(lambda image, rng: np.asarray(image.resize((SIZE, SIZE), box=random_square(image.size, rng))))
        .batch(32)
    )
    with fl.Loader(pipeline, seed=0) as loader:
        for epoch in range(3):
            began = time.perf_counter()
            shapes = [images.shape for images in loader]
            count = sum(shape[0] for shape in shapes)
            rate = count / (time.perf_counter() - began)
            print(f"epoch {epoch}: {count} images in batches of {shapes[0]}, {rate:,.0f} images a second")


if __name__ == "__main__":
    main()
