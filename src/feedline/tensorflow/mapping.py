"""`map`: a Python function over a `tf.data.Dataset`, in worker processes."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf

from feedline.arguments import function_name
from feedline.data.failures import NOTHING
from feedline.data.structure import map_leaves
from feedline.engine.reader import Counter, Reader
from feedline.ops.base import Context, Opened, SourceOperator, UserObject
from feedline.ops.map import MapNode
from feedline.plan.pipeline import Pipeline, Traits
from feedline.tasks import streams
from feedline.tasks.fused_stage import FusedStage
from feedline.tasks.indexed import Given
from feedline.tasks.parallel_map import ParallelMap
from feedline.tensorflow import inputs, leaves, specs
from feedline.tensorflow.bridge import Readers, as_dataset

_PROBED = 4  # elements from which a spec is inferred
_MOST_AHEAD, _BYTES_AHEAD = 256, 64 << 20  # of the input
_BURST_SECONDS = 0.01


def map(tf_dataset: Any, fn: Callable[..., Any], *, spec: Any = None, **loader_options: Any) -> Any:
    """A dataset of `fn(element)`, in order. `fn` gets eager tensors, and a tuple as separate arguments.

    spec: the `tf.TypeSpec` or dtype of each leaf of the result. Without it, `fn` is called now on the first few
        elements to infer dtypes and ranks; sizes stay open, as they do behind `tf.py_function`.
    The other options are those of `feedline.Loader`.
    """
    if not isinstance(tf_dataset, tf.data.Dataset):
        raise TypeError(f"map takes a tf.data.Dataset and then a function, not a {type(tf_dataset).__name__}")
    if not callable(fn):
        raise TypeError(f"map takes a function, not {fn!r}")
    flat, name = inputs.flattened(tf_dataset), f"map({function_name(fn)})"
    dtypes = [leaf.dtype.as_datatype_enum for leaf in flat.element_spec]
    call = functools.partial(_call, fn, inputs.element_spec(tf_dataset), dtypes)
    readers = Readers(Pipeline(_MappedFeed(name, fn, call), _traits=Traits(indexed=False)), loader_options)
    if spec is None:
        spec = specs.ranks_only(specs.infer(_Results(flat, readers.first, 0, _PROBED)))
    cardinality = tf.data.UNKNOWN_CARDINALITY if readers.first.may_skip else tf_dataset.cardinality()
    begin = functools.partial(_Results, flat)
    return as_dataset(readers, begin, specs.given(spec), int(cardinality), in_chunks=True)


@dataclass(frozen=True, eq=False)
class _MappedFeed(SourceOperator):
    """The result of `call`, which wraps the user's `function`, for each element that the pass is fed."""

    function: Callable[..., Any]
    call: Callable[..., Any]

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [(name, self.function), (name, self.call)]

    def open(self, context: Context) -> Opened:
        node = MapNode(Given(streams.Fed()), context.name, self.call)
        stage = FusedStage(node, size=1, named=False, regrouped=True)  # `chunks` stacks the results anyway
        return Opened(ParallelMap(context.first_stage, stage))


def _call(fn: Callable[..., Any], spec: Any, dtypes: list[int], arrays: inputs.Arrays) -> Any:
    element = inputs.element_of(arrays, spec, dtypes)
    # An array comes back through shared memory, where a tensor would be copied once more.
    return map_leaves(leaves.plain, fn(*element) if type(element) is tuple else fn(element))


class _Results:
    """One pass. The thread that asks for a result also reads the input and hands it to the workers."""

    def __init__(self, flat: Any, reader: Reader, epoch: int, limit: int | None = None) -> None:
        self._dataset, self._reader, self._epoch, self._limit = flat, reader, epoch, limit
        self._counter: Counter | None = None
        self._begun = False
        self._fed = 0
        self._window = 1
        self._input_error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._begun:
            self._begun, self._cursor = True, inputs.Cursor(self._dataset)
            self._counter = self._reader.begin(self._epoch)
        while (counter := self._counter) is not None:
            self._feed(counter)
            if self._input_error is not None and counter.position == self._fed:
                error, self._input_error = self._input_error, None
                raise error
            if (result := counter.next_position()) is not NOTHING:
                return result
        raise StopIteration

    def _feed(self, counter: Counter) -> None:
        """Keep every worker supplied. The rest is read in bursts, so that short tasks can share a message."""
        host, feed, before = counter.prepared.host, counter.consumer.feed, self._fed
        least = max(1, 2 * host.workers)
        burst_end = time.monotonic() + _BURST_SECONDS * (self._fed - counter.position <= self._window * 3 // 4)
        while not feed.ended and self._input_error is None:
            ahead = self._fed - counter.position
            is_wanted = counter.consumer.has_ready and time.monotonic() >= burst_end
            if ahead >= least and (ahead >= self._window or is_wanted or not host.workers):
                break
            self._read_one(feed)
            if ahead < least or feed.ended:
                host.nudge()
        if self._fed != before and feed.elements:
            host.nudge()

    def _read_one(self, feed: streams.Feed) -> None:
        try:
            element = None if self._fed == self._limit else self._cursor.read()
        except tf.errors.OpError as error:
            self._input_error, self._limit = error, self._limit and self._limit - 1
            return
        if element is None:
            feed.ended = True
            return
        if self._fed % _MOST_AHEAD == 0:
            self._window = min(_MOST_AHEAD, _BYTES_AHEAD // max(1, inputs.size_of(element)))
        self._fed += 1
        feed.elements.append(element)
