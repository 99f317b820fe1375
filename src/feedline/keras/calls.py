"""One call of `fit`, `evaluate` or `predict`, with its peeks and its passes."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.engine.reader import EVERY, Reading, spread
from feedline.errors import DataError
from feedline.keras.batches import Batches
from feedline.pipeline.failures import NOTHING

Shuffle = Callable[[list[int]], None]  # in place, as Keras would


class Call:
    """A pass that follows a peek is the same epoch. If a stream was peeked at, it is the same pass too."""

    def __init__(self, dataset: Batches, part: slice, steps: int | None = None, longest_peek: int = 1) -> None:
        """`part` is what Keras wants of each pass."""
        self._dataset, self._reader = dataset, dataset.reader
        # Hooks make whatever was computed ahead of them stale.
        self._stride = None if dataset.is_pipeline else steps
        self._part, self._longest_peek = part, longest_peek
        self._epoch = 0
        self._reading: Reading | None = None
        self._turn: object = None  # of the iterator that may go on; tf.data keeps older ones running
        self._peeked: list[Any] | None = None  # unless the latest pass was a real one

    def peek(self, count: int) -> list[Any]:
        plan = self._reader.plan()
        batches = self._pass(lambda: spread(plan, count) if plan.seekable else EVERY[self._part], may_be_peek=True)
        if not (found := list(itertools.islice(batches, count))):
            raise DataError(f"{self._dataset!r} has no batches")
        return found

    def batches(self, shuffle: Shuffle | None, may_be_peek: bool = False) -> Iterator[Any]:
        return self._pass(lambda: self._order(shuffle), may_be_peek)

    def _order(self, shuffle: Shuffle | None) -> Sequence[int]:
        if shuffle is None or not self._reader.plan().seekable or (count := self._dataset.num_batches) is None:
            return EVERY[self._part]
        if self._dataset.is_pipeline:  # Keras's own order would not follow `set_epoch`
            shuffle = random.Random(self._epoch + 1).shuffle
        shuffle(order := list(range(count)))
        return order[self._part]

    def _pass(self, order: Callable[[], Sequence[int]], may_be_peek: bool) -> Iterator[Any]:
        with self._reader.lock:
            turn = self._turn = object()
            replay = self._open(order)
            self._peeked = list(replay) if may_be_peek else None
        while replay:
            yield replay.pop(0)
        while (batch := self._next(turn)) is not NOTHING:
            yield batch

    def _open(self, order: Callable[[], Sequence[int]]) -> list[Any]:
        """Gives the batches that have been taken from the pass already."""
        if self._peeked is None:
            self._epoch = self._reader.use_epoch()
        elif self._reading is not None and not self._reading.plan.seekable:
            return self._peeked
        self._reading = Reading(self._reader, self._epoch, order(), self._stride)
        return []

    def _next(self, turn: object) -> Any:
        with self._reader.lock:
            if turn is not self._turn or self._reading is None or (batch := next(self._reading, NOTHING)) is NOTHING:
                return NOTHING
            batch = self._dataset.for_keras(batch)
            if self._peeked is not None and not self._reading.plan.seekable:
                self._peeked = [*self._peeked, batch] if len(self._peeked) < self._longest_peek else None
            return batch

    def refresh(self) -> None:
        """The user's dataset may change now, and the rest of the pass must see that."""
        with self._reader.lock:
            if self._reading is not None and not self._dataset.is_pipeline:
                self._reading.pause()

    def end_pass(self) -> None:
        with self._reader.lock:
            self._reading = self._peeked = None
