"""The training loop's stand-in, the same for every contender."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

PAGE_BYTES = 4096


def leaves(batch: Any) -> Iterator[Any]:
    """The arrays and tensors of a batch. Strings are left out: making them has already read them."""
    if isinstance(batch, tuple | list):
        if batch and not isinstance(batch[0], str | bytes):
            for child in batch:
                yield from leaves(child)
    elif hasattr(batch, "shape"):
        yield batch
    elif isinstance(batch, Mapping):
        for child in batch.values():
            yield from leaves(child)
    else:
        raise TypeError(f"the consumer can't read a {type(batch).__name__}; give arrays in tuples, lists or mappings")


def read_every_page(batch: Any) -> None:
    """Makes a loader that only maps memory pay for its page faults."""
    for leaf in leaves(batch):
        array = np.asarray(leaf)
        array.ravel("K")[:: max(1, PAGE_BYTES // array.itemsize)].tobytes()


def consume_epoch(batches: Iterable[Any], ids: Callable[[Any], Any], expected_counts: np.ndarray) -> int:
    """Reads one epoch, checks that each sample came as often as it should, and gives the number of samples."""
    seen = []
    for batch in batches:
        read_every_page(batch)
        seen.append(np.asarray(ids(batch)).flatten())  # A copy: a view would keep the loader's buffer.
    arrived = np.concatenate(seen)
    if not np.array_equal(np.bincount(arrived), expected_counts):
        raise ValueError(f"wrong samples: {len(arrived)} came, {expected_counts.sum()} expected, each once")
    return len(arrived)
