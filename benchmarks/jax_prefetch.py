"""`feedline.jax.prefetch` beside a loop that calls `jax.device_put` on each batch of the same loader."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Epochs, Target, Workload
from benchmarks.support.datasets import Rows


def loader(data: Rows, batch_size: int, leaves: int) -> Any:
    import feedline as fl

    columns = {f"x{number}": data.features for number in range(leaves)}
    return fl.Loader(fl.arrays(columns, np.arange(len(data))).shuffle().batch(batch_size), seed=0)


def training(batches: Any) -> Epochs:
    """A jitted step reads each batch. A pass gives the ids once the last step is done."""
    import jax

    step = jax.jit(lambda total, features: total + sum(leaf.sum() for leaf in features.values()))

    def one_epoch() -> Any:
        total, ids = jax.numpy.float32(0), []
        for features, labels in batches:
            total = step(total, features)
            ids.append(labels)
        total.block_until_ready()
        yield (np.concatenate(ids),)

    return Epochs(one_epoch)


def prefetched(batch_size: int, leaves: int, data: Rows) -> Epochs:
    import feedline.jax

    return training(feedline.jax.prefetch(loader(data, batch_size, leaves)))


def put_by_hand(batch_size: int, leaves: int, data: Rows) -> Epochs:
    import jax

    batches = loader(data, batch_size, leaves)
    return training(Epochs(lambda: map(jax.device_put, batches)))


def workload(name: str, title: str, data: Any, batch_size: int, leaves: int = 1) -> Workload:
    contenders = [
        Contender("feedline", partial(prefetched, batch_size, leaves), "feedline", ["jax"]),
        Contender("device_put", partial(put_by_hand, batch_size, leaves), imports=["jax"]),
    ]
    return Workload(name, title, data, contenders, [Target(1)])


WORKLOADS = [
    workload("small", "32 floats and a label, batch 32", partial(Rows, 32_000, 32), 32),
    workload("leaves", "20 leaves of 32 floats, batch 32", partial(Rows, 8000, 32), 32, leaves=20),
    workload("large", "224x224x3 floats, batch 32", partial(Rows, 512, 224, 224, 3), 32),
]
