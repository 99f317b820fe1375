"""When a request to a remote store is made again, and what is raised when that doesn't help.

A fault that may pass (a refused or cut connection, silence, status 429 or 503) is retried after pauses that grow, with
jitter so that the ranks of a job don't come back together. The loader's `timeout` bounds all attempts together. The
errors of client libraries quote the URL, signature and all, so they never leave this module: only their scrubbed text.
"""

import errno
import logging
import re
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from feedline.errors import FeedlineError, StoreError, require
from feedline.sources import jitter

Result = TypeVar("Result")

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 8.0  # seconds

_WARN_AT_ATTEMPT = 7  # a few seconds in
_MOST_SHORT_ANSWERS = 8
# A password, or the query of a signed URL. Only on the web is a lone name or word one too: elsewhere it may be Azure's
# container, or a glob's question mark.
_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/\s?]*@|\?[^\s=]*=\S*")
_WEB_SECRETS = re.compile(r"(https?://)(?:[^/\s?]*@)?([^\s?]*)(?:\?\S*)?")
_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_LASTING_ERRNOS = {errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOSPC, errno.EROFS, errno.EFBIG}
_LASTING_ERRNOS |= {errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EEXIST}  # of a path that can't be
# Each client library has classes of its own, and most derive from no built-in one.
_NETWORK_CLASS = re.compile("Connect|Timeout|Payload|Incomplete|Protocol|Transport|HTTPClient|ResponseParser")

logger = logging.getLogger("feedline")

# On a thread that makes requests for others: once one of these is set, nobody waits for them, and none is made again.
abandoned: ContextVar[tuple[threading.Event, ...]] = ContextVar("abandoned", default=())


class ShortAnswer(ConnectionError):
    """The answer ended in good order, before the last byte that was asked for."""


class Refused(StoreError):
    """The store has answered, and would give the same answer again."""


def scrubbed(text: str) -> str:
    """The text without the passwords and queries of the URLs in it."""
    if "?" not in text and "@" not in text:
        return text
    return _WEB_SECRETS.sub(r"\1\2", _SECRETS.sub("", text))


def longest_silence(timeout: float) -> float:
    """The seconds that one attempt may wait, which leave time for others."""
    return min(timeout / 4, 1e6)


def retried(request: Callable[[], Result], name: str, timeout: float) -> Result:
    """What `request()` gives, once it succeeds.

    Args:
        request: One attempt. It must not wait for longer than `longest_silence(timeout)`.
        name: The file or folder, for messages.
        timeout: The loader's. This gives up a little sooner, so that the error is this one and not a stall.

    Raises:
        FileNotFoundError, PermissionError: The store says so.
        StoreError: Anything else went wrong for good.
    """
    tenacity = require("tenacity", "remote")
    backoff = tenacity.wait_exponential(FIRST_PAUSE, min(LONGEST_PAUSE, timeout / 16))
    short_answers = 0
    jitter.divert_clients()

    def is_worth_retrying(error: BaseException) -> bool:
        nonlocal short_answers
        short_answers += isinstance(error, ShortAnswer)  # a server that keeps giving these is broken, and not down
        is_wanted = not any(event.is_set() for event in abandoned.get())
        return is_wanted and short_answers < _MOST_SHORT_ANSWERS and _may_pass(error)

    def warn(state: Any) -> None:
        if state.attempt_number == _WARN_AT_ATTEMPT:
            logger.warning("still trying to reach %s: %s", name, _described(state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_worth_retrying),
        wait=lambda state: jitter.SYSTEM.uniform(0, backoff(state)),  # tenacity's own would draw from `random`
        stop=tenacity.stop_before_delay(timeout * 0.7),
        before_sleep=warn,
        reraise=True,
    )
    try:
        result: Result = retrying(request)
        return result
    except (FeedlineError, ImportError, MemoryError):
        raise
    except Exception as error:
        final = _final_error(error, name, retrying.statistics["attempt_number"])
    raise final  # outside the handler, so that the library's error is not its context


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """For a library that takes no time limit. A call that overruns is left to end in its own thread."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="feedline-request", daemon=True).start()
    return future.result(seconds)


def _status(error: BaseException) -> int | None:
    """Of HTTP, wherever aiohttp, gcsfs, azure, httpx or requests keep it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            if type(status := getattr(holder, name, None)) is int and status >= 400:
                return status
    return None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError):  # fsspec's HTTP raises this for any failed look at a file
        return error.__cause__ is not None and _may_pass(error.__cause__)
    if isinstance(error, (FeedlineError, PermissionError, IsADirectoryError, ssl.SSLCertVerificationError)):
        return False
    if (status := _status(error)) is not None:
        return status in _PASSING_STATUSES
    if isinstance(error, OSError):
        return error.errno not in _LASTING_ERRNOS
    return any(_NETWORK_CLASS.search(kind.__name__) for kind in type(error).__mro__)


def _described(error: BaseException) -> str:
    if (status := _status(error)) is not None:
        return f"status {status}"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return scrubbed(f"{type(error).__name__}: {error}")


def _final_error(error: Exception, name: str, attempts: int) -> Exception:
    if _may_pass(error):
        return StoreError(
            f"{name} could not be read in {attempts} attempts ({_described(error)}). "
            "To wait longer for the store, raise the loader's timeout."
        )
    if isinstance(error, FileNotFoundError) or _status(error) in (404, 410):
        return FileNotFoundError(errno.ENOENT, "No such file", name)
    if isinstance(error, PermissionError) or _status(error) in (401, 403):
        remedy = "Check the credentials, or whether the URL has expired"
        return PermissionError(errno.EACCES, f"The store refuses ({_described(error)}). {remedy}", name)
    return Refused(f"{name} can't be read ({_described(error)})")
