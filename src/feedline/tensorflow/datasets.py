"""`dataset`: a pipeline as a `tf.data.Dataset`."""

import functools
from typing import Any

import tensorflow as tf

from feedline.engine import Pipeline, Reader, Reading, batchings_of, spread
from feedline.errors import DataError
from feedline.keras.wrapping import follow_fit
from feedline.tf_data import specs
from feedline.tf_data.bridge import Readers, as_dataset

_SAMPLES, _BATCHES = 32, 8  # from which a spec is inferred


def dataset(x: Pipeline, *, spec: Any = None, **loader_options: Any) -> Any:
    """A `tf.data.Dataset` of the pipeline's elements. Each iteration over it is the next epoch.

    Iterators that are open at the same time each get workers of their own. The workers end when the dataset is garbage-
    collected. With `max_errors`, the cardinality is unknown.

    Args:
        x: A pipeline of samples or of batches.
        spec: The `tf.TypeSpec` of each leaf. Without it, a few elements are computed now to infer it.
        **loader_options: Those of `feedline.Loader`.
    """
    if not isinstance(x, Pipeline):
        raise TypeError(
            f"dataset takes a pipeline, not a {type(x).__name__}: try fl.source(data).batch(n). "
            "To run a function over a tf.data.Dataset, use feedline.tensorflow.map."
        )
    readers = Readers(x, loader_options)
    spec = _infer(readers.first) if spec is None else specs.given(spec)
    cardinality = _cardinality(readers.first)
    follow_fit()
    return as_dataset(readers, functools.partial(_read, cardinality), spec, cardinality, not batchings_of(x))


def _read(cardinality: int, reader: Reader, epoch: int) -> Reading:
    reading = Reading(reader, epoch)
    if 0 <= cardinality < (length := reading.facts.length or 0):  # tf.data would stop short, and say nothing
        raise DataError(
            f"{reader.pipeline!r} has grown from {cardinality} elements to {length}, but a tf.data.Dataset keeps "
            "its cardinality. Call feedline.tensorflow.dataset again after the data has changed."
        )
    return reading


def _cardinality(reader: Reader) -> int:
    if reader.is_endless:
        return int(tf.data.INFINITE_CARDINALITY)
    length = reader.facts().length
    return length if length is not None and not reader.may_skip else int(tf.data.UNKNOWN_CARDINALITY)


def _infer(reader: Reader) -> Any:
    facts, batched = reader.facts(), bool(batchings_of(reader.pipeline))
    positions = spread(facts, _BATCHES if batched else _SAMPLES)
    spec = specs.widen(specs.infer(Reading(reader, reader.next_epoch, positions)), reader.pipeline)
    # A skipped sample shortens its batch, and a stream of ready-made batches may end in a short one.
    if reader.may_skip if batched else not facts.is_seekable and specs.looks_batched(spec):
        return specs.with_any_batch_size(spec)
    return spec
