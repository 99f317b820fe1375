"""Keeps Ctrl-C from landing between making something and arranging for its release.

Python may raise KeyboardInterrupt at any call on the main thread. If that is just after a descriptor was opened and
before anything owns it, the descriptor leaks. A second Ctrl-C is never held back, so that the user can always get out.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back one Ctrl-C, so that a descriptor, thread or process that is being made has an owner first."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: handler(*held.pop()) if held else held.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held.pop())
