"""One pass over a dataset, with workers or without: draws the keys, takes the batches, and raises or skips errors."""

import time
from typing import TYPE_CHECKING, Any, Protocol, Self

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.engine.engine import Engine
from feedline.engine.metrics import Position
from feedline.engine.skipping import judge
from feedline.torch.checkpoint import BETWEEN, SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.fetching import END

if TYPE_CHECKING:
    from feedline.engine.progress import Bar

_WHY_EVEN = "which would hang a distributed job"


class Cursor(Protocol):
    position: int

    def fill_in(self, point: SavePoint) -> SavePoint: ...

    def before_latest(self, point: SavePoint) -> SavePoint: ...


class BatchSource(Protocol):
    """A `ParallelBatches` or an `InlineBatches`."""

    has_failed: bool  # an error has ended its pass

    @property
    def cursor(self) -> Cursor: ...

    def next(self) -> Any: ...


class Reached:
    """Gives the place after the latest batch. The loader keeps it, so it doesn't keep the pass alive."""

    def __init__(self, cursor: Cursor, start: SavePoint, received: Position) -> None:
        self._cursor, self._start, self._received = cursor, start, received
        self.before_error: SavePoint | None = None  # a batch that raised counts once a later one has come

    def __call__(self) -> SavePoint:
        if self._received.ended:
            return BETWEEN
        return self.before_error or self._cursor.fill_in(self._counting_skips())

    def note_error(self) -> None:
        self.before_error = self.before_error or self._cursor.before_latest(self._counting_skips())

    def _counting_skips(self) -> SavePoint:
        return self._start._replace(skipped=self._received.skipped)


class Pass:
    """The batches that the user gets, in order. After a sample's error it can go on, as torch's iterator can.

    Args:
        batches: Makes them.
        opening: The keys, and where the pass starts.
        engine: Keeps the statistics.
        max_errors: How many failing samples it may skip.
        lag: How many batches are taken from it before the user asks for them.
    """

    def __init__(self, batches: BatchSource, opening: Opening, engine: Engine, max_errors: int, lag: int) -> None:
        start = SavePoint(opening.pass_record, skipped=opening.start.skipped)
        self.errors: list[Failure] = []
        self._batches, self._keys, self._metrics, self._lag = batches, opening.keys, engine.metrics, lag
        self._received = Position(opening.start.position, start.skipped)
        self.reached = Reached(batches.cursor, start, self._received)
        self._max_errors, self._why_even = max_errors, _WHY_EVEN if opening.torch_iterator.world > 1 else ""
        self._engine, self._is_over = engine, False
        self._bar: Bar | None = None

    def begin(self, number: int, length: int | None) -> None:
        """At the user's first `next()`."""
        self._bar = self._engine.count(self._received, number, length)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batches, keys, received = self._batches, self._keys, self._received
        self._metrics.count_up_to(time.monotonic())
        while not self._is_over:
            if self._bar is not None:
                self._bar.show(received.count)
            if keys is not None:
                keys.reach(batches.cursor.position + 1 - self._lag)
            batch = batches.next()
            if batch is END:
                self._end()
                break
            if type(batch) is Failed:
                batch = self._unwrap(batch)
            received.count, self.reached.before_error = batches.cursor.position, None
            if batch is not NOTHING:
                return batch
        raise StopIteration

    def _end(self) -> None:
        """Unless an error has ended the pass early, a state is now that of the next one."""
        self._is_over, self._bar = True, None
        if self._keys is not None:
            self._keys.raise_error()
        self._received.ended = not self._batches.has_failed

    def _unwrap(self, failed: Failed) -> Any:
        count, error = judge(failed, self._max_errors, self._received.skipped, self._why_even)
        if error is not None:
            self.reached.note_error()
        self.errors += failed.failures[:count]
        self._received.skipped += count
        self._metrics.skipped += count
        try:
            if error is not None:
                raise error
        finally:
            del error  # or it would hold itself, and the workers, through this frame
        return failed.value
