"""The consumer's end of a pass: takes batches in order, and raises or skips failed samples at their place."""

import copy
import logging
import weakref
from dataclasses import dataclass
from typing import Any

from feedline.engine.hosts import BaseHost
from feedline.engine.passes import End, Pass
from feedline.errors import UsageError
from feedline.pipeline.failures import NOTHING, Failure, Flawed, place

logger = logging.getLogger("feedline")


@dataclass(slots=True)
class Receipt:
    """What the consumer has received. A batch that raised counts once a later one has come: a resume retries it."""

    position: int = 0
    skipped: int = 0
    ended: bool = False


class Consumer:
    """Dropping it ends the pass. After a sample's error it can go on; after any other it is exhausted."""

    def __init__(self, host: BaseHost, current: Pass, max_errors: int, skipped: int = 0, even: bool = False) -> None:
        """`skipped` samples were so before a resume. With `even`, no element may be lost whole."""
        self.errors: list[Failure] = []
        self.position = current.first  # the positions passed, those of failed and skipped elements included
        self.receipt = Receipt(current.first, skipped)
        self._skipped, self._even = skipped, even
        self._host, self._pass, self._max_errors = host, current, max_errors
        self._exhausted = self._in_use = False
        weakref.finalize(self, _abandon, weakref.ref(host), weakref.ref(current)).atexit = False

    def __iter__(self) -> "Consumer":
        return self

    def __next__(self) -> Any:
        if self._in_use:
            raise UsageError("two threads can't take from one iterator at once: guard it with a lock")
        self._in_use = True
        try:
            return self._take()
        finally:
            self._in_use = False

    def _take(self) -> Any:
        current = self._pass
        ready = current.ready
        while not self._exhausted:
            if not ready:
                self._host.wait(current)
            if current.revoked is not None:
                raise copy.copy(current.revoked)
            element = ready[0]
            if len(ready) <= current.wants_room:
                current.wants_room, current.taking = 0, 1
                self._host.nudge()
            plain = type(element) is not Flawed and type(element) is not End
            # Nothing is called between here and the return, so Ctrl-C can't lose the batch in between.
            del ready[0]
            current.taking = 0
            if plain:
                self.receipt.skipped = self._skipped
                self.receipt.position = self.position = self.position + 1
                return element
            if (value := self._unwrap(element)) is not NOTHING:
                self.receipt.position, self.receipt.skipped = self.position, self._skipped
                return value
        raise StopIteration

    def _unwrap(self, element: Flawed | End) -> Any:
        if isinstance(element, End):
            self._exhausted = True
            if element.error is not None:
                raise element.surrender()
            self.receipt.ended = True
            return NOTHING
        self.position += 1
        if self._even and self._max_errors and element.value is NOTHING:
            error = element.failures[0].surrender()
            error.add_note('feedline: skipping a whole step would leave this rank behind, which tail="drop" forbids')
            raise error
        for failure in element.failures:
            if not failure.skippable or self._skipped >= self._max_errors:
                if failure.skippable and self._max_errors:
                    failure.error.add_note(f"feedline: max_errors={self._max_errors} samples were skipped before this")
                raise failure.surrender()
            self.errors.append(failure)
            self._skipped += 1
            logger.warning("skipped a failure in %s:\n%s", place(failure.stage, failure.sample), failure.traceback)
        return element.value


class Keeper(Consumer):
    """Gives the flaw in the place of a sample that is skipped."""

    def _unwrap(self, element: Flawed | End) -> Any:
        value = super()._unwrap(element)
        return element if isinstance(element, Flawed) else value


def _abandon(weak_host: weakref.ref[BaseHost], weak_pass: weakref.ref[Pass]) -> None:
    host, current = weak_host(), weak_pass()
    if host and current and current.revoked is None and (current.ready or not current.finished):
        host.revoke(current, UsageError("this pass was abandoned"))
