"""A `tf.data.Dataset` read as plain arrays, which become its elements again in a worker.

This is the input side of `feedline.tensorflow.map`. `flattened` takes each element apart inside tf.data, a `Cursor`
reads the parts, and `element_of` puts them together by the dataset's spec.
"""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.errors import private
from feedline.tf_data import leaves

Arrays = tuple[Any, ...]

_EagerTensor = private(private(tf, "__internal__", "tensorflow"), "EagerTensor", "tensorflow")
_start_runtime = functools.cache(tf.config.list_logical_devices)  # which `EagerTensor` takes for granted


def element_spec(dataset: Any) -> Any:
    return tf.nest.map_structure(lambda spec: None if spec.value_type is type(None) else spec, dataset.element_spec)


def element_of(arrays: Sequence[Any], spec: Any, dtypes: Sequence[int]) -> Any:
    _start_runtime()
    return leaves.assemble(spec, map(_tensor, arrays, dtypes))


def _tensor(value: Any, dtype: int) -> Any:
    """`tf.constant` takes several times as long. A bare float would be looked up in a cache, where -0.0 finds 0.0."""
    return _EagerTensor(value if type(value) is bytes else np.asarray(value), "/device:CPU:0", dtype)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _dense_parts(*element: Any) -> tuple[Any, ...]:
    return tuple(leaves.flat_specs(element))


def flattened(dataset: Any) -> Any:
    """It is read from inside an op, which holds one of the shared threads, perhaps the only one: so it has its own."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = dataset.options().threading.private_threadpool_size or 0  # one a core
    # The tuner's thread can miss the end of a pass, which then waits for as long again as it has run, up to a minute.
    options.autotune.enabled = bool(dataset.options().autotune.enabled)
    flat = dataset.map(_dense_parts).with_options(options)
    if any(spec.dtype in (tf.variant, tf.resource) for spec in flat.element_spec):
        raise TypeError(f"only tensors can be sent to a worker, not {dataset.element_spec}. Batch any windows first.")
    return flat


class Cursor:
    """Goes through a flattened dataset with the raw ops, which take a quarter of the time of `next(iterator)`."""

    def __init__(self, flat: Any) -> None:
        specs = flat.element_spec
        self._layout = {"output_types": [spec.dtype for spec in specs], "output_shapes": [spec.shape for spec in specs]}
        with tf.device("CPU"):
            self._handle = tf.raw_ops.AnonymousIteratorV3(**self._layout)
            tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(flat), iterator=self._handle)

    def read(self) -> Arrays | None:
        """None at the end."""
        try:
            tensors = tf.raw_ops.IteratorGetNext(iterator=self._handle, **self._layout)
        except tf.errors.OutOfRangeError:
            return None
        return tuple(tensor.numpy() for tensor in tensors)


class _Rewindable(Cursor):
    """After `rewind`, it gives again what it has given or raised, and then goes on."""

    def __init__(self, flat: Any) -> None:
        super().__init__(flat)
        self._given: deque[Arrays | Exception | None] = deque()
        self._is_rewound = False

    def rewind(self) -> None:
        self._is_rewound = True

    def read(self) -> Arrays | None:
        if not self._is_rewound:
            try:
                self._given.append(super().read())
            except tf.errors.OpError as error:
                self._given.append(error)
            outcome = self._given[-1]
        elif self._given:
            outcome = self._given.popleft()
        else:
            return super().read()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class Input:
    """Opens the cursors over one dataset.

    A seeded shuffle moves on to its next order each time that it is iterated. A look at the first elements would put it
    one epoch ahead of a twin with the same seed, such as the labels that it is zipped with. So behind such a shuffle,
    the first pass goes on with the cursor of that look.
    """

    def __init__(self, dataset: Any) -> None:
        self.flat = flattened(dataset)
        self._looked_at: list[_Rewindable] = []

    def look(self) -> Cursor:
        cursor = _Rewindable(self.flat)
        if _has_seeded_shuffle(self.flat):
            self._looked_at.append(cursor)
        return cursor

    def open(self) -> Cursor:
        try:
            cursor = self._looked_at.pop()
        except IndexError:
            return Cursor(self.flat)
        cursor.rewind()
        return cursor


def _has_seeded_shuffle(dataset: Any) -> bool:
    """To tf.data, two seeds of 0 mean that there is none."""
    if getattr(dataset, "_reshuffle_each_iteration", False) and (dataset._seed != 0 or dataset._seed2 != 0):
        return True
    return any(map(_has_seeded_shuffle, private(dataset, "_inputs", "tensorflow")()))


def size_of(arrays: Arrays) -> int:
    return sum(map(_size, arrays))


def _size(array: Any) -> int:
    if isinstance(array, bytes):
        return len(array)
    return int(sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes)
