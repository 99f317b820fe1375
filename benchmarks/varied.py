"""The engine suite's kinds of work with other sizes, dtypes and nesting, beside the plain loop and tuned peers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import BEST_PEER, CORES, Contender, Target, Workload, grid
from benchmarks.peers import by_hand, peer, plain_loop
from benchmarks.support.batching import Fetch, collate, fetch_samples, padded
from benchmarks.support.datasets import (
    Blobs,
    Captions,
    Columns,
    Counting,
    Lines,
    Nested,
    Ragged,
    Records,
    Rows,
    Scaled,
    Tensors,
    Texts,
    take,
    wanted,
)
from benchmarks.support.ours import Describe, feedline, shuffled_arrays, shuffled_source

STREAM_BATCH = 32


def fetch_padded(data: Ragged, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return padded([data[index] for index in indices.tolist()])


def fetch_tensors(data: Tensors, indices: np.ndarray) -> Any:
    from torch.utils.data import default_collate

    return default_collate([data[index] for index in indices.tolist()])


def fetch_filtered(data: Rows, indices: np.ndarray) -> Any:
    """Leaves the batch short, which spares the peers the regrouping that feedline does."""
    return collate([sample for index in indices.tolist() if wanted(sample := data[index])])


def encoded_batches(data: Lines, worker: int, workers: int) -> Iterator[Any]:
    """The usual IterableDataset: every worker reads the whole stream and keeps its own share."""
    lines = (line for line in data.read() if line[1] % workers == worker)
    while batch := [data.encode(line) for _, line in zip(range(STREAM_BATCH), lines)]:
        yield collate(batch)


def varied(
    name: str,
    title: str,
    data: Callable[[], Any],
    batch_size: int,
    *,
    pipeline: Describe | None = None,
    fetch: Fetch = fetch_samples,
    over: str = BEST_PEER,
    more: Iterable[Contender] = (),
    **options: Any,
) -> Workload:
    also = grid(collate=["default"], workers=[CORES], prefetch=[2]) if fetch is fetch_samples else ()
    contenders = [
        feedline(pipeline or shuffled_source(batch_size)),
        plain_loop(batch_size, fetch),
        peer("torch", batch_size, BEST.get(name, grid(collate=["numpy"], workers=[CORES], prefetch=[8])), fetch, also),
        peer("grain", batch_size, grid(threads=[1], prefetch=[16]), fetch),
        *more,
    ]
    return Workload(name, f"{title}, batch {batch_size}", data, contenders, [Target(1, over)], **options)


# torch's winners of `--search` on two cores.
BEST = {
    "nested": grid(collate=["numpy"], workers=[CORES + 1], prefetch=[2]),
    "uint8": grid(collate=["to tensors"], workers=[CORES + 1], prefetch=[2]),
    "strings": grid(collate=["numpy"], workers=[CORES + 1], prefetch=[2]),
    "ragged": grid(collate=["numpy"], workers=[CORES], prefetch=[8]),
    "tensors": grid(collate=["numpy"], workers=[CORES], prefetch=[8]),
    "batch1": grid(collate=["numpy"], workers=[1], prefetch=[2]),
    "batch8": grid(collate=["default"], workers=[CORES], prefetch=[2]),
    "filter": grid(collate=["numpy"], workers=[CORES], prefetch=[8]),
    "small-arrays": grid(collate=["numpy"], workers=[1], prefetch=[2]),
}

WORKLOADS = [
    varied("nested", "Nested dict of 14 leaves", partial(Nested, 16_384, 4, 8), 128),
    varied("uint8", "128x128x3 uint8 images, one multiply", partial(Scaled, 16_384, (128, 128, 3), np.uint8), 128),
    varied("strings", "Two strings and a label", partial(Captions, 50_000, words=20), 256),
    varied(
        "ragged",
        "16 to 512 int32 tokens, padded",
        partial(Ragged, 50_000, 512, dtype=np.int32),
        64,
        pipeline=shuffled_source(64, pad=0),
        fetch=fetch_padded,
    ),
    varied(
        "tensors", "3x64x64 torch tensors, one multiply", partial(Tensors, 8192, (3, 64, 64)), 64, fetch=fetch_tensors
    ),
    varied("bytes", "2 to 8 kB of bytes", partial(Blobs, 20_000, 8000, dtype=np.uint8), 128),
    varied(
        "dicts",
        "A dataset that holds a million dicts",
        partial(Records, 1_000_000),
        256,
        more=[feedline(shuffled_source(256), name="frozen", frozen=True)],
    ),
    varied("ten-million", "Ten million pairs of numbers", partial(Counting, 10_000_000), 1024),
    Workload(
        "32-workers",
        "Tokenising on 32 workers, batch 32",
        partial(Texts, 8192),
        [
            replace(feedline(shuffled_source(32)), best=grid(workers=[32])),
            peer("torch", 32, grid(collate=["numpy"], workers=[32], prefetch=[2])),
        ],
        [Target(1)],
    ),
    varied("batch1", "256 float64s", partial(Rows, 2048, 256, dtype=np.float64), 1),
    varied("batch8", "3x224x224 floats, one multiply", partial(Scaled, 1024, (3, 224, 224)), 8),
    varied(
        "filter",
        "28x28 floats, a quarter filtered out",
        partial(Rows, 60_000, 28, 28),
        256,
        pipeline=lambda fl, data: fl.source(data).shuffle().filter(wanted).batch(256),
        fetch=fetch_filtered,
        expected=lambda data: np.flatnonzero(np.arange(len(data)) % 4),
    ),
    Workload(
        "stream",
        f"A stream of lines, then tokenising, batch {STREAM_BATCH}",
        partial(Lines, 2048),
        [
            feedline(lambda fl, data: fl.stream(data.read).map(data.encode).batch(STREAM_BATCH)),
            *by_hand(encoded_batches),
        ],
        [Target(1)],
    ),
    varied(
        "small-arrays",
        "`fl.arrays` of 8-float rows",
        partial(Columns, 500_000, 8),
        256,
        pipeline=shuffled_arrays(256),
        fetch=take,
        over="plain",
    ),
]
