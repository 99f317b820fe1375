"""`progress=True`."""

import threading
from typing import Any

from tqdm.auto import tqdm

from feedline.engine.metrics import Metrics
from feedline.tasks.indexed import Length


class PlainBar(tqdm):  # type: ignore[type-arg]
    """Without tqdm's thread, and without its lock between processes, which can start a process of its own."""

    monitor_interval = 0
    _lock: Any = threading.RLock()


class Bar:
    """It closes when it is dropped."""

    def __init__(self, metrics: Metrics, epoch: int, position: int, length: Length) -> None:
        total = length if isinstance(length, int) else None
        self._bar = PlainBar(desc=f"epoch {epoch}", total=total, initial=position, unit="batch", miniters=1)
        self._metrics, self._before = metrics, (metrics.waited, metrics.seconds)

    def show(self, position: int) -> None:
        if self._bar.update(position - self._bar.n):
            waited, seconds = self._metrics.waited - self._before[0], self._metrics.seconds - self._before[1]
            self._bar.set_postfix_str(f"waiting {waited / max(seconds, 1e-9):.0%}", refresh=False)

    def __del__(self) -> None:
        self._bar.close()
