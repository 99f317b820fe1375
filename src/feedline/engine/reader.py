"""A loader for frameworks that choose the order themselves, look ahead, and leave a pass to come back to it later.

A `Reader` begins a pass at any epoch, and over any positions if its plan can seek. A `Reading` is the framework's view
of one epoch: when another pass has ended its own, as a peek or a validation does, it begins a new one for the rest.
"""

import gc
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.data.failures import NOTHING, Failed
from feedline.engine.checkpoint import Checkpoint
from feedline.engine.consumer import Consumer
from feedline.engine.driver import Driver
from feedline.engine.inner import InnerLoader, PlanFacts
from feedline.errors import CheckpointError
from feedline.order.seeds import derive
from feedline.plan.pipeline import Pipeline
from feedline.tasks.bookmarks import BEGINNING, ResumeLog

EVERY = range(1 << 62)


class ReaderPass:
    """A pass that can be read a position at a time, those of skipped elements included, and that can be fed."""

    def __init__(self, consumer: Consumer, driver: Driver) -> None:
        self._consumer, self._driver = consumer, driver
        self.feed = consumer.feed  # the input of a `map_over_feed`. Call `nudge` after adding to it.
        self.nudge = consumer.nudge

    @property
    def position(self) -> int:
        return self._consumer.position

    @property
    def workers(self) -> int:
        """How many there are now. The tuner may change that."""
        return self._driver.workers

    @property
    def has_ready(self) -> bool:
        return self._consumer.has_ready

    @property
    def is_revoked(self) -> bool:
        """Whether a newer pass, or `close()`, has ended this one."""
        return self._consumer.is_revoked

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while (element := self.next_position()) is NOTHING:
            pass
        return element

    def next_position(self) -> Any:
        """The element at the next position, or NOTHING if that is skipped."""
        element = next(self._consumer)
        return element.value if type(element) is Failed else element


class _Census:
    """Frameworks keep a dropped dataset in reference cycles, and the collector doesn't know that it owns processes."""

    _FEW = 6

    def __init__(self) -> None:
        self._readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._most = self._FEW

    def add(self, reader: "Reader") -> None:
        if len(self._readers) >= self._most:
            gc.collect()
            self._most = len(self._readers) + self._FEW
        self._readers.add(reader)


_census = _Census()


class Reader(InnerLoader):
    """Its epochs are used up one by one, or chosen by the user. The options are those of `Loader`."""

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        super().__init__(pipeline, **options)
        self.lock = threading.RLock()  # tf.data reads on threads of its own
        self.has_choice = False  # whether the user has chosen the next epoch, by `set_epoch` or with a state
        _census.add(self)

    @property
    def is_endless(self) -> bool:
        return self.pipeline._traits.endless

    @property
    def may_skip(self) -> bool:
        return self._max_errors > 0

    @property
    def next_epoch(self) -> int:
        return self._epoch

    def use_epoch(self) -> int:
        self._epoch, self.has_choice = self._epoch + 1, False
        return self._epoch - 1

    def take_choice(self) -> int | None:
        """The epoch that was chosen, if any. It stays the next one, but no longer counts as chosen."""
        has_choice, self.has_choice = self.has_choice, False
        return self._epoch if has_choice else None

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.has_choice = True

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (loaded := Checkpoint.from_json(state)).position or loaded.rest:
            raise CheckpointError(
                "this state is from the middle of a pass, and Keras and tf.data can only begin one at its start. "
                "To begin that epoch anew, give the state's seed and call set_epoch(state['epoch'])."
            )
        with self.lock:
            super().load_state_dict(state)
            self.has_choice = True

    def begin(self, epoch: int, visit: Sequence[int] | None = None, first: int = 0) -> ReaderPass:
        """End the other passes and begin one, on a new snapshot unless frozen.

        A seekable plan computes the positions in `visit`. Any other begins at the position `first`.
        """
        prepared, seed = self._prepare(), derive(self.seed, epoch)
        consumer = self._engine.begin(
            prepared,
            seed,
            epoch,
            visit=visit if prepared.plan.seekable else None,
            start=prepared.plan.root.bookmark(ResumeLog(), seed, first) if first else BEGINNING,
            even=self.pipeline._traits.even,
            keeps_failures=True,
        )
        self.errors = consumer.errors
        return ReaderPass(consumer, prepared.driver)


