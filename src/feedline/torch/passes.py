"""One pass over a dataset, with workers or without: draws the keys, takes the batches, and raises or skips errors."""

import time
from typing import TYPE_CHECKING, Any, Protocol, Self

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.engine.engine import Engine
from feedline.engine.metrics import Position
from feedline.engine.skipping import judge
from feedline.torch.checkpoint import BETWEEN, Mark
from feedline.torch.fetching import END
from feedline.torch.progress import Opening

if TYPE_CHECKING:
    from feedline.engine.progress import Bar

_WHY_EVEN = "which would hang a distributed job"


class Place(Protocol):
    position: int

    def fill_in(self, mark: Mark) -> Mark: ...

    def before_latest(self, mark: Mark) -> Mark: ...


class Maker(Protocol):
    """A `Dealer` or an `Inline`."""

    has_failed: bool  # an error has ended its pass

    @property
    def place(self) -> Place: ...

    def next(self) -> Any: ...


class Reached:
    """Gives the place after the latest batch. The loader keeps it, so it doesn't keep the pass alive."""

    def __init__(self, place: Place, start: Mark, received: Position) -> None:
        self._place, self._start, self._received = place, start, received
        self.before_error: Mark | None = None  # a batch that raised counts once a later one has come

    def __call__(self) -> Mark:
        if self._received.ended:
            return BETWEEN
        return self.before_error or self._place.fill_in(self._counting_skips())

    def note_error(self) -> None:
        self.before_error = self.before_error or self._place.before_latest(self._counting_skips())

    def _counting_skips(self) -> Mark:
        return self._start._replace(skipped=self._received.skipped)


class Pass:
    """`lag` is how many batches are taken from it before the user asks for them."""

    def __init__(self, maker: Maker, opening: Opening, engine: Engine, max_errors: int, lag: int) -> None:
        start = Mark(opening.course, skipped=opening.start.skipped)
        self.errors: list[Failure] = []
        self._maker, self._keys, self._metrics, self._lag = maker, opening.keys, engine.metrics, lag
        self._received = Position(opening.start.position, start.skipped)
        self.reached = Reached(maker.place, start, self._received)
        self._max_errors, self._why_even = max_errors, _WHY_EVEN if opening.draws.world > 1 else ""
        self._engine, self._is_over = engine, False
        self._bar: Bar | None = None

    def begin(self, number: int, length: int | None) -> None:
        """At the user's first `next()`."""
        self._bar = self._engine.count(self._received, number, length)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        maker, keys, received = self._maker, self._keys, self._received
        self._metrics.count_up_to(time.monotonic())
        while not self._is_over:
            if self._bar is not None:
                self._bar.show(received.count)
            if keys is not None:
                keys.reach(maker.place.position + 1 - self._lag)
            batch = maker.next()
            if batch is END:
                self._end()
                break
            if type(batch) is Failed:
                batch = self._unwrap(batch)
            received.count, self.reached.before_error = maker.place.position, None
            if batch is not NOTHING:
                return batch
        raise StopIteration

    def _end(self) -> None:
        """Unless an error has ended the pass early, a state is now that of the next one."""
        self._is_over, self._bar = True, None
        if self._keys is not None:
            self._keys.raise_error()
        self._received.ended = not self._maker.has_failed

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
