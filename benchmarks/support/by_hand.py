"""Each operator as people write it in an IterableDataset: every worker regroups its own share, in no fixed order."""

import bisect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.support.batching import collate, padded
from benchmarks.support.datasets import Rows, halves, jitter, standardise

BATCH, WINDOW, ROW = 128, 10_000, 2048
BOUNDARIES = [64, 128, 256]


def _shuffled(data: Rows, worker: int, workers: int) -> Iterator[Any]:
    return (data[index] for index in np.random.permutation(np.arange(worker, len(data), workers)).tolist())


def _batches(samples: Iterable[Any], size: int = BATCH, join: Callable[..., Any] = collate) -> Iterator[Any]:
    remaining = iter(samples)
    while batch := list(itertools.islice(remaining, size)):
        yield join(batch)


def shuffled(data: Rows, *share: int) -> Iterator[Any]:
    return _batches(_shuffled(data, *share))


def random_map(data: Rows, *share: int) -> Iterator[Any]:
    rng = np.random.default_rng()
    return _batches(jitter(sample, rng) for sample in _shuffled(data, *share))


def batch_map(data: Rows, *share: int) -> Iterator[Any]:
    return map(standardise, shuffled(data, *share))


def flat_map(data: Rows, *share: int) -> Iterator[Any]:
    return _batches(half for sample in _shuffled(data, *share) for half in halves(sample))


def _read(data: Rows, worker: int, workers: int) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(data.read_shard, range(worker, data.SHARDS, workers)))


def stream(data: Rows, *share: int) -> Iterator[Any]:
    return _batches(_read(data, *share))


def window(data: Rows, *share: int) -> Iterator[Any]:
    def mixed(samples: Iterator[Any]) -> Iterator[Any]:
        held = list(itertools.islice(samples, WINDOW))
        for sample in samples:
            slot = random.randrange(len(held))
            yield held[slot]
            held[slot] = sample
        yield from random.sample(held, len(held))

    return _batches(mixed(_read(data, *share)))


def bucket(data: Rows, *share: int) -> Iterator[Any]:
    buckets: list[list[Any]] = [[] for _ in range(len(BOUNDARIES) + 1)]
    for sample in _shuffled(data, *share):
        members = buckets[bisect.bisect_right(BOUNDARIES, len(sample[0]))]
        members.append(sample)
        if len(members) == BATCH:
            yield padded(members)
            members.clear()
    yield from map(padded, filter(None, buckets))


def pack(data: Rows, *share: int) -> Iterator[Any]:
    return packed(_shuffled(data, *share))


def packed(documents: Iterable[np.ndarray]) -> Iterator[Any]:
    """Batches of eight rows. No document is longer than a row."""

    def rows() -> Iterator[dict[str, np.ndarray]]:
        row, used, segment = None, ROW, 0
        for tokens in documents:
            if used + len(tokens) > ROW:
                yield from [row] if row else ()
                row = {name: np.zeros(ROW, np.int32) for name in ("tokens", "segment_ids", "positions")}
                used = segment = 0
            span, used, segment = slice(used, used + len(tokens)), used + len(tokens), segment + 1
            row["tokens"][span], row["segment_ids"][span], row["positions"][span] = (
                tokens,
                segment,
                steps[: len(tokens)],
            )
        yield row

    steps = np.arange(ROW, dtype=np.int32)
    return _batches(rows(), 8)
