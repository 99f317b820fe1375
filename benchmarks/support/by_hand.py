"""Packing as people write it in an IterableDataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.support.batching import collate

BATCH, ROW = 128, 2048


def _batches(samples: Iterable[Any], size: int = BATCH, join: Callable[..., Any] = collate) -> Iterator[Any]:
    remaining = iter(samples)
    while batch := list(itertools.islice(remaining, size)):
        yield join(batch)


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