def spread(facts: PlanFacts, count: int) -> Sequence[int]:
    """Positions that show what a pass is like: the first two, and others evenly up to the last."""
    length = facts.length
    if not facts.is_seekable or length is None:
        return EVERY[:count]
    if length <= count or count < 3:
        return range(min(length, count))
    return [0, *(1 + (length - 2) * step // (count - 2) for step in range(count - 1))]


class Reading:
    """Some positions of one epoch. For a plan that is not seekable, they must be a `range`.

    Where it can seek, it goes on from where it was if another pass has ended its own, and computes at most `stride`
    positions ahead.
    """

    def __init__(self, reader: Reader, epoch: int, positions: Sequence[int] = EVERY, stride: int | None = None) -> None:
        self._reader, self._seed, self.epoch, self._stride = reader, reader.seed, epoch, stride
        self._pass: ReaderPass | None = None
        self._elements: Iterator[Any] = iter(())
        self.facts = reader.facts()
        if self.facts.is_seekable and isinstance(positions, range) and (length := self.facts.length) is not None:
            positions = range(positions.start, min(positions.stop, length), positions.step)
        self._positions = positions  # from the first of the pass under way

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._reader.lock:
            return self._seek_next() if self.facts.is_seekable else self._next_in_order()

    def is_of(self, epoch: int) -> bool:
        """Whether a new pass of that epoch would be the same one."""
        return (self._seed, self.epoch) == (self._reader.seed, epoch)

    def pause(self) -> None:
        """Where it can seek, drop what was made ahead, so that the rest comes from a new snapshot."""
        if self.facts.is_seekable and self._pass is not None:
            self._positions, self._pass = self._positions[self._pass.position :], None

    def _begin(self, visit: Sequence[int] | None, first: int = 0) -> ReaderPass:
        try:
            return self._reader.begin(self.epoch, visit, first)
        except Exception:
            self._positions = EVERY[:0]  # it would only fail again
            raise

    def _seek_next(self) -> Any:
        if self._pass is not None and self._pass.is_revoked:
            self.pause()
        while self._pass is not None or self._positions:
            if self._pass is None:
                self._pass = self._begin(self._positions[: self._stride])
            if (element := next(self._pass, NOTHING)) is not NOTHING:
                return element
            if self._pass.position < len(self._positions[: self._stride]):
                break  # an error has ended the pass
            self.pause()
        raise StopIteration

    def _next_in_order(self) -> Any:
        if not self._positions:
            raise StopIteration
        if self._pass is None:
            assert isinstance(self._positions, range)
            wanted = self._positions
            # Resuming spares the later stages' work, but it counts skipped elements too, and fails beyond the end.
            first = wanted.start if self._reader.is_endless and not self._reader.may_skip else 0
            self._pass = self._begin(None, first)
            self._elements = itertools.islice(self._pass, wanted.start - first, wanted.stop - first, wanted.step)
            if wanted == EVERY[first:]:
                self._elements = self._pass  # which, unlike a slice of it, goes on after a sample's error
        element = next(self._elements)
        if self._pass.position == self.facts.length:
            next(self._pass, None)  # nobody will ask for more, and a stream that is too long must still be an error
        return element


def with_seed(options: dict[str, Any]) -> dict[str, Any]:
    """A reader's options, with a seed that follows NumPy's global generator but takes no draw from it.

    It is for code that ran without feedline before. That may shuffle by this generator, and must get the same order.
    """
    state: Any = np.random.get_state(legacy=False)
    if options.get("seed") is not None or state["has_gauss"]:
        return options
    # Two readers must differ even if nothing is drawn between them. They are counted in the field for a spare normal
    # draw, which no draw reads while there is none, and which seeding sets back to 0.
    state["gauss"] += 1
    seed = derive(int(np.random.randint(2**63 - 1, dtype=np.int64)), int(state["gauss"]))
    np.random.set_state(state)
    return options | {"seed": seed}
