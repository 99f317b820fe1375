"""Passes over a pipeline as a `tf.data.Dataset`."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.engine.reader import Reader
from feedline.errors import StructureError
from feedline.pipeline.description import Pipeline
from feedline.tensorflow import leaves

Begin = Callable[[Reader, int], Iterator[Any]]  # of a reader and an epoch; it does nothing before the first `next`


class Readers:
    """A dataset may have several iterators at once, as under `zip`. Each borrows a reader of its own."""

    def __init__(self, pipeline: Pipeline, options: dict[str, Any]) -> None:
        self.first = Reader(pipeline, **options)
        self._pipeline, self._options = pipeline, {**options, "seed": self.first.seed}
        self._idle = [self.first]
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[tuple[Reader, int]]:
        """A reader, and the next epoch."""
        with self._lock:
            epoch = self.first.use_epoch()
            reader = self._idle.pop() if self._idle else Reader(self._pipeline, **self._options)
        try:
            yield reader, epoch
        finally:
            reader.end_passes()
            self._idle.append(reader)


class _Errors:
    """An error travels in its element's place, and is raised after the cardinality has been counted.

    Otherwise `ignore_errors` would leave the count short, and spin for ever on the error about that.
    """

    def __init__(self, specs: list[Any]) -> None:
        self._waiting: dict[int, Exception] = {}
        self._tickets = itertools.count(1)
        self._blanks = [_blank(spec) for spec in specs]

    def row_for(self, error: Exception) -> tuple[Any, ...]:
        ticket = next(self._tickets)
        self._waiting[ticket] = error
        return ticket, *self._blanks

    def raise_error(self, ticket: Any) -> None:
        raise self._waiting.pop(int(ticket))


def _blank(spec: Any) -> Any:
    shape = [size or 0 for size in spec.shape] if spec.shape.rank else []
    return np.full(shape, b"" if spec.dtype == tf.string else 0, spec.dtype.as_numpy_dtype)


def _rows(elements: Iterator[Any], spec: Any, cardinality: int, errors: _Errors) -> Iterator[tuple[Any, ...]]:
    failure = None
    for position in itertools.count():
        try:
            yield 0, *_flatten(next(elements), spec, position)
        except StopIteration:
            if failure is None or position >= cardinality:
                return
            yield errors.row_for(failure)  # it has ended the pass, and stands for all that is missing
        except Exception as error:
            failure = error
            yield errors.row_for(error)


def _flatten(element: Any, spec: Any, position: int) -> list[Any]:
    try:
        return leaves.flatten(element, spec)
    except StructureError as error:
        raise StructureError(f"in element {position} of the pass, {error}") from None


def as_dataset(readers: Readers, begin: Begin, spec: Any, cardinality: int) -> Any:
    flat = leaves.flat_specs(spec)
    errors = _Errors(flat)

    def one_pass() -> Iterator[tuple[Any, ...]]:
        with readers.borrow() as (reader, epoch):
            yield from _rows(begin(reader, epoch), spec, cardinality, errors)

    def fail(ticket: Any) -> Any:
        return tf.numpy_function(errors.raise_error, [ticket], tf.int64)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def assemble(ticket: Any, *tensors: Any) -> Any:
        tf.cond(tf.equal(ticket, 0), lambda: ticket, lambda: fail(ticket))
        return leaves.assemble(spec, iter(tensors))

    rows = tf.data.Dataset.from_generator(one_pass, output_signature=(tf.TensorSpec([], tf.int64), *flat))
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        rows = rows.apply(tf.data.experimental.assert_cardinality(cardinality))
    return rows.map(assemble)
