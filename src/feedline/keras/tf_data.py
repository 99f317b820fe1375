"""Batches as the `tf.data.Dataset` that Keras 3 reads on its TensorFlow backend."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree
from keras.src.trainers.data_adapters.data_adapter_utils import get_tensor_spec

from feedline.keras.batches import Batches
from feedline.tensorflow import bridge, specs

_MANY_BATCHES, _SMALL_BYTES = 64, 128 << 10


def as_dataset(batches: Callable[[], Iterator[Any]], peeked: list[Any], source: Batches, may_read_ahead: bool) -> Any:
    signature = specs.widen(get_tensor_spec(peeked), source.reader.pipeline)
    if may_read_ahead and (source.num_batches or _MANY_BATCHES) >= _MANY_BATCHES and _is_small(peeked[0]):
        dataset = _in_chunks(batches, signature)
    else:
        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    options = tf.data.Options()
    # Keras makes two iterators in each epoch, and tuning or rewriting this dataset only makes that slower.
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return (dataset.prefetch(2) if may_read_ahead else dataset).with_options(options)


def _is_small(batch: Any) -> bool:
    leaves = tree.flatten(batch)
    return all(type(leaf) is np.ndarray for leaf in leaves) and sum(leaf.nbytes for leaf in leaves) < _SMALL_BYTES


def _in_chunks(batches: Callable[[], Iterator[Any]], signature: Any) -> Any:
    def chunks() -> Iterator[bridge.Row]:
        return bridge.chunks(tuple(map(np.asarray, tree.flatten(batch))) for batch in batches())

    def pack(*leaves: Any) -> Any:
        return tree.pack_sequence_as(signature, leaves)

    rows = bridge.from_rows(chunks, tree.flatten(signature), in_chunks=True)
    return rows.map(tf.autograph.experimental.do_not_convert(pack))
