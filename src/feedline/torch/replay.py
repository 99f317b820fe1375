"""How a new worker gets to where another was: after a crash, and when a job resumes.

With each batch, a worker reports what has changed in it. A `WorkerRecord` adds those updates up. Some states are
*restore points*, from which another worker can go on: it takes that state, and makes the few later batches again.

- For a map-style dataset nearly every state is one. If the dataset changes attributes that it doesn't save, none is for
  the first seconds of work, so that a replay brings those back too. After that they are given up, and the user is told.
- A stream has restore points only if it has a `state_dict`. Otherwise it is read again from the start of the pass.
  Either way the last batch is compared with what it was, since a stream that doesn't repeat would lose samples unseen.

There are two records of each worker. The one in `parallel.Cursor` counts the batches that the user has taken, and goes
into a state. The one in `History` counts those that have arrived, which a replacement need not make again.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.torch.attribute_watch import LOST
from feedline.torch.dataset_state import OWN_BEFORE, PASSES_SINCE, State, generators_are_same
from feedline.torch.fetching import END
from feedline.torch.messages import BatchTask, PassStart, Replay, StateUpdate, TaskResult
from feedline.torch.worker import LONGEST_REPLAY

logger = logging.getLogger("feedline")


class RestorePoint(NamedTuple):
    made: int
    state: State


class WorkerRecord(NamedTuple):
    """Where one worker is in a pass."""

    made: int
    state: State  # the latest that is known
    opened: State  # from just before the pass
    restore_point: RestorePoint
    earlier: RestorePoint  # the one before that
    has_ended: bool = False  # of a stream
    digest: int | None = None
    unsaved: str | None = None  # an attribute that keeps changing
    lost: str | None = None  # the same, if it had changed by the time of the restore point

    @classmethod
    def at(cls, made: int, state: State, lost: str | None = None) -> "WorkerRecord":
        return cls(made, state, state, RestorePoint(made, state), RestorePoint(made, state), unsaved=lost, lost=lost)

    def opening(self, update: StateUpdate) -> "WorkerRecord":
        return WorkerRecord.at(self.made, self.state | (update.changes or {}), update.unsaved or self.lost)

    def after(self, batch: Any, update: StateUpdate) -> "WorkerRecord":
        state = self.state | update.changes if update.changes else self.state
        if update.changes and OWN_BEFORE in update.changes:
            state[PASSES_SINCE] = 1
            if not self.made and self.state.get(OWN_BEFORE):  # its state from before a pass is none to go on from
                state[OWN_BEFORE], state[PASSES_SINCE] = self.state[OWN_BEFORE], self.state[PASSES_SINCE] + 1
        unsaved = update.unsaved or self.unsaved
        if batch is END:
            return self._replace(state=state, has_ended=True, unsaved=unsaved)
        made, point, earlier, lost = self.made + 1, self.restore_point, self.earlier, self.lost
        if update.is_restore_point:
            point, earlier, lost = RestorePoint(made, state), point, unsaved
        return WorkerRecord(made, state, self.opened, point, earlier, False, update.digest, unsaved, lost)

    def between_passes(self) -> "WorkerRecord":
        return WorkerRecord.at(0, self.state, self.unsaved)

    def point_to_resume_from(self) -> RestorePoint:
        """A stream that has drawn nothing is trusted to seek by its own state, as torchdata trusts it.

        One that has drawn may have shuffled at its start, which it would now do with other draws. That is checked.
        """
        if self.digest is None or generators_are_same(self.restore_point.state, self.opened):
            return self.restore_point
        return self._point_before_last_batch()

    def _point_before_last_batch(self) -> RestorePoint:
        return self.restore_point if self.restore_point.made < self.made else self.earlier

    def replays(self, worker: int, start: PassStart, keys: Sequence[Any] | None) -> list[Replay]:
        """`keys` are those of the batches since the restore point, or None for a stream."""
        if self.has_ended or not self.made:
            return [Replay(self.state)]
        if keys is not None:
            return [Replay(self.restore_point.state, self.restore_point.made, [BatchTask(worker, list(keys))])]
        from_the_start = Replay(self.opened, 0, [BatchTask(worker, range(self.made), start)], self.digest)
        made, state = self.restore_point if self.digest is None else self._point_before_last_batch()
        if not made:
            return [from_the_start]
        digest = self.digest if made < self.made else None
        return [Replay(state, made, [BatchTask(worker, range(made, self.made))], digest), from_the_start]


class _WorkerHistory:
    """What one worker, with its replacements, has delivered."""

    def __init__(self, worker: int, record: WorkerRecord, start: PassStart, keys: list[Any] | None) -> None:
        self._worker, self._record, self._start, self._keys = worker, record, start, keys
        self._birth = record.replays(worker, start, keys)
        self._tasks: list[BatchTask] | None = []  # all since its birth, for as long as they are quick to make again
        self._seconds = 0.0

    def add(self, task: BatchTask, result: TaskResult) -> None:
        record = self._record
        if task.start is not None and result.opened is not None:
            record = record.between_passes().opening(result.opened)
            self._start, self._keys = task.start._replace(rewind=None), self._keys and []
        for request, batch, update in zip(task.requests, result.value, result.updates):
            record = record.after(batch, update)
            if self._keys is not None:
                self._keys.append(request)
                if update.is_restore_point:
                    self._keys.clear()
        self._record, self._seconds = record, self._seconds + result.seconds
        if self._tasks is not None:
            self._tasks.append(task)
        if self._seconds > LONGEST_REPLAY:
            self._tasks = None

    def replays(self, task: BatchTask) -> list[Replay]:
        record = self._record
        if self._tasks == []:
            return self._birth
        if record.unsaved and self._tasks is not None:
            digest = None if record.has_ended or self._keys is not None else record.digest
            birth = self._birth[-1]
            return [birth._replace(tasks=[*birth.tasks, *self._tasks], digest=digest)]
        if lost := record.unsaved if task.start is not None else record.lost:
            logger.warning(LOST.format(lost))
        if task.start is not None:
            return [Replay(record.state)]
        if not record.made and not record.has_ended:  # it had opened the pass, and no more
            return [Replay(record.state, 0, [BatchTask(self._worker, (), self._start)])]
        return record.replays(self._worker, self._start, self._keys)


class History:
    """The memory that `StatefulWorkers` asks for. Only the thread that drives them uses it."""

    def __init__(self) -> None:
        self._workers: list[_WorkerHistory] = []

    def begin(self, records: Sequence[WorkerRecord], start: PassStart, keys: Sequence[list[Any] | None]) -> None:
        """Say where each worker starts, before its first task."""
        self._workers = [_WorkerHistory(worker, record, start, keys[worker]) for worker, record in enumerate(records)]

    def record(self, task: BatchTask, result: TaskResult) -> None:
        self._workers[task.worker].add(task, result)

    def for_new_worker(self, task: BatchTask) -> BatchTask:
        replays = self._workers[task.worker].replays(task)
        return task._replace(replays=[each for each in replays if each.state or each.made or each.tasks])
