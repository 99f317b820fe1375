"""Shuffling and batching by hand. Every peer is fastest with one call for each batch, and this is that call."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Epochs

Fetch = Callable[[Any, np.ndarray], Any]


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, tuple):
        return tuple(collate(column) for column in zip(*samples))
    if isinstance(first, dict):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    # np.array is quicker than np.stack on small samples, and as quick on large ones.
    return list(samples) if isinstance(first, str | bytes) else np.array(samples)


def fetch_samples(data: Any, indices: np.ndarray) -> Any:
    return collate([data[index] for index in indices.tolist()])


@functools.lru_cache(maxsize=4)
def _permutation(length: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(length)


class Batches:
    """The batches of one shuffled epoch after another, by step number. Iterating over it is the plain loop."""

    def __init__(self, data: Any, batch_size: int, fetch: Fetch) -> None:
        self.data, self.batch_size, self.fetch = data, batch_size, fetch
        self.per_epoch = math.ceil(len(data) / batch_size)
        self._next_step = 0

    def next_epoch(self) -> range:
        first, self._next_step = self._next_step, self._next_step + self.per_epoch
        return range(first, self._next_step)

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(int(step), self.per_epoch)
        return _permutation(len(self.data), epoch)[position * self.batch_size : (position + 1) * self.batch_size]

    def __getitem__(self, step: int) -> Any:
        return self.fetch(self.data, self.indices(step))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self.next_epoch())

    def cut_into_epochs(self, endless: Iterable[Any]) -> Epochs:
        iterator = iter(endless)
        return Epochs(lambda: itertools.islice(iterator, self.per_epoch))
