"""`map`: a Python function over a `tf.data.Dataset`, in worker processes.

The input is read as plain arrays (`inputs.py`) and fed to a pass of one map. A worker makes tensors of them again,
calls the function, and returns arrays, which `tf_data.bridge` turns into the elements of the new dataset.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from feedline.arguments import function_name
from feedline.data.failures import NOTHING
from feedline.data.structure import map_leaves
from feedline.engine import Reader, ReaderPass, map_over_feed, with_seed
from feedline.keras.wrapping import follow_fit
from feedline.tensorflow import inputs
from feedline.tf_data import leaves, specs
from feedline.tf_data.bridge import Readers, as_dataset

_PROBED = 4  # elements from which a spec is inferred
_MOST_AHEAD, _BYTES_AHEAD = 256, 64 << 20  # of the input


def map(tf_dataset: Any, fn: Callable[..., Any], *, spec: Any = None, **loader_options: Any) -> Any:
    """A dataset of `fn(element)`, in order. `fn` gets eager tensors, and a tuple as separate arguments.

    Args:
        tf_dataset: The input. It is read in this process.
        fn: Any Python function. It runs in the workers.
        spec: The `tf.TypeSpec` or dtype of each leaf of the result. Without it, `fn` is called now on the first few
            elements to infer dtypes and ranks. Sizes stay open, as they do behind `tf.py_function`. If the input has
            a seeded shuffle, that is also when its first epoch begins.
        **loader_options: Those of `feedline.Loader`.
    """
    if not isinstance(tf_dataset, tf.data.Dataset):
        raise TypeError(f"map takes a tf.data.Dataset and then a function, not a {type(tf_dataset).__name__}")
    if not callable(fn):
        raise TypeError(f"map takes a function, not {fn!r}")
    source, name = inputs.Input(tf_dataset), f"map({function_name(fn)})"
    dtypes = [leaf.dtype.as_datatype_enum for leaf in source.flat.element_spec]
    call = functools.partial(_call, fn, inputs.element_spec(tf_dataset), dtypes)
    readers = Readers(map_over_feed(name, fn, call), with_seed(loader_options))
    if spec is None:
        spec = specs.ranks_only(specs.infer(_Results(source.look, readers.first, 0, _PROBED)))
    cardinality = tf.data.UNKNOWN_CARDINALITY if readers.first.may_skip else tf_dataset.cardinality()
    begin = functools.partial(_Results, source.open)
    follow_fit()
    return as_dataset(readers, begin, specs.given(spec), int(cardinality), in_chunks=True)


def _call(fn: Callable[..., Any], spec: Any, dtypes: list[int], arrays: inputs.Arrays) -> Any:
    element = inputs.element_of(arrays, spec, dtypes)
    # An array comes back through shared memory, where a tensor would be copied once more.
    return map_leaves(leaves.plain, fn(*element) if type(element) is tuple else fn(element))


class _Results:
    """One pass. The thread that asks for a result also reads the input and hands it to the workers."""

    def __init__(
        self, open_input: Callable[[], inputs.Cursor], reader: Reader, epoch: int, limit: int | None = None
    ) -> None:
        self._open_input, self._reader, self._epoch, self._limit = open_input, reader, epoch, limit
        self._pass: ReaderPass | None = None
        self._begun = False
        self._fed = 0
        self._window = 1
        self._input_error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._begun:
            self._begun, self._cursor = True, self._open_input()
            self._pass = self._reader.begin(self._epoch)
        while (current := self._pass) is not None:
            self._feed(current)
            if self._input_error is not None and current.position == self._fed:
                error, self._input_error = self._input_error, None
                raise error
            if (result := current.next_position()) is not NOTHING:
                return result
        raise StopIteration

    def _feed(self, current: ReaderPass) -> None:
        """Keep every worker supplied. Beyond that, read on only while no result is ready."""
        feed, workers, before = current.feed, current.workers, self._fed
        least = max(1, 2 * workers)
        while not feed.ended and self._input_error is None:
            ahead = self._fed - current.position
            if ahead >= least and (ahead >= self._window or current.has_ready or not workers):
                break
            self._read_one(current)
            if ahead < least or feed.ended:
                current.nudge()
        if self._fed != before and feed.elements:
            current.nudge()

    def _read_one(self, current: ReaderPass) -> None:
        feed = current.feed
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
