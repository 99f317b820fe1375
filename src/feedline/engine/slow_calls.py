"""Finds a slow sample among calls that are too short for each to be timed.

A worker times single calls only as often as stays cheap (`workers/usage.py`), so among short calls it would miss the
rare slow one. But at each tick the dispatcher reads every busy worker's mark anyway, to notice stalls. A mark that is
seen at two ticks is a slow call, and that costs the workers nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from feedline.engine.metrics import Metrics
from feedline.engine.scheduler import Scheduler
from feedline.tasks.program import Program
from feedline.tasks.task import Task
from feedline.workers.pool import Progress


class _Sighting(NamedTuple):
    """Of a worker at one mark. It holds no job, whose error would keep the catcher's frames, and so the loader."""

    program: Program
    task: Task
    progress: Progress
    since: float


class SlowCalls:
    """Adds what it finds to the metrics' slowest samples."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self._scheduler, self._metrics = scheduler, metrics
        self.sightings: dict[int, _Sighting] = {}  # by slot

    def look(self, progress: Mapping[int, Progress], last_look: float, now: float) -> None:
        """`progress` is that of the busy workers. A call that has ended took at least until `last_look`."""
        for slot, (program, task, seen, since) in list(self.sightings.items()):
            if progress.get(slot) != seen:
                del self.sightings[slot]
                if self._metrics.is_slow(last_look - since):
                    self._metrics.note_slow(last_look - since, *program.locate(task, seen.mark, seen.origin))
        for slot, seen in progress.items():
            if seen.mark and slot not in self.sightings and (job := self._scheduler.running(slot)) is not None:
                self.sightings[slot] = _Sighting(job.snapshot.program, job.task, seen, now)
