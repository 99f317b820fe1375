"""A Keras PyDataset, driven as `fit` drives it: through Keras's own adapter and enqueuer."""

import os
from collections.abc import Iterator
from typing import Any

# The enqueuer is the same on every backend, and this one neither converts batches nor imports TensorFlow.
os.environ["KERAS_BACKEND"] = "numpy"

import keras
from keras.src.trainers.data_adapters import get_data_adapter

from benchmarks.harness import Epochs
from benchmarks.support.batching import Batches


class Dataset(keras.utils.PyDataset):
    def __init__(self, batches: Batches, **pool: Any) -> None:
        super().__init__(**pool)
        self.batches = batches

    def on_epoch_begin(self) -> None:
        self.steps = self.batches.next_epoch()

    def __len__(self) -> int:
        return self.batches.per_epoch

    def __getitem__(self, index: int) -> Any:
        return self.batches[self.steps[index]]


def build(batches: Batches, *, queue: int, threads: int = 0, processes: int = 0) -> Epochs:
    dataset = Dataset(batches, workers=processes or threads, use_multiprocessing=processes > 0, max_queue_size=queue)
    adapter = get_data_adapter(dataset)

    def one_epoch() -> Iterator[Any]:
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()

    return Epochs(one_epoch)
