"""Makes the jobs of one pass: gives each task its priority and, if only one worker may run it, that worker's slot."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from feedline.engine.capacity import Capacity
from feedline.engine.cursors import Cursors
from feedline.engine.jobs import Job
from feedline.engine.merging import Pace
from feedline.engine.metrics import Metrics
from feedline.engine.scheduler import Scheduler
from feedline.ipc.buffers import LocalBuffers
from feedline.tasks.task import Compute, Read, Task, weigh
from feedline.workers.pool import HERE, Answer, Snapshot
from feedline.workers.usage import Usage

_serials = itertools.count()


@dataclass
class Resources:
    """What the passes over one pool of workers share."""

    scheduler: Scheduler
    capacity: Capacity
    metrics: Metrics
    timeout: float
    buffers: LocalBuffers = field(default_factory=LocalBuffers)  # for the batches that are stacked in this process
    paces: dict[int, Pace] = field(default_factory=dict)  # by fragment


class Submitter:
    """The reorder buffers of a pass share it."""

    def __init__(self, resources: Resources, snapshot: Snapshot) -> None:
        self.resources, self.snapshot = resources, snapshot
        self.serial = next(_serials)  # the jobs of an earlier pass go first
        self.cursors = Cursors()
        self.collected_bytes = 0  # a count by which a buffer sees how much of other buffers' results its tasks carry

    def submit(self, task: Task, parts: Sequence[Task] = (), slot: int | None = None) -> Job:
        """Hand a task to the scheduler.

        Args:
            task: as it is to be sent.
            parts: the tasks that it stands for, if not only itself.
            slot: the worker that must run it, for a task that is paused there or may pause.
        """
        job, capacity = Job(task, self.snapshot, parts or [task], pin=slot), self.resources.capacity
        if isinstance(task, Read):
            job.rank = self.serial, self.cursors.turn(task)
            if capacity.workers:
                job.pin = self.cursors.reader(task, capacity.readers)
        else:
            job.rank = (
                self.serial,
                -task.fragment,
                task.start,
            )  # the results of later fragments are nearer to the consumer
            node = self.snapshot.program.fragments[task.fragment].node
            if node.in_turn and capacity.workers:
                job.pin = node.worker_for(task.start, task.items) % capacity.workers
            if task.items and not node.runs_user_code:
                self.resources.scheduler.ran_here(job, self._compute_here(task))
                return job
        self.resources.scheduler.submit(job)
        return job

    def _compute_here(self, task: Compute) -> Answer:
        """Stacking what is already here is cheaper than sending it to a worker."""
        program, began = self.snapshot.program, time.perf_counter()
        try:
            result = program.compute(task, [0, 0], self.resources.buffers.allocate)
        except Exception as error:
            return Answer(HERE, error=error)
        usage = Usage(time.perf_counter() - began)
        self.resources.metrics.record(program, task, HERE, usage)
        return Answer(HERE, result, None, weigh(result), usage)
