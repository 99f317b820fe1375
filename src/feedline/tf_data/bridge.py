"""Passes over a pipeline as a `tf.data.Dataset`.

Each iterator of the dataset borrows a `Reader`, and reads its next epoch through `Dataset.from_generator`. An element
crosses as a flat row of arrays, and gets its structure back in the graph. Small rows cross stacked, as *chunks*.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.engine import Pipeline, Reader, traits_of
from feedline.errors import StructureError
from feedline.tf_data import leaves

_as_written = tf.autograph.experimental.do_not_convert

_CHUNK_SECONDS, _CHUNK_BYTES = 0.02, 1 << 20
# On an empty array from a generator, as in 2.17. 2.22 is the oldest release that is known not to.
_UNBATCH_MAY_CRASH = tuple(int(number) for number in tf.__version__.split(".")[:2]) < (2, 22)

Row = tuple[Any, ...] | Exception  # the arrays of an element, or the error in its place
Begin = Callable[[Reader, int], Iterator[Any]]  # of a reader and an epoch; it does nothing before the first `next`


class Readers:
    """A dataset may have several iterators at once, as under `zip`. Each borrows a reader of its own."""

    def __init__(self, pipeline: Pipeline, options: dict[str, Any]) -> None:
        self.first = Reader(pipeline, **options)
        self._options = {**options, "seed": self.first.seed}
        self._idle = [self.first]
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[tuple[Reader, int]]:
        """A reader, and the next epoch."""
        with self._lock:
            epoch = self.first.use_epoch()
            reader = self._idle.pop() if self._idle else Reader(self.first.pipeline, **self._options)
            reader.seed = self.first.seed  # which `load_state_dict` may have changed
        try:
            yield reader, epoch
        finally:
            reader.engine.end_passes()
            self._idle.append(reader)


def _rows(elements: Iterator[Any], spec: Any) -> Iterator[Row]:
    for position in itertools.count():
        try:
            yield _flatten(next(elements), spec, position)
        except StopIteration:
            return
        except Exception as error:
            yield error


def _flatten(element: Any, spec: Any, position: int) -> Row:
    try:
        return tuple(leaves.flatten(element, spec))
    except StructureError as error:
        return StructureError(f"in element {position} of the pass, {error}")


def chunks(rows: Iterator[Row]) -> Iterator[Row]:
    """Runs of small, like rows that come quickly, stacked: each step of a generator costs tf.data a third of a ms."""
    held: list[tuple[Any, ...]] = []
    began = time.monotonic()
    for row in rows:
        if held and (isinstance(row, Exception) or any(a.shape != b.shape for a, b in zip(row, held[0]))):
            yield _stacked(held)
            began = time.monotonic()
        if isinstance(row, Exception):
            yield row
            continue
        held.append(row)
        if time.monotonic() - began > _CHUNK_SECONDS or len(held) * sum(leaf.nbytes for leaf in row) > _CHUNK_BYTES:
            yield _stacked(held)
            began = time.monotonic()
    if held:
        yield _stacked(held)


def _stacked(held: list[tuple[Any, ...]]) -> Row:
    """Empties the list."""
    chunk = tuple(np.stack(column) if len(column) > 1 else column[0][None] for column in zip(*held))
    held.clear()
    return chunk


def _raising(row: Row) -> Row:
    """Outside any generator, which would end with the error where `ignore_errors` wants to go on."""
    if isinstance(row, Exception):
        raise row
    return row


def from_generator(generator: Callable[[], Iterator[Any]], signature: Any) -> Any:
    """TensorFlow 2.17 never lets go of a generator function, and with ours it would keep the workers."""

    def begin() -> Iterator[Any]:
        return generator()

    weak_begin = weakref.proxy(begin)
    dataset = tf.data.Dataset.from_generator(lambda: weak_begin(), output_signature=signature)
    dataset._feedline_generator = begin  # datasets that are made from this one, and their iterators, hold it
    return dataset


def from_rows(generator: Callable[[], Iterator[Row]], flat_specs: list[Any], in_chunks: bool) -> Any:
    outer = tf.TensorShape([None] if in_chunks else [])
    signature = tuple(tf.TensorSpec(outer + leaf.shape, leaf.dtype) for leaf in flat_specs)
    rows = from_generator(generator, signature)
    if not in_chunks:
        return rows
    if _UNBATCH_MAY_CRASH and not all(leaf.shape.num_elements() for leaf in flat_specs):
        return rows.flat_map(_as_written(lambda *columns: tf.data.Dataset.from_tensor_slices(columns)))
    return rows.unbatch()


def sharded_once(dataset: Any, pipeline: Pipeline) -> Any:
    """A distribution strategy would otherwise give each worker only a part of its own part."""
    if not traits_of(pipeline).sharded:
        return dataset
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def steps_per_batch(pipeline: Pipeline, strategy: Any) -> int:
    """A strategy cuts each batch among all of the job's replicas. Without its sharding, each worker takes every cut."""
    if not traits_of(pipeline).sharded or strategy.num_replicas_in_sync == 1:
        return 1
    workers: int = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
    return max(1, workers)


def _declared(rows: Any, cardinality: int) -> Any:
    """Under `ignore_errors`, `assert_cardinality` would find the count short, and report that for ever.

    tf.data takes the repetition of an unknown number of elements for infinite, even if there are none.
    """
    if cardinality == tf.data.UNKNOWN_CARDINALITY:
        return rows
    rows = rows.concatenate(rows.take(0).filter(_as_written(lambda *row: False)).repeat())
    return rows if cardinality == tf.data.INFINITE_CARDINALITY else rows.take(cardinality)


def as_dataset(readers: Readers, begin: Begin, spec: Any, cardinality: int, in_chunks: bool) -> Any:
    """Chunks cost a copy, so they are for samples and not for batches."""

    def one_pass() -> Iterator[Row]:
        with readers.borrow() as (reader, epoch):
            rows = _rows(begin(reader, epoch), spec)
            yield from chunks(rows) if in_chunks else rows

    if not (flat := leaves.flat_specs(spec)):
        raise StructureError(f"an element of tf.data needs at least one tensor, but these are {spec!r}")
    rows = _declared(from_rows(lambda: map(_raising, one_pass()), flat, in_chunks), cardinality)
    elements = rows.map(_as_written(lambda *tensors: leaves.assemble(spec, iter(tensors))))
    dataset = sharded_once(elements, readers.first.pipeline)
    for name in ("set_epoch", "state_dict", "load_state_dict"):
        setattr(dataset, name, getattr(readers.first, name))
    dataset._feedline_reader = readers.first
    return dataset
