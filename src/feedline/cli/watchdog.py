"""A timeout for `workers=0`. The engine has none there, because it may not end the user's process. A command may."""

import contextlib
import faulthandler
import signal
import threading
from collections.abc import Iterator
from typing import Any

from feedline.cli import terminal
from feedline.cli.targets import TargetLoader
from feedline.engine import InlineCall, Workers

_LOOKS = 10  # in the time that one call may take
_GRACE = 3.0  # seconds for a stuck call to give way
_STDERR = 2


@contextlib.contextmanager
def watching(loader: TargetLoader, workers: Workers, timeout: float) -> Iterator[None]:
    """Breaks a stuck call off as Ctrl-C would, and raises `StallError`. If that fails, the process ends."""
    if workers != 0 or timeout > threading.TIMEOUT_MAX / 2:
        yield
        return
    watchdog, handler = _Watchdog(loader, timeout), signal.signal(signal.SIGINT, signal.default_int_handler)
    watchdog.start()
    try:
        yield
    except KeyboardInterrupt:
        if watchdog.stall is None:
            raise
        raise watchdog.stall from None
    finally:
        watchdog.done.set()
        watchdog.join()
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGINT, handler)


class _Watchdog(threading.Thread):
    def __init__(self, loader: TargetLoader, timeout: float) -> None:
        super().__init__(name="feedline-watchdog", daemon=True)
        self._loader, self._timeout = loader, timeout
        self.stall: BaseException | None = None
        self.done = threading.Event()
        self._put_off_the_end()

    def _put_off_the_end(self) -> None:
        """faulthandler's timer needs no interpreter lock, so it ends even a call that holds that, or ignores Ctrl-C."""
        faulthandler.dump_traceback_later(self._timeout * (1 + 1 / _LOOKS) + _GRACE, file=_STDERR, exit=True)

    def run(self) -> None:
        seen, looks = None, 0
        while not self.done.wait(self._timeout / _LOOKS):
            if (call := self._loader.engine.inline_call()) is None or call.identity != seen:
                seen, looks, self.stall = call and call.identity, 0, None
                self._put_off_the_end()
            elif (looks := looks + 1) == _LOOKS:
                self._break_off(call)

    def _break_off(self, call: InlineCall) -> None:
        main: Any = threading.main_thread().ident
        self.stall = call.stall(self._timeout, main)
        terminal.say(f"feedline: {self.stall}")  # now, in case the process has to end
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, signal.SIGINT)
        else:  # Windows, where this wakes the main thread
            signal.raise_signal(signal.SIGINT)
