"""The consumer's end of a pass: takes batches in order, and raises or skips failed samples at their place.

This is what `next()` runs on the user's thread. If the pass has an element ready, it only takes it and counts it. That
count is the position in a saved state. Otherwise it waits in `Driver.wait`. Ctrl-C may land anywhere here, so an
element leaves the queue in the last step before it is returned.
"""

import copy
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.engine.driver import Driver
from feedline.engine.metrics import Position
from feedline.engine.passes import End, Pass
from feedline.engine.skipping import judge
from feedline.errors import UsageError

if TYPE_CHECKING:
    from feedline.engine.progress import Bar

TWO_THREADS = "two threads can't take from one iterator at once: guard it with a lock"
_WHY_EVEN = 'which tail="drop" forbids'


class Consumer:
    """Dropping it ends the pass. After a sample's error it can go on; after any other it is exhausted."""

    def __init__(
        self, driver: Driver, current: Pass, max_errors: int, skipped: int, even: bool, keeps_failures: bool
    ) -> None:
        """`Engine.begin` makes it, and explains the arguments."""
        self.errors: list[Failure] = []
        self.bar: Bar | None = None
        self.position = current.first  # the positions passed, those of failed and skipped elements included
        self.received = Position(current.first, skipped)
        self.resume_log = current.resume_log
        self.feed = current.feed  # outside elements, such as a sampler's keys, for a plan that begins with `Fed`
        self._skipped, self._even, self._keeps_failures = skipped, even, keeps_failures
        self._driver, self._pass, self._max_errors = driver, current, max_errors
        self._exhausted = self._in_use = False
        weakref.finalize(self, _abandon, weakref.ref(driver), weakref.ref(current)).atexit = False

    def __iter__(self) -> "Consumer":
        return self

    @property
    def is_revoked(self) -> bool:
        """Whether a newer pass, or `close()`, has ended this one."""
        return self._pass.revoked is not None

    @property
    def has_ready(self) -> bool:
        return bool(self._pass.ready)

    def nudge(self) -> None:
        """Say that something was added to `feed`."""
        self._driver.nudge()

    def __next__(self) -> Any:
        if self._in_use:
            raise UsageError(TWO_THREADS)
        self._in_use = True  # before any call, at which another thread could get past the check too
        try:
            if not self._exhausted:
                self._driver.metrics.count_up_to(time.monotonic())
                if self.bar is not None:
                    self.bar.show(self.position)
            return self._take()
        finally:
            self._in_use = False

    def _take(self) -> Any:
        current = self._pass
        ready = current.ready
        while not self._exhausted:
            if not ready:
                self._driver.wait(current)
            if current.revoked is not None:
                raise copy.copy(current.revoked)
            element = ready[0]
            if len(ready) <= current.wants_room:
                current.wants_room, current.taking = 0, 1
                self._driver.nudge()
            # Python raises Ctrl-C only at a call or in a loop. None comes between taking an element and returning it.
            if type(element) is not Failed and type(element) is not End:
                del ready[0]
                current.taking, self.received.skipped = 0, self._skipped
                self.received.count = self.position = self.position + 1
                return element
            if (value := self._unwrap(element, ready)) is not NOTHING:
                self.received.count, self.received.skipped = self.position, self._skipped
                return value
        raise StopIteration

    def _unwrap(self, element: Failed | End, ready: deque[Any]) -> Any:
        """Every call comes before the first change, so after Ctrl-C the element is still there to be taken."""
        value: Any
        if isinstance(element, End):
            value, error, element.error = NOTHING, element.error, None
            self._exhausted, self.bar, self.received.ended = True, None, error is None
        else:
            value = element if self._keeps_failures else element.value
            count, error = judge(element, self._max_errors, self._skipped, _WHY_EVEN if self._even else "")
            self.errors += element.failures[:count]
            self.position, self._skipped = self.position + 1, self._skipped + count
            self._driver.metrics.skipped += count
        del ready[0]
        self._pass.taking = 0
        try:
            if error is not None:
                raise error
        finally:
            del error  # or it would hold itself, and the loader, through this frame
        return value


def _abandon(weak_driver: weakref.ref[Driver], weak_pass: weakref.ref[Pass]) -> None:
    driver, current = weak_driver(), weak_pass()
    if driver and current and current.revoked is None and (current.ready or not current.finished):
        driver.revoke(current, UsageError("this pass was abandoned"))
