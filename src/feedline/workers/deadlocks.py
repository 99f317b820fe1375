"""Tells a worker that can never go on from one that is only slow.

A fork copies locks and thread pools but not the threads that would release or serve them. On Linux that can be seen:
every thread of the worker sits in a `futex` wait that has no time limit and that only the worker itself could end. A
wait with a time limit, or for a file or a socket, proves nothing, and is left to the loader's timeout.

There is a second way to wait for ever, for clean workers too: a worker is killed while it holds a lock of
`multiprocessing`. The locks that are held at such a death are *suspects*. One that is ever seen free is cleared. If all
busy workers then wait for another process, the remaining suspects are released.
"""

import logging
import sys
import weakref
from typing import Any, NamedTuple

from feedline import frameworks, linux
from feedline.errors import private
from feedline.workers.pool import Progress

logger = logging.getLogger("feedline")

PROOF = 1.0  # seconds for which a worker must wait, without waking once

_CALM = 0.05  # seconds without progress before it is worth a look


class _Sighting(NamedTuple):
    progress: Progress
    waits: linux.Waits | None
    since: float


class Watch:
    """Looks at busy workers, again and again."""

    def __init__(self) -> None:
        self._sightings: dict[int, _Sighting] = {}

    def stuck_in(self, slot: int, pid: int, progress: Progress, now: float) -> linux.Waits | None:
        """The waits of a worker that has been in the same ones for long enough."""
        last = self._sightings.get(slot)
        if last is None or last.progress != progress:
            self._sightings[slot] = _Sighting(progress, None, now)
            return None
        if now - last.since < _CALM:
            return None
        counts_polling = any(framework.waits_by_polling for framework in frameworks.imported())
        waits = linux.endless_waits(pid, counts_polling=counts_polling)
        if waits is None or waits != last.waits:
            self._sightings[slot] = _Sighting(progress, waits, now)
            return None
        return waits if now - last.since >= PROOF else None


_suspects: weakref.WeakSet[Any] = weakref.WeakSet()  # of any loader of this process, as a lock outlives a pass


def note_killed_worker() -> None:
    """A worker has ended in the middle of the user's code, so it may hold any lock of `multiprocessing`."""
    if "multiprocessing.synchronize" in sys.modules:
        from multiprocessing import synchronize, util

        every = list(private(util, "_afterfork_registry", "multiprocessing").values())  # which lists all locks
        _suspects.update(each for each in every if isinstance(each, synchronize.Lock | synchronize.RLock))
        has_suspects()


def has_suspects() -> bool:
    """Whether a lock has been held by another process whenever it was looked at since a worker was killed."""
    for lock in list(_suspects):
        semaphore = private(lock, "_semlock", "multiprocessing")
        if not semaphore._is_zero() or semaphore._count():
            _suspects.discard(lock)
    return bool(_suspects)


def release_orphaned_locks() -> None:
    """For when every busy worker has long been waiting for another process."""
    while has_suspects():
        lock = _suspects.pop()
        logger.warning("a worker died while it held %r, which has now been released for the others", lock)
        linux.post_semaphore(lock._semlock.handle)  # `release` refuses an RLock that another process took
