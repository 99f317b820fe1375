"""Batches as the `tf.data.Dataset` that Keras 3 reads on its TensorFlow backend."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from feedline.errors import private
from feedline.keras.batches import Batches
from feedline.tf_data import bridge, specs

_MANY_BATCHES, _SMALL_BYTES = 64, 128 << 10


def as_dataset(batches: Callable[[], Iterator[Any]], peeked: list[Any], source: Batches) -> Any:
    utilities = sys.modules.get("keras.src.trainers.data_adapters.data_adapter_utils")
    get_tensor_spec = private(utilities, "get_tensor_spec", "keras")
    signature = specs.widen(get_tensor_spec(tree.map_structure(_with_text_dtype, peeked)), source.reader.pipeline)
    if (source.num_batches or _MANY_BATCHES) >= _MANY_BATCHES and _is_small(peeked[0]):
        dataset = _in_chunks(batches, signature)
    else:
        dataset = bridge.from_generator(batches, signature)
    options = tf.data.Options()
    # Keras makes two iterators in each epoch, and tuning or rewriting this dataset only makes that slower.
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    dataset = dataset.prefetch(2).with_options(options)
    return bridge.sharded_once(dataset, source.reader.pipeline)


def _with_text_dtype(leaf: Any) -> Any:
    """Keras knows none of NumPy's dtypes for text."""
    return tf.zeros(leaf.shape, tf.string) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU" else leaf


def _is_small(batch: Any) -> bool:
    leaves = tree.flatten(batch)
    plain = all(type(leaf) is np.ndarray and leaf.dtype.kind not in "OSU" for leaf in leaves)
    return plain and sum(leaf.nbytes for leaf in leaves) < _SMALL_BYTES


def _in_chunks(batches: Callable[[], Iterator[Any]], signature: Any) -> Any:
    def chunks() -> Iterator[bridge.Row]:
        return bridge.chunks(tuple(map(np.asarray, tree.flatten(batch))) for batch in batches())

    def pack(*leaves: Any) -> Any:
        return tree.pack_sequence_as(signature, leaves)

    rows = bridge.from_rows(chunks, tree.flatten(signature), in_chunks=True)
    return rows.map(tf.autograph.experimental.do_not_convert(pack))
