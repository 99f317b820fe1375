"""A timeline in the Trace Event format, which Perfetto opens. The file is whole after every event."""

import contextlib
import json
import logging
import os
import threading
import time
import weakref
from typing import Any

from feedline.shortages import remedy
from feedline.tasks.task import Task
from feedline.workers.pool import READERS
from feedline.workers.usage import Usage

logger = logging.getLogger("feedline")

_CONSUMER, _STACKING = -2, -1


class Trace:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._process, self._began, self._lock = os.getpid(), time.time(), threading.Lock()
        self._tracks: dict[int, int] = {}  # when the last span of each ends
        self._last_wait: tuple[float, int] | None = None
        weakref.finalize(self, self._file.close)
        self._file.write(
            b'{"traceEvents": [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "feedline"}}]}'
        )

    def consumer(self, name: str, seconds: float, position: int) -> None:
        """It has just waited this long."""
        now = time.time()
        if self._last_wait is not None and self._last_wait[1] < position:
            ended, first = self._last_wait
            self._span(_CONSUMER, "your steps", ended, now - seconds - ended, {"batches": position - first})
        self._span(_CONSUMER, name, now - seconds, seconds, {"position": position})
        self._last_wait = now, position

    def task(self, name: str, task: Task, slot: int, usage: Usage) -> None:
        details = {"start": task.start, "stop": task.stop, **{stage: f"{s * 1e3:.3f} ms" for stage, s in usage.stages}}
        self._span(slot, name, usage.began or time.time() - usage.seconds, usage.seconds, details)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _span(self, slot: int, name: str, began: float, seconds: float, details: dict[str, Any]) -> None:
        track = {"pid": 1, "tid": slot - _CONSUMER + 2}
        if slot not in self._tracks:
            label = {_CONSUMER: "consumer", _STACKING: "in this process"}.get(slot)
            label = label or (f"worker {slot}" if slot < READERS else f"reader {slot - READERS}")
            self._write({"name": "thread_name", "ph": "M", **track, "args": {"name": label}})
        # Perfetto drops a span that overlaps another, as it might by the rounding of two clocks.
        start = max(round((began - self._began) * 1e6), self._tracks.get(slot, 0))
        end = self._tracks[slot] = max(start, round((began + seconds - self._began) * 1e6))
        self._write({"name": name, "ph": "X", **track, "ts": start, "dur": end - start, "args": details})

    def _write(self, event: dict[str, Any]) -> None:
        if os.getpid() == self._process:
            with self._lock:
                if not self._file.closed:
                    self._append(f",\n{json.dumps(event)}]}}".encode())

    def _append(self, data: bytes) -> None:
        end = self._file.seek(-2, os.SEEK_END)
        try:
            while data:  # on a full disk one write is short, and only the next says why
                data = data[self._file.write(data) :]
        except OSError as error:  # which is no reason to end the training
            logger.error("the trace %s ends here: %s: %s", self._file.name, error, remedy(error) or "check its disk.")
            with self._file, contextlib.suppress(OSError):
                self._file.truncate(self._file.seek(end))
                self._file.write(b"]}")
