"""All that feedline knows of tf_keras's internals.

Its adapter for `Sequence` shuffles unforeseeably, and forks the process if `fit` or `predict` is given
`use_multiprocessing=True`. So it is swapped for a subclass, for our datasets only.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tf_keras.src.engine import data_adapter

from feedline.engine.reader import EVERY
from feedline.keras.batches import Batches
from feedline.keras.calls import Call
from feedline.tensorflow.bridge import sharded_once


class _Adapter(data_adapter.KerasSequenceAdapter):  # type: ignore[misc]
    def __init__(self, x: Batches, y: Any = None, steps: int | None = None, **options: Any) -> None:
        self._dataset_of_ours, self._call = x, Call(x)
        self._steps = None if steps == -1 else steps
        self._endless = x.reader.is_endless
        super().__init__(x, y, steps=steps, **options)

    def _peek_and_restore(self, x: Batches) -> tuple[Any, Batches]:
        return self._call.peek(1, EVERY)[0], x

    def _order(self) -> Sequence[int]:
        plan = self._dataset_of_ours.reader.plan()
        if not plan.seekable or not isinstance(plan.flow.length, int):
            return EVERY
        stock = super()._handle_multiprocessing(range(plan.flow.length), 1, False, 0)
        return list(stock())[: None if self._dataset_of_ours.reader.may_skip else self._steps]

    def _handle_multiprocessing(self, *ignored: Any) -> Callable[[], Iterator[Any]]:
        return lambda: self._call.batches(self._order())

    def get_dataset(self) -> Any:
        return sharded_once(super().get_dataset(), self._dataset_of_ours.reader.pipeline)

    def get_size(self) -> int | None:
        """An epoch that is shorter than this would end the training."""
        return None if self._dataset_of_ours.reader.may_skip else self._dataset_of_ours.num_batches

    def should_recreate_iterator(self) -> bool:
        return not self._endless

    def on_epoch_end(self) -> None:
        if not self._endless:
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
