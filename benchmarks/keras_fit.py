"""`model.fit` of a tiny model, which counts the samples that it sees. The backend is JAX, or KERAS_BACKEND."""

import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import CORES, Contender, Target, Workload, grid
from benchmarks.peers.images import crops_with_pillow, tfdata_crops
from benchmarks.support.datasets import Files, Rows

os.environ.setdefault("KERAS_BACKEND", "jax")


class Pictures(Rows):
    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.features[index] / np.float32(255), index


def py_dataset(data: Any, batch_size: int, **pool: Any) -> Any:
    """Its class is local, so it travels as one in a script does."""
    import keras

    class Dataset(keras.utils.PyDataset):
        def __init__(self) -> None:
            super().__init__(**pool)
            self.order = np.random.permutation(len(data))  # `fit` shuffles the batches

        def __len__(self) -> int:
            return len(data) // batch_size

        def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
            rows = self.order[index * batch_size : (index + 1) * batch_size]
            return np.stack([data[row][0] for row in rows]), rows.astype(np.int32)

    return Dataset()


def fitting(data: Any, batches: Any, epochs: int, exact: bool = True) -> Iterable[Any]:
    """A pass is one call of `fit`. It gives the ids that the model has counted, or if not `exact`, as many."""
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

    class Fits:
        first_arrival = 0.0

        def __iter__(self) -> Iterator[Any]:
            metric.counts.assign(np.zeros(len(data), np.int32))
            watch = [] if self.first_arrival else [keras.callbacks.LambdaCallback(on_train_batch_begin=self.note)]
            model.fit(batches, epochs=epochs, verbose=0, callbacks=watch)
            counts = metric.counts.numpy()
            yield (np.repeat(np.arange(len(data)), counts if exact else counts.sum() // len(data)),)

        def note(self, step: int, logs: Any) -> None:
            self.first_arrival = self.first_arrival or time.perf_counter()

    return Fits()


def stock(batch_size: int, epochs: int, data: Any, threads: int = 1, processes: int = 0) -> Iterable[Any]:
    pool = {"workers": processes or threads, "use_multiprocessing": processes > 0}
    # With a pool, `fit` on JAX trains on what its first look at the data left in the queue, so some batches come twice
    # and others never. That costs no time, so the peer is timed all the same.
    return fitting(data, py_dataset(data, batch_size, **pool), epochs, exact=False)


def wrapped(batch_size: int, epochs: int, data: Any) -> Iterable[Any]:
    import feedline.keras

    return fitting(data, feedline.keras.dataset(py_dataset(data, batch_size)), epochs)


def recipe_with_feedline(files: Files) -> Iterable[Any]:
    import feedline as fl
    import feedline.keras

    batches = feedline.keras.dataset(recipes.pipeline(fl, files, recipes.crops))
    return fitting(files.through(crops_with_pillow()), batches, 1)


def recipe_with_pillow(files: Files, **pool: int) -> Iterable[Any]:
    return stock(files.batch_size, 1, files.through(crops_with_pillow()), **pool)


def recipe_with_tfdata(files: Files, calls: int) -> Iterable[Any]:
    return fitting(files.through(crops_with_pillow()), tfdata_crops(files, calls, epochs=1), 1)


POOLS = {"best": grid(threads=[2 * CORES]), "search": grid(threads=[1, CORES, 2 * CORES]) + grid(processes=[CORES])}

WORKLOADS = [
    Workload(
        "photographs",
        "500x375 JPEG: anti-aliased crop and flip, batch 32",
        recipes.photographs,
        [
            Contender("feedline", recipe_with_feedline, "feedline", ["keras"]),
            Contender("PyDataset", recipe_with_pillow, imports=["keras"], **POOLS),
            Contender("tf.data", recipe_with_tfdata, imports=["keras", "tensorflow"], best=grid(calls=[2 * CORES])),
        ],
        [Target(2)],
        unit="images",
    ),
    Workload(
        "large",
        "One PyDataset, wrapped and not: 224x224x3 bytes to floats, batch 64, two epochs a call",
        partial(Pictures, 768, 224, 224, 3, dtype=np.uint8),
        [
            Contender("feedline", partial(wrapped, 64, 2), "feedline", ["keras"]),
            Contender("PyDataset", partial(stock, 64, 2), imports=["keras"], **POOLS),
        ],
        [Target(2)],
        expected=lambda data: np.tile(np.arange(len(data)), 2),
        unit="images",
    ),
]
