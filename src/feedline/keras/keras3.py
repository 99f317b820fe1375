"""Our adapter for Keras 3, which is built on its internals.

Through `__getitem__` alone, a dataset can't tell a peek from an epoch, can't know what to load next, and can't end a
stream. So Keras's adapter for `PyDataset` is swapped for a subclass, for our datasets only.
"""

import functools
import math
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from feedline.engine import traits_of
from feedline.errors import private
from feedline.keras import announcements, tf_inputs
from feedline.keras.batches import Batches
from feedline.keras.calls import Call, shuffle_by_epoch

_PEEKS = 4  # batches from which the TensorFlow backend's signature is made
_VERSION = tuple(int(number) for number in keras.__version__.split(".")[:2])


def _internal(module: str, name: str) -> Any:
    return private(sys.modules.get(f"keras.src.{module}"), name, "keras")


PyDatasetAdapter = _internal("trainers.data_adapters.py_dataset_adapter", "PyDatasetAdapter")
EpochIterator = _internal("trainers.epoch_iterator", "EpochIterator")
TFDatasetAdapter = _internal("trainers.data_adapters.tf_dataset_adapter", "TFDatasetAdapter")


class _TfDataAdapter(TFDatasetAdapter):  # type: ignore[misc, valid-type]
    """Keras takes a dataset's cardinality for its steps, but under a strategy a sharded batch lasts several."""

    def __init__(self, epochs: Any, call: tf_inputs.TfDataCall) -> None:
        self.__dict__.update(vars(epochs.data_adapter))
        self.call, self._steps_per_batch = call, 1
        self._epochs: Any = weakref.proxy(epochs)

    @property
    def num_batches(self) -> int | None:
        count: int | None = super().num_batches
        return count and count * self._steps_per_batch

    def get_tf_dataset(self) -> Any:
        self._steps_per_batch = self.call.steps_per_batch(private(self._epochs, "_distribute_strategy", "keras"))
        self._epochs._num_batches = self.num_batches
        return super().get_tf_dataset()


class _Adapter(PyDatasetAdapter):  # type: ignore[misc, valid-type]
    def __init__(self, epochs: Any) -> None:
        stock = epochs.data_adapter
        super().__init__(stock.py_dataset, class_weight=stock.class_weight, shuffle=stock.shuffle)
        private(epochs, "_num_batches", "keras")
        if epochs.steps_per_epoch:
            private(epochs, "_current_iterator", "keras")
        self._epochs: Any = weakref.proxy(epochs)
        shuffle = shuffle_by_epoch if self.shuffle else None
        self.call = Call(self.py_dataset, _batches_per_epoch(epochs), True, shuffle, self._own_part())

    def _own_part(self) -> slice:
        """Under a `keras.distribution`, Keras 3.16 and later deal the batches among the job's processes."""
        if _VERSION < (3, 16):
            return slice(None)
        count, own = private(self, "_num_data_shards", "keras"), private(self, "_data_shard_id", "keras")
        traits = traits_of(self.py_dataset.reader.pipeline)
        if traits.sharded:
            return slice(None)
        if count > 1 and traits.random and not self.py_dataset.seed_is_given:
            raise ValueError(
                "Keras deals this random pipeline's batches among processes, which need the same seed, or their parts "
                "would overlap: give one, as in feedline.keras.dataset(pipeline, seed=0)"
            )
        return slice(own, None, count)

    @property
    def num_batches(self) -> int | None:
        return self.call.steps_in_pass()

    def _get_iterator(self) -> Iterator[Any]:
        yield from map(self._standardize_batch, self.call.batches())

    def get_tf_dataset(self) -> Any:
        from feedline.keras.tf_data import as_dataset  # the other backends need no TensorFlow
        from feedline.tf_data.bridge import steps_per_batch

        strategy = private(self._epochs, "_distribute_strategy", "keras")
        self.call.cut_batches(steps_per_batch(self.py_dataset.reader.pipeline, strategy))
        batches = list(map(self._standardize_batch, self.call.peek(_PEEKS)))
        return as_dataset(self._get_iterator, batches, self.py_dataset)

    def on_epoch_begin(self) -> None:
        super().on_epoch_begin()
        self._epochs._current_iterator = None  # each epoch reads a new one, which the call places
        self._epochs._num_batches = self.call.steps_left()  # or each epoch is cut to the length of the first

    def on_epoch_end(self) -> None:
        self.call.end_epoch()
        super().on_epoch_end()


def _batches_per_epoch(epochs: Any) -> int | None:
    """Keras rounds `steps_per_epoch` up to whole executions, which before 3.7 only its TensorFlow backend did."""
    steps: int | None = epochs.steps_per_epoch
    if not steps or steps < 0:
        return None
    if _VERSION < (3, 7) and keras.backend.backend() != "tensorflow":
        return steps
    together: int = epochs.steps_per_execution
    return math.ceil(steps / together) * together


class _DatasetsWithLength(type):
    """Stands for `PyDataset` in `Normalization.adapt`, which asks each for its length but reads any other iterable."""

    def __instancecheck__(cls, data: Any) -> bool:
        if isinstance(data, Batches) and data.num_batches is None:
            return data.reader.is_endless  # so that `len` refuses it, where `adapt` would never return
        return isinstance(data, keras.utils.PyDataset)


def _let_adapt_read_streams() -> None:
    """Not by wrapping `adapt`: in `layer.adapt(dataset(x))`, Python finds the method before `dataset` has run."""
    if _VERSION >= (3, 16):  # the first that asks for the length
        _internal("layers.preprocessing.normalization", "PyDataset")
        module: Any = sys.modules[keras.layers.Normalization.__module__]
        module.PyDataset = _DatasetsWithLength("PyDataset", (), {})


@functools.cache
def install() -> None:
    for name in ("_get_iterator", "_standardize_batch", "get_tf_dataset", "on_epoch_begin", "on_epoch_end"):
        private(PyDatasetAdapter, name, "keras")
    _let_adapt_read_streams()
    announcements.listen_to(keras)
    initialise = EpochIterator.__init__

    @functools.wraps(initialise)
    def with_our_adapter(epochs: Any, *args: Any, **kwargs: Any) -> None:
        initialise(epochs, *args, **kwargs)
        adapter = private(epochs, "data_adapter", "keras")
        if isinstance(adapter, PyDatasetAdapter) and isinstance(private(adapter, "py_dataset", "keras"), Batches):
            epochs.data_adapter = _Adapter(epochs)
        elif call := tf_inputs.call_over(args[0] if args else kwargs.get("x"), epochs.steps_per_epoch):
            epochs.data_adapter = _TfDataAdapter(epochs, call)
        is_ours = epochs.data_adapter is not adapter
        announcements.expect_beginning(epochs.data_adapter.call if is_ours else None)

    EpochIterator.__init__ = with_our_adapter
