"""The CPU time of `pipeline.write`, as a multiple of that of a plain pyarrow loop which writes the same columns.

Both run in one process, so the figure is what feedline adds to each sample. More workers divide the wall time.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Probe

NOISE = np.random.default_rng(0).integers(50_000, size=1 << 20, dtype=np.int32)
PIXELS = NOISE.astype(np.uint8)


def tokens(i: int) -> dict[str, Any]:
    return {"id": i, "tokens": NOISE[i : i + 256 + i % 512].copy()}


def image(i: int) -> dict[str, Any]:
    return {"label": i, "image": PIXELS[i : i + 128 * 128 * 3].reshape(128, 128, 3).copy()}


def small_row(i: int) -> dict[str, Any]:
    return {"id": i, "score": i / 7, "name": f"row {i}"}


def with_pyarrow(make: Callable[[int], dict[str, Any]], count: int, size: int, folder: str) -> None:
    import pyarrow
    import pyarrow.parquet

    for start in range(0, count, size):
        rows = [make(i) for i in range(start, min(start + size, count))]
        if make is image:
            rows = [{**row, "image": row["image"].tobytes(), "image.shape": row["image"].shape} for row in rows]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), os.path.join(folder, f"{start}.parquet"))


def with_feedline(make: Callable[[int], dict[str, Any]], count: int, size: int, folder: str) -> None:
    import feedline as fl

    fl.source(range(count)).map(make).write(folder, shard_size=size, workers=0, progress=False)


def ratio(make: Callable[[int], dict[str, Any]], count: int, size: int) -> float:
    def seconds(write: Callable[..., None], count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            write(make, count, size, folder)
            return time.process_time() - began

    for write in with_feedline, with_pyarrow:
        seconds(write, 10)  # which imports all that it needs
    return seconds(with_feedline, count) / seconds(with_pyarrow, count)


PROBES = [
    Probe("tokens", "40,000 sequences of 256 to 767 tokens", partial(ratio, tokens, 40_000, 10_000), "x"),
    Probe("images", "4,000 images of 128 x 128 pixels", partial(ratio, image, 4000, 1000), "x"),
    Probe("rows", "400,000 rows of three Python values", partial(ratio, small_row, 400_000, 100_000), "x"),
]
