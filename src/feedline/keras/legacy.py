"""All that feedline knows of tf_keras's internals.

Its adapter for `Sequence` shuffles unforeseeably, and forks the process if `fit` or `predict` is given
`use_multiprocessing=True`. So it is swapped for a subclass, for our datasets only.
"""

import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from feedline.errors import private
from feedline.keras import announcements, tf_inputs
from feedline.keras.batches import Batches
from feedline.keras.calls import Call
from feedline.tf_data import bridge

_data_adapter: Any = sys.modules.get("tf_keras.src.engine.data_adapter")
KerasSequenceAdapter = private(_data_adapter, "KerasSequenceAdapter", "tf_keras")
DataHandler = private(_data_adapter, "DataHandler", "tf_keras")


class _GlobalShuffle:
    """tf_keras shuffles with Python's global generator, once in each epoch."""

    def __init__(self) -> None:
        self._next_epoch = 0

    def __call__(self, order: list[int], epoch: int) -> None:
        # A script that seeds the generator would otherwise resume with the order of its first epoch.
        for _ in range(self._next_epoch, epoch):
            random.shuffle(order.copy())
        random.shuffle(order)
        self._next_epoch = epoch + 1


class _Adapter(KerasSequenceAdapter):  # type: ignore[misc, valid-type]
    def __init__(
        self, x: Batches, y: Any = None, steps: int | None = None, shuffle: bool = False, **options: Any
    ) -> None:
        reader = x.reader
        if steps == -1:  # train until a callback says stop
            steps = None
        ends_at_steps = reader.facts().is_seekable and not (reader.is_endless or reader.may_skip)
        part = slice(steps if ends_at_steps else None)
        self.call = Call(x, steps, reader.is_endless, _GlobalShuffle() if shuffle else None, part)
        self.call.cut_batches(bridge.steps_per_batch(reader.pipeline, tf.distribute.get_strategy()))
        super().__init__(x, y, steps=steps, shuffle=shuffle, **options)
        self.call.stop_peeking()

    def _peek_and_restore(self, x: Batches) -> tuple[Any, Batches]:
        return self.call.peek(1)[0], x

    def _handle_multiprocessing(self, *ignored: Any) -> Callable[[], Iterator[Any]]:
        return lambda: self.call.batches()  # which holds the call only through this adapter

    def get_dataset(self) -> Any:
        return bridge.sharded_once(super().get_dataset(), self.call.reader.pipeline)

    def get_size(self) -> int | None:
        """An epoch that is shorter than this would end the training."""
        return None if self.call.reader.may_skip else self.call.steps_in_pass()

    def on_epoch_end(self) -> None:
        self.call.end_epoch()
        super().on_epoch_end()


@functools.cache
def install() -> None:
    for name in ("_peek_and_restore", "_handle_multiprocessing", "get_dataset", "get_size", "on_epoch_end"):
        private(KerasSequenceAdapter, name, "tf_keras")
    select = private(_data_adapter, "select_data_adapter", "tf_keras")
    enumerate_epochs = private(DataHandler, "enumerate_epochs", "tf_keras")
    initialise = DataHandler.__init__
    announcements.listen_to(tf_keras)

    @functools.wraps(select)
    def select_ours(x: Any, y: Any) -> Any:
        return _Adapter if isinstance(x, Batches) else select(x, y)

    @functools.wraps(initialise)
    def expecting_a_beginning(handler: Any, *args: Any, **kwargs: Any) -> None:
        initialise(handler, *args, **kwargs)
        x = args[0] if args else kwargs.get("x")
        handler._feedline_call = tf_inputs.call_over(x, kwargs.get("steps_per_epoch"))
        if handler._feedline_call and not kwargs.get("steps_per_epoch") and handler.inferred_steps:
            handler._inferred_steps *= handler._feedline_call.steps_per_batch(tf.distribute.get_strategy())
        call = _call_of(handler)
        announcements.expect_beginning(call or handler._feedline_call)
        if call is not None:  # TensorFlow 2.17 never lets go of the adapter, which would keep the workers
            weakref.finalize(handler, vars(handler._adapter).clear).atexit = False

    @functools.wraps(enumerate_epochs)
    def with_fresh_lengths(handler: Any) -> Iterator[Any]:
        for epoch in enumerate_epochs(handler):
            if (call := _call_of(handler)) is not None:
                call.skip_steps(int(private(handler, "_initial_step", "tf_keras")))  # set by `BackupAndRestore`
                if private(handler, "_steps_per_epoch", "tf_keras") is None:
                    private(handler, "_inferred_steps", "tf_keras")
                    handler._inferred_steps = handler._adapter.get_size()  # it would keep the length of the first
            yield epoch

    _data_adapter.select_data_adapter = select_ours
    DataHandler.__init__, DataHandler.enumerate_epochs = expecting_a_beginning, with_fresh_lengths


def _call_of(handler: Any) -> Call | None:
    adapter = private(handler, "_adapter", "tf_keras")
    return adapter.call if isinstance(adapter, _Adapter) else None
