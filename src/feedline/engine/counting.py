"""Counts the batches that an adapter hands to the user itself, as a `Consumer` counts those of a pipeline."""

import time
from typing import TYPE_CHECKING

from feedline.data.failures import Failed, Failure
from feedline.engine.engine import Engine
from feedline.engine.metrics import Position
from feedline.engine.skipping import judge

if TYPE_CHECKING:
    from feedline.engine.progress import Bar


class BatchCounter:
    """One pass, for `stats()`, the progress bar and `max_errors`. The adapter keeps `received.count` up to date.

    Args:
        engine: Whose statistics these are.
        position: The batches that the pass had given before it was resumed.
        skipped: The samples that it had skipped by then.
        max_errors: How many it may skip in all.
        why_even: If no batch may be lost whole, as ranks must take equal steps, words that say why.
    """

    def __init__(self, engine: Engine, position: int, skipped: int, max_errors: int, why_even: str) -> None:
        self.received = Position(position, skipped)
        self.errors: list[Failure] = []
        self._engine, self._metrics, self._max_errors, self._why_even = engine, engine.metrics, max_errors, why_even
        self._bar: Bar | None = None

    def begin(self, epoch: int, length: int | None) -> None:
        """The user has asked for the first batch."""
        self._bar = self._engine.count(self.received, epoch, length)

    def tick(self) -> None:
        """The user has asked for another."""
        self._metrics.count_up_to(time.monotonic())
        if self._bar is not None:
            self._bar.show(self.received.count)

    def close_bar(self) -> None:
        self._bar = None

    def skip(self, failed: Failed) -> BaseException | None:
        """Skips as many of a batch's failed samples as may be. Gives the error to raise, if that is not all."""
        count, error = judge(failed, self._max_errors, self.received.skipped, self._why_even)
        self.errors += failed.failures[:count]
        self.received.skipped += count
        self._metrics.skipped += count
        return error
