"""tf.data, repeating: one `numpy_function` call for each batch, or its own gather where the data are arrays."""

import numpy as np
import tensorflow as tf

from benchmarks.harness import Epochs
from benchmarks.support.batching import Batches


def build(batches: Batches, *, parallel_calls: int | str, prefetch: int, native: bool = False) -> Epochs:
    calls = tf.data.AUTOTUNE if parallel_calls == "autotune" else parallel_calls
    dataset = _gathered(batches, calls) if native else _called(batches, calls)
    return batches.cut_into_epochs(dataset.prefetch(prefetch))


def _called(batches: Batches, calls: int) -> tf.data.Dataset:
    dtypes = [np.asarray(leaf).dtype for leaf in batches.data[0]]

    def load(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.numpy_function(batches.__getitem__, [step], dtypes))

    return tf.data.Dataset.counter().map(load, num_parallel_calls=calls)


def _gathered(batches: Batches, calls: int) -> tf.data.Dataset:
    columns = [tf.constant(column) for column in batches.data.columns]

    def epoch(_: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(tf.random.shuffle(tf.range(len(batches.data)))).rebatch(batches.batch_size)

    def gather(indices: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.gather(column, indices) for column in columns)

    return tf.data.Dataset.counter().flat_map(epoch).map(gather, num_parallel_calls=calls)
