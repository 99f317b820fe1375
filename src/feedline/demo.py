"""`python -m feedline.demo [FOLDER]`: feedline races a plain loop at decoding and cropping photographs.

Both call the same two functions, which use Pillow. feedline runs them in worker processes, so the most that it can gain
is the number of cores. Its first epoch also starts the workers.
"""

import argparse
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import feedline as fl
from feedline.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

SIZE, BATCH_SIZE, EPOCHS = 224, 32, 3


def photographs(folder: Path | None) -> list[Path]:
    """The JPEGs under a folder; by default the two that scikit-learn ships, many times over."""
    if folder is None:
        return sorted((Path(require("sklearn", "demo").__path__[0]) / "datasets" / "images").glob("*.jpg")) * 256
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    return [path for path in paths if not path.name.startswith(".")]


def decode(path: Path) -> "Image":
    from PIL import Image

    return Image.open(path).convert("RGB")


def random_crop(image: "Image", rng: np.random.Generator) -> NDArray[np.uint8]:
    """A random square of the image, resized."""
    side = max(1, int(min(image.size) * rng.uniform(0.6, 1)))
    left, top = int(rng.integers(image.width - side + 1)), int(rng.integers(image.height - side + 1))
    return np.asarray(image.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))


def plain_loop(paths: list[Path], rng: np.random.Generator) -> Iterator[NDArray[np.uint8]]:
    """One shuffled epoch, with no loader."""
    order = rng.permutation(len(paths))
    for start in range(0, len(order), BATCH_SIZE):
        yield np.stack([random_crop(decode(paths[index]), rng) for index in order[start : start + BATCH_SIZE]])


def images_a_second(batches: Iterable[NDArray[np.uint8]]) -> float:
    began = time.perf_counter()
    count = sum(len(batch) for batch in batches)
    return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of JPEG photographs")
    folder = parser.parse_args().folder
    if not (paths := photographs(folder)):
        parser.error(f"there is no .jpg or .jpeg file under {folder}")
    require("PIL.Image", "demo")
    print(f"{len(paths):,} photographs, cropped to {SIZE}x{SIZE} in batches of {BATCH_SIZE}. Images a second:")
    pipeline = fl.source(paths).shuffle().map(decode).random_map(random_crop).batch(BATCH_SIZE)
    rng = np.random.default_rng(0)
    with fl.Loader(pipeline, seed=0) as loader:
        for epoch in range(1, EPOCHS + 1):
            plain = images_a_second(plain_loop(paths, rng))
            ours = images_a_second(loader)
            print(f"epoch {epoch}: plain loop {plain:,.0f}, feedline {ours:,.0f} ({ours / plain:.1f}x)", flush=True)


if __name__ == "__main__":
    main()
