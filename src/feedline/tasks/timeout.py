"""The loader's `timeout`, for requests to remote stores. It is set while a plan is compiled, and while a task runs.

The watch on workers doesn't reach all of those. A store takes the figure from here, and keeps it for its own threads.
"""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

TIMEOUT = ContextVar("timeout", default=300.0)  # seconds. The default serves while a source is being made.


@contextlib.contextmanager
def waiting_at_most(seconds: float | None) -> Iterator[None]:
    token = TIMEOUT.set(math.inf if seconds is None else float(seconds))
    try:
        yield
    finally:
        TIMEOUT.reset(token)
