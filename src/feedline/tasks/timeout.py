"""The loader's `timeout`, for what waits while a plan is compiled: the requests of remote sources.

The watch on workers doesn't reach those. A store takes the figure from here, and carries it to the workers.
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
