"""Stacks of stuck or dead workers, cut down to the user's code and any wait for a store.

A thread's stack is read directly. A process's is parsed from what faulthandler wrote to its log, on a crash or on
request.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterable

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_USERS = (PACKAGE, os.path.join(os.path.dirname(os.__file__), "multiprocessing", "process.py"))
_STORE_FILE = re.compile(r"feedline[/\\]sources[/\\](fetcher|files|retries|shard_cache)\.py")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$(?!\n    )', re.MULTILINE)


def _format(frames: Iterable[traceback.FrameSummary]) -> str:
    frames = list(frames)
    ours = [index for index, frame in enumerate(frames) if frame.filename.startswith(PACKAGE)]
    users = [frame for frame in frames[ours[0] if ours else 0 :] if _is_shown(frame.filename)]
    return "".join(traceback.format_list(users or frames)).rstrip()


def _is_shown(filename: str) -> bool:
    return not filename.startswith(_NOT_USERS) or waits_for_store(filename)


def waits_for_store(stack: str) -> bool:
    """Whether it is in feedline's own reading of files, where a stall is the fault of the store and of no sample."""
    return _STORE_FILE.search(stack) is not None


def with_source(stack: str) -> str:
    """Adds the lines of code that another machine had no file for."""
    return _BARE_FRAME.sub(lambda frame: _format([traceback.FrameSummary(frame[1], int(frame[2]), frame[3])]), stack)


def of_thread(ident: int | None) -> str:
    """Where a thread of this process is now, or nothing if it has ended."""
    frame = sys._current_frames().get(ident or 0)
    return "" if frame is None else _format(traceback.extract_stack(frame))


def from_fault_log(text: str) -> str:
    """The stack that crashed, or else the last one. faulthandler lists the main thread last, innermost call first."""
    if "Fatal Python error" in text and (crashed := re.findall(r"^Current thread 0x.*(?:\n .*)*", text, re.MULTILINE)):
        text = crashed[-1]
    threads = [frames for part in re.split(r"\n(?=\S)", text) if (frames := _FRAME.findall(part))]
    calls = threads[-1][::-1] if threads else []
    return _format(traceback.FrameSummary(file, int(line), name) for file, line, name in calls)
