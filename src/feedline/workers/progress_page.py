"""The page of memory through which a worker process shows its progress, and is told what to skip.

Messages would not do for either. A worker that has crashed or is stuck can't send one, and a busy one doesn't read any.
So before each call of the user's code it writes a *mark* here, which costs one store, and the user's process reads that
whenever it likes.

The page is an array of 64-bit words, each of which has one writer. The worker writes the mark and its origin, the
number of tasks that it has begun, its count of imports, its phase, and a note. The user's process writes the recalls.
"""

from typing import Any

from feedline.tasks.context import MARK, ORIGIN
from feedline.workers.pool import Progress

SIZE = 4096
LAUNCH_PATIENCE = 120.0

_STARTED, _IMPORTS, _PHASE = 2, 3, 4
_LAUNCHING, _LOADING, _WORKING = 0, 1, 2
_PATIENCE = {_LAUNCHING: LAUNCH_PATIENCE, _LOADING: 10.0, _WORKING: 0.0}  # one import can take this long
_NOTE = slice(8, 256)
_RECALLS = slice(256, 512)  # a ring, longer than any worker's queue


def leave_note(words: memoryview, stack: str) -> None:
    """Say where the call that the worker waits for is, which the worker's own stack doesn't show."""
    view = words[_NOTE].cast("B")
    view[:] = stack.encode()[-len(view) :].ljust(len(view))


class ProgressPage:
    """Either side's view of the page. Tasks are counted from 1, in the order in which the worker gets them.

    Args:
        view: `SIZE` bytes, which are zero at first.
    """

    def __init__(self, view: memoryview) -> None:
        self.words: Any = view.cast("q")
        self._recalls = self.words[_RECALLS]

    def begin(self, serial: int) -> bool:
        """Start on a task, unless it was recalled."""
        self.words[MARK] = 0
        self.words[_STARTED] = serial
        return bool(self._recalls[serial % len(self._recalls)] != serial)

    def recall(self, serial: int) -> bool:
        """Ask the worker to skip a task, and say whether it will.

        Each side writes before it reads. If they cross all the same, a task runs twice and one result is used.
        """
        self._recalls[serial % len(self._recalls)] = serial
        return bool(self.words[_STARTED] < serial)

    def note(self) -> str:
        """What `leave_note` has written, if anything."""
        return str(self.words[_NOTE], errors="ignore").rstrip("\0 ")

    def show_loading(self, loading: bool) -> None:
        """Say that the worker is rebuilding a snapshot, when more patience is due, or that it is done."""
        self.words[_PHASE] = _LOADING if loading else _WORKING

    def count_import(self) -> None:
        """Show that a slow start is getting somewhere."""
        self.words[_IMPORTS] += 1

    def progress(self, answered: int) -> Progress:
        """Where the worker is, given how many of its answers have been heard."""
        words = self.words
        mark, origin = (words[MARK], words[ORIGIN]) if words[_STARTED] == answered + 1 else (0, 0)
        return Progress(words[_STARTED], mark, origin, words[_IMPORTS], _PATIENCE[words[_PHASE]])
