"""All that feedline knows of tf_keras's internals.

Its adapter for `Sequence` shuffles unforeseeably, and forks the process if `fit` or `predict` is given
`use_multiprocessing=True`. So it is swapped for a subclass, for our datasets only.
"""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

from tf_keras.src.engine import data_adapter

from feedline.keras.batches import Batches
from feedline.keras.calls import Call
from feedline.tensorflow.bridge import sharded_once


class _Adapter(data_adapter.KerasSequenceAdapter):  # type: ignore[misc]
    def __init__(self, x: Batches, y: Any = None, steps: int | None = None, **options: Any) -> None:
        reader = self._reader = x.reader
        ends_at_steps = steps != -1 and reader.plan().seekable and not (reader.is_endless or reader.may_skip)
        self._call = Call(x, slice(steps if ends_at_steps else None))
        super().__init__(x, y, steps=steps, **options)

    def _peek_and_restore(self, x: Batches) -> tuple[Any, Batches]:
        return self._call.peek(1)[0], x

    def _handle_multiprocessing(self, *ignored: Any) -> Callable[[], Iterator[Any]]:
        return lambda: self._call.batches(random.shuffle if self._shuffle_sequence else None)

    def get_dataset(self) -> Any:
        return sharded_once(super().get_dataset(), self._reader.pipeline)

    def get_size(self) -> int | None:
        """An epoch that is shorter than this would end the training."""
        return None if self._reader.may_skip else self._keras_sequence.num_batches

    def should_recreate_iterator(self) -> bool:
        return not self._reader.is_endless

    def on_epoch_end(self) -> None:
        if not self._reader.is_endless:
            self._call.end_pass()
        self._call.refresh()
        super().on_epoch_end()


@functools.cache
def install() -> None:
    select, enumerate_epochs = data_adapter.select_data_adapter, data_adapter.DataHandler.enumerate_epochs

    @functools.wraps(select)
    def select_ours(x: Any, y: Any) -> Any:
        return _Adapter if isinstance(x, Batches) else select(x, y)

    @functools.wraps(enumerate_epochs)
    def with_fresh_lengths(handler: Any) -> Iterator[Any]:
        for epoch in enumerate_epochs(handler):
            if isinstance(handler._adapter, _Adapter) and handler._steps_per_epoch is None:
                handler._inferred_steps = handler._adapter.get_size()  # it would keep the length of the first
            yield epoch

    data_adapter.select_data_adapter, data_adapter.DataHandler.enumerate_epochs = select_ours, with_fresh_lengths
