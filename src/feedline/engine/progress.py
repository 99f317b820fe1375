"""`progress=True`."""

from feedline.bars import PlainBar
from feedline.engine.metrics import Metrics
from feedline.tasks.indexed import Length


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
