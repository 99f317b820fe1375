"""Our adapter for Keras 3, which is built on its internals.

Through `__getitem__` alone, a dataset can't tell a peek from an epoch, can't know what to load next, and can't end a
stream. So Keras's adapter for `PyDataset` is swapped for a subclass, for our datasets only.
"""

import functools
import random
import weakref
from collections.abc import Iterator
from typing import Any

from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from feedline.keras.batches import Batches
from feedline.keras.calls import Call

_PEEKS = 4  # batches from which the TensorFlow backend's signature is made


class _Adapter(PyDatasetAdapter):  # type: ignore[misc]
    def __init__(self, epochs: Any) -> None:
        stock = epochs.data_adapter
        super().__init__(stock.py_dataset, class_weight=stock.class_weight, shuffle=stock.shuffle)
        self._epochs: Any = weakref.proxy(epochs)
        self._steps = epochs.steps_per_epoch
        self._call = Call(stock.py_dataset, self._own_part(), self._steps, _PEEKS + 2 * epochs.steps_per_execution)
        self._was_reset = False  # Keras announces the end of an epoch when it has finished peeking

    def _own_part(self) -> slice:
        """Under a `keras.distribution`, Keras deals the batches among the job's processes."""
        traits = self.py_dataset.reader.pipeline._traits
        if traits.sharded:
            self._num_data_shards, self._data_shard_id = 1, 0
        elif self._num_data_shards > 1 and traits.random and not self.py_dataset.seed_is_given:
            raise ValueError(
                "Keras deals this random pipeline's batches among processes, which need the same seed, or their parts "
                "would overlap: give one, as in feedline.keras.dataset(pipeline, seed=0)"
            )
        return slice(self._data_shard_id, None, self._num_data_shards)

    def _get_iterator(self) -> Iterator[Any]:
        shuffle = random.Random(self._epoch).shuffle if self.shuffle else None
        yield from map(self._standardize_batch, self._call.batches(shuffle, may_be_peek=not self._was_reset))

    def get_tf_dataset(self) -> Any:
        from feedline.keras.tf_data import as_dataset  # the other backends need no TensorFlow

        batches = list(map(self._standardize_batch, self._call.peek(_PEEKS)))
        may_read_ahead = self._steps is None or self.py_dataset.is_pipeline  # or it would read past the hooks
        return as_dataset(self._get_iterator, batches, self.py_dataset, may_read_ahead)

    def on_epoch_begin(self) -> None:
        self._call.refresh()
        super().on_epoch_begin()
        if self._steps is None:  # Keras would cut each epoch to the length of the first
            self._epochs._num_batches = self.num_batches

    def on_epoch_end(self) -> None:
        self._was_reset = True
        self._call.refresh()
        super().on_epoch_end()


@functools.cache
def install() -> None:
    initialise = EpochIterator.__init__

    @functools.wraps(initialise)
    def with_our_adapter(epochs: Any, *args: Any, **kwargs: Any) -> None:
        initialise(epochs, *args, **kwargs)
        if isinstance(getattr(epochs.data_adapter, "py_dataset", None), Batches):
            epochs.data_adapter = _Adapter(epochs)

    EpochIterator.__init__ = with_our_adapter
