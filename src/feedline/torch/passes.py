"""One pass over a dataset, with workers or without: draws the keys, takes the batches, and raises or skips errors."""

from typing import Any, Protocol, Self

from feedline.data.failures import NOTHING, Failed
from feedline.engine import BatchCounter, Engine, Observed
from feedline.torch.checkpoint import BETWEEN, SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.fetching import END
from feedline.torch.options import Options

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

    def __init__(self, cursor: Cursor, start: SavePoint) -> None:
        self._cursor, self._start = cursor, start
        self._before_error: SavePoint | None = None  # a batch that raised counts once a later one has come
        self.has_ended = False

    def __call__(self) -> SavePoint:
        if self.has_ended:
            return BETWEEN
        return self._before_error or self._cursor.fill_in(self._start)

    def note_batch(self, skipped: int) -> None:
        self._before_error = None
        if skipped != self._start.skipped:
            self._start = self._start._replace(skipped=skipped)

    def note_error(self) -> None:
        self._before_error = self._before_error or self._cursor.before_latest(self._start)


class Pass:
    """The batches that the user gets, in order. After a sample's error it can go on, as torch's iterator can.

    Args:
        batches: Makes them.
        opening: The keys, and where the pass starts.
        engine: Keeps the statistics.
        options: Say how many failing samples it may skip, and whether it is observed.
        lag: How many batches are taken from it before the user asks for them.
    """

    def __init__(self, batches: BatchSource, opening: Opening, engine: Engine, options: Options, lag: int) -> None:
        start, why_even = opening.start, _WHY_EVEN if opening.torch_iterator.world > 1 else ""
        self.counter = BatchCounter(engine, start.position, start.skipped, options.max_errors, why_even)
        self.reached = Reached(batches.cursor, SavePoint(opening.pass_record, skipped=start.skipped))
        self._batches, self._keys, self._lag = batches, opening.keys, lag
        self._is_observed, self._is_over = options.observer is not None, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batches, keys, received = self._batches, self._keys, self.counter.received
        self.counter.tick()
        while not self._is_over:
            if keys is not None:
                keys.reach(batches.cursor.position + 1 - self._lag)
            batch = batches.next()
            if batch is END:
                self._end()
                break
            if type(batch) is Failed:
                batch = Observed.of(batch) if self._is_observed else self._unwrap(batch)
            received.count = batches.cursor.position
            self.reached.note_batch(received.skipped)
            if batch is not NOTHING:
                return batch
        raise StopIteration

    def _end(self) -> None:
        """Unless an error has ended the pass early, a state is now that of the next one."""
        self._is_over = True
        self.counter.close_bar()
        if self._keys is not None:
            self._keys.raise_error()
        self.reached.has_ended = not self._batches.has_failed

    def _unwrap(self, failed: Failed) -> Any:
        error = self.counter.skip(failed)
        try:
            if error is not None:
                self.reached.note_error()
                raise error
        finally:
            del error  # or it would hold itself, and the workers, through this frame
        return failed.value
