"""Output: the report alone goes to stdout, and what comes from the user's data stays text."""

import contextlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import feedline
from feedline.bars import PlainBar
from feedline.errors import FeedlineError, ShippingError, StallError, WorkerCrashError

_SELF_CONTAINED = ShippingError, StallError, WorkerCrashError
_PACKAGE = os.path.dirname(feedline.__file__) + os.sep
_OUR_FRAME = re.compile(rf'^  File "(?:{re.escape(_PACKAGE)}|<frozen ).*\n(?:    .*\n)*', re.MULTILINE)


def plain(text: str) -> str:
    """On one line, with escapes for whatever a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def say(text: str) -> None:
    PlainBar.write(plain_lines(text), sys.stderr)


def bar(description: str, **options: Any) -> PlainBar:
    """Shown only on a terminal, and gone when it closes."""
    return PlainBar(desc=description, leave=False, disable=None, miniters=0, dynamic_ncols=True, **options)


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def without_our_frames(text: str) -> str:
    return _OUR_FRAME.sub("", text + "\n").rstrip()


def traceback_of(error: BaseException) -> str:
    """An error from a worker carries its own in a note."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("feedline: raised in")]
    text = "\n".join(notes).removeprefix("feedline: ") or "".join(traceback.format_exception(error))
    return without_our_frames(text)


def account_of(error: BaseException) -> str:
    """Its traceback if that passes through the user's code, or else its message."""
    if '  File "' in (text := traceback_of(error)) and not isinstance(error, _SELF_CONTAINED):
        return text
    return str(error) if isinstance(error, FeedlineError) else f"{type(error).__name__}: {error}"


def show_warning(message: Warning | str, *details: Any) -> None:
    ours = str(message).startswith("feedline: ")
    say(str(message) if ours else warnings.formatwarning(message, *details[:3]).rstrip())


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"feedline: {without_our_frames(record.getMessage())}")


@contextlib.contextmanager
def take_over() -> Iterator[TextIO]:
    """Gives the real stdout. For good, all else goes to stderr: from Python or C, here or in workers, or at exit."""
    logger = logging.getLogger("feedline")
    logger.handlers, logger.propagate = [_Log()], False
    warnings.showwarning = show_warning  # type: ignore[assignment]
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield output
