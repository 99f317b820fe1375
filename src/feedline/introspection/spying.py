"""Hears the calls of a few functions of Python's or of a library's, for as long as anybody listens.

Some things leave no trace but a call, such as reading an environment variable or asking the system for a seed. A
`Spy` wraps those functions in place, for the whole process, and puts the originals back when the last listener leaves.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.errors import private


class Tap(NamedTuple):
    """A function to wrap, as an attribute of a module or class."""

    owner: object
    name: str
    package: str  # to name in the error, if a release lacks it
    around: Callable[..., Any]  # is given the original and the call's arguments, and makes the call


class Spy:
    """A context manager, which any number of threads may be inside.

    Args:
        taps: Gives what to wrap, each time that the first listener comes.
    """

    def __init__(self, taps: Callable[[], Iterable[Tap]]) -> None:
        self._taps = taps
        self._lock = threading.RLock()
        self._listeners = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock, contextlib.ExitStack() as undo:
            if not self._listeners:
                for owner, name, package, around in self._taps():
                    original = private(owner, name, package)
                    undo.callback(setattr, owner, name, original)
                    setattr(owner, name, _wrapped(original, around))
                self._undo = undo.pop_all()
            self._listeners += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._listeners -= 1
            if not self._listeners:
                self._undo.close()


def _wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*arguments: object, **keywords: object) -> Any:
        return around(original, *arguments, **keywords)

    return wrapper
