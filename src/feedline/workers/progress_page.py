"""The page of memory through which a worker process shows its progress, and is told what to skip."""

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


def leave_note(words: Any, stack: str) -> None:
    """Say where the call that the worker waits for is, which the worker's own stack doesn't show."""
    view = words[_NOTE].cast("B")
    view[:] = stack.encode()[-len(view) :].ljust(len(view))


class ProgressPage:
    def __init__(self, view: memoryview) -> None:
        self.words: Any = view.cast("q")
        self._recalls = self.words[_RECALLS]

    def begin(self, serial: int) -> bool:
        """Start on a task, unless it was recalled."""
        self.words[MARK] = 0
        self.words[_STARTED] = serial
        return bool(self._recalls[serial % len(self._recalls)] != serial)

    def recall(self, serial: int) -> bool:
        """Each side writes before it reads. If they cross all the same, a task runs twice and one result is used."""
        self._recalls[serial % len(self._recalls)] = serial
        return bool(self.words[_STARTED] < serial)

    def note(self) -> str:
        return str(self.words[_NOTE], errors="ignore").rstrip("\0 ")

    def show_loading(self, loading: bool) -> None:
        self.words[_PHASE] = _LOADING if loading else _WORKING

    def count_import(self) -> None:
        self.words[_IMPORTS] += 1

    def progress(self, answered: int) -> Progress:
        words = self.words
        mark, origin = (words[MARK], words[ORIGIN]) if words[_STARTED] == answered + 1 else (0, 0)
        return Progress(words[_STARTED], mark, origin, words[_IMPORTS], _PATIENCE[words[_PHASE]])
