"""One call of `fit`, `evaluate` or `predict`, with its peeks and its passes.

Keras reads a new iterator in each epoch, and a `Call` decides what that gives: a new pass over the data, or the next
`steps` batches of the pass under way. So nothing is read beyond the end of an epoch, and where an epoch begins follows
from its number alone, which is what a resumed `fit` needs.
"""

import itertools
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.data.failures import NOTHING
from feedline.engine import EVERY, Reading, spread
from feedline.errors import DataError
from feedline.keras.batches import Batches

logger = logging.getLogger("feedline")

Shuffle = Callable[[list[int], int], None]  # puts the batches in order, in place, for an epoch

_ALL = slice(None)


def shuffle_by_epoch(order: list[int], epoch: int) -> None:
    """As Keras 3.16 does."""
    random.Random(epoch + 1).shuffle(order)


class Call:
    """A pass that follows a peek is the same epoch. If a stream was peeked at, it is the same pass too.

    Args:
        dataset: What Keras was given.
        steps: The most batches in one epoch.
        spans_epochs: Whether an epoch of `fit` goes on where the last one stopped.
        shuffle: How Keras would order a wrapped dataset's batches. None keeps any dataset's own order.
        part: What Keras wants of each pass.
    """

    def __init__(
        self, dataset: Batches, steps: int | None, spans_epochs: bool, shuffle: Shuffle | None, part: slice = _ALL
    ) -> None:
        self.reader = dataset.reader
        self._dataset, self._steps, self._shuffle, self._part = dataset, steps, shuffle, part
        self._spans_epochs = spans_epochs and steps is not None
        self._steps_per_batch = 1
        self._chosen_before = self.reader.take_choice()  # by `set_epoch` or `load_state_dict`
        self._turn: object = None  # of the iterator that may go on; tf.data keeps older ones running

        self._is_peeking = True
        self._peeked: list[Any] | None = None  # what a peek took from a stream; None if the latest pass was real
        self._replay: deque[Any] = deque()  # those batches, to be given again

        self._fit_epoch: int | None = None  # None outside `fit`
        self._goes_on = False  # whether this epoch continues the pass under way
        self._steps_done = 0  # of this epoch, before the run was resumed
        self._earlier_epochs = 0  # how many the next pass had filled, before the run was resumed

        self._reading: Reading | None = None
        self._position = 0  # the batches that the pass has given

    # What Keras announces

    def cut_batches(self, steps_per_batch: int) -> None:
        """Each batch will last Keras this many steps."""
        self._steps_per_batch = steps_per_batch
        if self._steps is not None:
            self._steps = math.ceil(self._steps / steps_per_batch)

    def stop_peeking(self) -> None:
        self._is_peeking = False

    def begin_epoch(self, epoch: int) -> None:
        """Of `fit`, after the user's callbacks have had their turn to call `set_epoch`."""
        with self.reader.lock:
            is_first, self._fit_epoch = self._fit_epoch is None, epoch
            # A wrapped dataset's `set_epoch` is its own, and doesn't send Keras back to the first index.
            starts_anew = self.reader.has_choice and self._dataset.is_pipeline
            self._goes_on = self._spans_epochs and not is_first and not starts_anew
            if is_first and epoch > 0 and not starts_anew:
                self._catch_up(epoch)

    def skip_steps(self, count: int) -> None:
        """The run is resumed in the middle of the coming epoch."""
        self._steps_done = count // self._steps_per_batch

    def resume_validation(self, passes: int) -> None:
        """The unbroken run would have validated this many times by now."""
        if self._chosen_before is None and not self.reader.has_choice:
            self.reader.set_epoch(passes)

    def end_epoch(self) -> None:
        """Hooks may change a wrapped dataset now, which makes whatever was computed ahead of them stale."""
        with self.reader.lock:
            self._turn, self._is_peeking = None, False
            if self._peeked is not None or self._reading is None:
                return
            if not (self._spans_epochs and self._fit_epoch is not None):
                self._reading = None
            elif not self._dataset.is_pipeline:
                self._reading.pause()

    # What Keras reads

    def peek(self, count: int) -> list[Any]:
        with self.reader.lock:
            facts = self.reader.facts()
            self._begin_pass(spread(facts, count) if facts.is_seekable else None)
            found: list[Any] = []
            while len(found) < count and (batch := self._next()) is not NOTHING:
                found.append(batch)
        if not found:
            raise DataError(f"{self._dataset!r} has no batches")
        return found

    def batches(self) -> Iterator[Any]:
        """Those of one epoch. Nothing happens before the first `next`, as Keras makes iterators that it never uses."""
        with self.reader.lock:
            turn = self._turn = object()
            goes_on, first_step = self._goes_on, self._steps_done
            if not goes_on:
                self._begin_pass()
        for step in itertools.islice(itertools.count(), first_step, self._steps):
            with self.reader.lock:
                if turn is not self._turn:
                    return
                batch = self._next()
                if batch is NOTHING and goes_on and step == 0:  # the pass ended with the last epoch
                    self._begin_pass()
                    batch = self._next()
            if batch is NOTHING:
                return
            yield batch

    def steps_in_pass(self) -> int | None:
        """The most that a whole pass lasts, if that is known."""
        length = self._length()
        return None if length is None else length * self._steps_per_batch

    def steps_left(self) -> int | None:
        """The same for what is left of the coming epoch's pass."""
        steps = self.steps_in_pass()
        if steps is None or self.reader.may_skip:
            return steps
        position = self._position if self._goes_on else self._resumed_position()
        return steps - position * self._steps_per_batch or steps

    # Passes

    def _length(self) -> int | None:
        count = self._dataset.num_batches
        return None if count is None else len(range(count)[self._part])

    def _resumed_position(self) -> int:
        return self._earlier_epochs * (self._steps or 0) + self._steps_done

    def _begin_pass(self, positions: Sequence[int] | None = None) -> None:
        peeked, self._peeked = self._peeked, [] if self._is_peeking else None
        reading, self._position = self._reading, self._resumed_position()
        if peeked is None or reading is None or self.reader.has_choice:
            epoch = self.reader.use_epoch()
        else:
            epoch = reading.epoch
        if peeked and reading is not None and reading.is_of(epoch) and not self._position:
            self._replay.extendleft(reversed(peeked))
            return
        if positions is None:
            positions = self._order(epoch)[self._position :]
        stride = None if self._dataset.is_pipeline else self._steps
        self._reading, self._replay = Reading(self.reader, epoch, positions, stride), deque()
        self._earlier_epochs = self._steps_done = 0

    def _order(self, epoch: int) -> Sequence[int]:
        if self._shuffle is None or not self.reader.facts().is_seekable or (count := self._dataset.num_batches) is None:
            return EVERY[self._part]
        order = list(range(count))
        if self._dataset.is_pipeline:  # Keras's own order would not follow `set_epoch`
            shuffle_by_epoch(order, epoch)
        else:
            self._shuffle(order, (self._fit_epoch or 0) - self._earlier_epochs)
        return order[self._part]

    def _next(self) -> Any:
        assert self._reading is not None
        if self._replay:
            batch = self._replay.popleft()
        elif (batch := next(self._reading, NOTHING)) is NOTHING:
            return NOTHING
        else:
            batch = self._dataset.for_keras(batch)
        self._position += 1
        if self._peeked is not None and not self._reading.facts.is_seekable:
            self._peeked.append(batch)
        return batch

    # A resumed `fit`

    def _catch_up(self, epoch: int) -> None:
        """Go to where a `fit` that began at epoch 0 would be now, unless the user has asked for another pass."""
        reader, by_callback = self.reader, self.reader.take_choice()
        if not self._spans_epochs:
            reader.set_epoch(epoch)
        elif reader.is_endless:
            reader.set_epoch(0)
            self._earlier_epochs = epoch
        elif (length := self._length()) and (reader.facts().is_seekable or not reader.may_skip):
            assert self._steps is not None
            passes, self._earlier_epochs = divmod(epoch, math.ceil(length / self._steps))
            reader.set_epoch(passes)
        else:
            self._read_through(epoch)
        # A state that the unbroken run saved here names the first pass that had not begun.
        saved_here = reader.next_epoch + bool(self._earlier_epochs)
        if by_callback is not None:
            reader.set_epoch(by_callback)
        elif self._chosen_before is not None and self._chosen_before not in (epoch, saved_here):
            reader.set_epoch(self._chosen_before)
            self._earlier_epochs, self._goes_on = 0, False

    def _read_through(self, epochs: int) -> None:
        """Where the passes have no known length, only reading them tells where each epoch began."""
        logger.info("reading %d epochs of %r again, to find where the next one begins", epochs, self._dataset)
        self.reader.set_epoch(0)
        for _ in range(epochs):
            deque(self.batches(), maxlen=0)
            self._goes_on = True
