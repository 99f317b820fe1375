"""`model.fit` of a tiny model on one PyDataset, wrapped and not. KERAS_BACKEND chooses the backend."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Epochs, Probe, Target, Workload, grid
from benchmarks.support.datasets import Rows, Texts


class Pictures(Rows):
    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.features[index] / np.float32(255), index


def py_dataset(data: Any, batch_size: int, **pool: Any) -> Any:
    """Its class is local, so it travels as one in a script does."""
    import keras

    class Dataset(keras.utils.PyDataset):
        def __init__(self) -> None:
            super().__init__(**pool)
            self.order = np.arange(len(data))

        def __len__(self) -> int:
            return len(data) // batch_size

        def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
            rows = self.order[index * batch_size : (index + 1) * batch_size]
            return np.stack([data[row][0] for row in rows]), rows.astype(np.int32)

        def on_epoch_end(self) -> None:
            np.random.shuffle(self.order)

    return Dataset()


def fitting(data: Any, batches: Any, epochs: int) -> Epochs:
    """A pass is one call of `fit`. It gives the ids that the model has counted."""
    import keras
    from keras import ops

    class Counts(keras.metrics.Metric):
        def __init__(self) -> None:
            super().__init__()
            self.counts = self.add_variable([len(data)], "zeros", "int32")

        def update_state(self, ids: Any, predictions: Any, sample_weight: Any = None) -> None:
            ids = ops.cast(ops.reshape(ids, [-1]), "int32")
            self.counts.assign_add(ops.segment_sum(ops.ones_like(ids), ids, len(data)))

        def result(self) -> Any:
            return self.counts[0]

        def reset_state(self) -> None:
            """It counts through all the epochs of a call."""

    example = data[0][0]
    inputs = keras.Input(example.shape, dtype=example.dtype.name)
    corner = inputs[(slice(None), *[slice(4)] * example.ndim)]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Flatten()(corner)))
    model.compile(keras.optimizers.SGD(1e-12), "mae", metrics=[metric := Counts()])

    def one_fit() -> Any:
        metric.counts.assign(np.zeros(len(data), np.int32))
        model.fit(batches, epochs=epochs, verbose=0)
        yield (np.repeat(np.arange(len(data)), metric.counts.numpy()),)

    return Epochs(one_fit)


def stock(batch_size: int, epochs: int, data: Any, threads: int = 1, processes: int = 0) -> Epochs:
    pool = {"workers": processes or threads, "use_multiprocessing": processes > 0}
    return fitting(data, py_dataset(data, batch_size, **pool), epochs)


def wrapped(batch_size: int, epochs: int, data: Any) -> Epochs:
    import feedline.keras

    return fitting(data, feedline.keras.dataset(py_dataset(data, batch_size)), epochs)


def piped(batch_size: int, epochs: int, data: Any) -> Epochs:
    import feedline as fl
    import feedline.keras

    return fitting(data, feedline.keras.dataset(fl.source(data).shuffle().batch(batch_size)), epochs)


def workload(name: str, title: str, data: Any, batch_size: int, epochs: int, ratio: float) -> Workload:
    usual = [{"threads": 1}, {"threads": CORES}]
    every = grid(threads=[1, CORES, 2 * CORES]) + grid(processes=[1, CORES, 2 * CORES])
    contenders = [
        Contender("feedline", partial(wrapped, batch_size, epochs), "feedline", ["keras"]),
        Contender("pipeline", partial(piped, batch_size, epochs), "feedline", ["keras"]),
        Contender("PyDataset", partial(stock, batch_size, epochs), imports=["keras"], best=usual, search=every),
    ]
    targets = [Target(ratio), Target(ratio, contender="pipeline")]
    return Workload(name, title, data, contenders, targets, expected=lambda data: np.tile(np.arange(len(data)), epochs))


WORKLOADS = [
    workload(
        "large", "224x224x3 bytes to floats, batch 64", partial(Pictures, 768, 224, 224, 3, dtype=np.uint8), 64, 2, 2
    ),
    workload("short", "Epochs of six batches of 32, tokenising", partial(Texts, 6 * 32), 32, 10, 2),
    workload("small", "32 floats, batch 32", partial(Rows, 8000, 32), 32, 2, 1),
]


def first_batch(wrap: bool, **pool: Any) -> float:
    """Through Keras's own iterator, with Keras already imported."""
    import time

    from keras.src.trainers.epoch_iterator import EpochIterator

    batches = py_dataset(Rows(16_000, 32), 32, **pool)
    began = time.perf_counter()
    if wrap:
        import feedline.keras

        batches = feedline.keras.dataset(batches)
    epoch = iter(EpochIterator(batches))
    next(epoch)
    seconds = time.perf_counter() - began
    epoch.reset()
    return seconds


PROBES = [
    Probe("first", "First batch of a wrapped PyDataset", partial(first_batch, True), "s", 1),
    Probe("first_threads", "First batch of the PyDataset on threads", partial(first_batch, False, workers=2), "s", 1),
    Probe(
        "first_forks",
        "First batch of the PyDataset in forked processes",
        partial(first_batch, False, workers=2, use_multiprocessing=True),
        "s",
        1,
    ),
]
