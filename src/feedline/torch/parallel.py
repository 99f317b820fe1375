"""A DataLoader's workers, seen from the user's thread: batch k is a task for worker k modulo their number.

Each worker is kept `prefetch_factor` tasks ahead. A task is one batch, so a dataset is read exactly as far ahead as
torch reads it. Only where both the workers and the training loop need mere microseconds for a batch, and the messages
would be the cost, does a task hold several. Persistent workers that have so run ahead of torch's when a pass is
broken off are rewound to where those would be.

All tasks go through one pass of the engine, which lasts for as long as the workers do. Its results come in the order in
which the tasks were submitted, and wait in their worker's queue until it is that worker's turn.
"""

import itertools
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.engine import Engine, StatefulWorkers
from feedline.errors import WorkerCrashError
from feedline.torch import advice
from feedline.torch.checkpoint import SavePoint
from feedline.torch.dataset_state import OWN
from feedline.torch.duplicates import DuplicateWatch
from feedline.torch.fetching import END, FetchSpec
from feedline.torch.messages import BatchTask, PassStart, StateUpdate, TaskResult
from feedline.torch.replay import History, WorkerRecord
from feedline.torch.sampling import KeyQueue
from feedline.torch.worker import Handler, WorkerSetup

NOTICE = 5.0  # seconds that torch gives a worker to finish its batch, which may be writing a file

_TASK_SECONDS, _TASK_BYTES, _MOST_IN_A_TASK = 0.008, 4 << 20, 128
_PROOF = 8  # batches that must have been quick for each one that a task holds


class TaskSizer:
    """How many batches go into one task. It is remembered from pass to pass."""

    def __init__(self) -> None:
        self.batches = 1
        self._seen = self._taken = 0
        self._since: tuple[float, float] | None = None

    def count(self) -> None:
        self._taken += 1

    def update(self, result: TaskResult, workers: int, waited: float) -> None:
        """`waited` is the user's waiting so far. The rest of the time since the last update was the training's."""
        if not result.updates or self._taken < workers:
            return
        now, since, taken = time.perf_counter(), self._since, self._taken
        self._since, self._seen, self._taken = (now, waited), self._seen + taken, 0
        if since is not None:
            training = (now - since[0] - (waited - since[1])) / taken
            by_time = _TASK_SECONDS / max(result.seconds / len(result.updates), training * workers, 1e-6)
            by_size = _TASK_BYTES / max(result.size, 1)
            proven = (self._seen - _PROOF * _PROOF) / _PROOF
            self.batches = max(1, int(min(by_time, by_size, proven, _MOST_IN_A_TASK)))

    def pause(self) -> None:
        """The time between two passes is no step's."""
        self._since, self._taken = None, 0


@dataclass
class _Queue:
    """One worker's batches, from their keys to the user."""

    keys: deque[Any] = field(default_factory=deque)  # drawn, and not yet submitted
    submitted: int = 0  # batches of this pass
    start: PassStart | None = None  # goes with the next task
    arrived: deque[tuple[Any, StateUpdate]] = field(default_factory=deque)
    has_ended: bool = False  # its stream's end has arrived


class Cursor:
    """How far the user has got. It is kept for `state_dict`, so it holds neither workers nor batches."""

    def __init__(self, position: int, records: Sequence[WorkerRecord], turn: int) -> None:
        self.position, self.records, self.turn = position, list(records), turn
        self._latest: tuple[int, WorkerRecord] | None = None  # the worker of the latest batch, as it was before that

    def advance(self, batch: Any, update: StateUpdate) -> None:
        worker, record = self._latest = self.turn, self.records[self.turn]
        self.records[worker] = record.after(batch, update)
        self.position, self.turn = self.position + (batch is not END), (worker + 1) % len(self.records)

    def fill_in(self, point: SavePoint) -> SavePoint:
        return point._replace(position=self.position, workers=tuple(self.records), turn=self.turn)

    def before_latest(self, point: SavePoint) -> SavePoint:
        assert self._latest is not None
        (worker, record), records = self._latest, self.records.copy()
        records[worker] = record
        return point._replace(position=self.position - 1, workers=records, turn=worker)


class Beginning(NamedTuple):
    """Where the workers are when a pass opens."""

    cursor: Cursor
    keys_since: Sequence[list[Any] | None]  # for each worker, of its batches since its restore point; None for a stream
    unwanted: int  # batches to drop first
    duplicates: DuplicateWatch


class ParallelBatches:
    """A `BatchSource` that takes the dataset when it is made, and ends the workers when it is dropped.

    `open` begins each pass.
    """

    cursor: Cursor
    _duplicates: DuplicateWatch
    _results: Iterator[TaskResult]

    def __init__(self, engine: Engine, spec: FetchSpec, setup: WorkerSetup, persists: bool, sizer: TaskSizer) -> None:
        self.has_failed = False
        self._engine, self._spec, self._persists, self._sizer = engine, spec, persists, sizer
        self._keys: KeyQueue | None = None
        self._queues: list[_Queue] = []
        self._inbox: deque[TaskResult] = deque()
        self._depth = self._dealt = self._unanswered = self._unwanted = 0
        self._can_rewind = True
        self._overshot: set[int] = set()  # workers that have made more batches than torch's would have
        self._resumed: set[int] = set()  # workers that have yet to show that they are where a state says
        self._is_broken = False  # an error has ended the workers, or Ctrl-C has come in the middle of a change here
        self._history = History()
        has_memory = spec.tap is None or spec.is_stream  # an observed pass goes on past a sample that crashes
        roots = [("dataset", spec.dataset), ("collate_fn", spec.collate_fn), ("worker_init_fn", setup.init)]
        self._dismiss = weakref.finalize(self, engine.dismiss_workers, NOTICE)
        self._workers: StatefulWorkers[BatchTask, TaskResult] = StatefulWorkers(
            engine, Handler(spec, setup, persists), roots, self._history if has_memory else None
        )

    @property
    def is_open(self) -> bool:
        return bool(self._queues)

    @property
    def can_go_on(self) -> bool:
        """Whether these workers can make another pass."""
        return self._persists and self.is_open and self._is_sound

    @property
    def _is_sound(self) -> bool:
        return self._dismiss.alive and not self._is_broken and not self._workers.are_dismissed

    def open(self, beginning: Beginning, keys: KeyQueue | None, start: PassStart, depth: int) -> None:
        """A later pass must begin where `rest` has said. `depth` is the loader's `prefetch_factor`."""
        self.cursor, keys_since, self._unwanted, self._duplicates = beginning
        if not self.is_open:
            self._resumed = {worker for worker, record in enumerate(self.cursor.records) if record.made}
            self._history.begin(self.cursor.records, start, keys_since)
            self._results = self._workers.begin()
        self._keys, self._depth, self._dealt = keys, depth, self.cursor.position
        self._queues = [_Queue(submitted=record.made, has_ended=record.has_ended) for record in self.cursor.records]
        self._sizer.pause()
        for worker, (queue, record) in enumerate(zip(self._queues, self.cursor.records)):
            if not record.made and not record.has_ended:
                queue.start = start._replace(rewind=record.state if worker in self._overshot else None)
        for _ in range(depth):  # round by round, as results come in the order of their tasks
            for worker in self._in_turn(self.cursor.turn):
                self._top_up(worker, most=1)
        for worker, queue in enumerate(self._queues):
            if queue.start is not None:  # it has no batch to make, but torch would set it up all the same
                self._submit(worker, 0)

    def next(self) -> Any:
        """The next batch, a `Failed`, or END. The keys that torch would have drawn by now must have been drawn."""
        while self._unwanted:
            if self._take() is END:
                position, self._unwanted = self.cursor.position + self._unwanted, 0
                raise advice.ends_too_soon(self._spec.name, position)
            self._unwanted -= 1
        return self._take()

    def _take(self) -> Any:
        if self.has_failed:
            return END
        if self._is_broken:
            self.has_failed = True
            raise advice.broken_off("this pass")
        cursor = self.cursor
        while self._has_more():
            worker = cursor.turn
            queue = self._queues[worker]
            if cursor.records[worker].has_ended:
                cursor.turn = (worker + 1) % len(self._queues)
                continue
            if not queue.arrived:
                self._top_up(worker)
            while not queue.arrived:
                self._receive()
            batch, update = queue.arrived[0]
            if not cursor.records[worker].made and self._duplicates.is_unwanted(worker, update, self._spec):
                batch = END
            self._is_broken = True
            del queue.arrived[0]
            cursor.advance(batch, update)
            self._sizer.count()
            self._top_up(worker)
            self._is_broken = False
            if batch is not END:
                return batch
        self._drain()
        return END

    def _has_more(self) -> bool:
        if self._keys is not None:
            return self.cursor.position < self._keys.key_log.drawn
        return not all(record.has_ended for record in self.cursor.records)

    def _in_turn(self, first: int) -> list[int]:
        return [(first + step) % len(self._queues) for step in range(len(self._queues))]

    def _top_up(self, worker: int, most: int = sys.maxsize) -> None:
        """Give a worker the tasks that it lacks, or `most` of them."""
        queue, size = self._queues[worker], self._sizer.batches if self._can_rewind else 1
        wanted = self.cursor.records[worker].made + self._depth * size
        while most and queue.submitted < wanted and not queue.has_ended and (count := self._available(worker, size)):
            self._submit(worker, count)
            most -= 1

    def _available(self, worker: int, count: int) -> int:
        """How many of this many batches can be submitted now."""
        keys, queues = self._keys, self._queues
        if keys is None:
            return count
        if count > 1:
            keys.draw_ahead((queues[worker].submitted + count) * len(queues))
        while keys.drawn:
            queues[self._dealt % len(queues)].keys.append(keys.drawn.popleft())
            self._dealt += 1
        return min(count, len(queues[worker].keys))

    def _submit(self, worker: int, count: int) -> None:
        queue = self._queues[worker]
        requests: Sequence[Any] = range(queue.submitted, queue.submitted + count)
        if self._keys is not None:
            requests = [queue.keys.popleft() for _ in requests]
        self._workers.submit(worker, BatchTask(worker, requests, queue.start))
        queue.submitted, queue.start, self._unanswered = queue.submitted + count, None, self._unanswered + 1

    def _receive(self) -> None:
        try:
            if not self._inbox:  # in one call, so that Ctrl-C can't come between taking a result and keeping it
                self._inbox.extend(itertools.islice(self._results, 1))
            self._is_broken = True
            self._file(self._inbox.popleft())
            self._is_broken = False
        except Exception:
            self._is_broken = self.has_failed = True
            self.close(notice=None)
            raise
        except BaseException:  # whoever presses Ctrl-C doesn't want to wait for a slow sample
            if self._dismiss.detach():
                self._dismiss = weakref.finalize(self, self._engine.dismiss_workers)
            raise

    def _file(self, result: TaskResult) -> None:
        worker, records = result.worker, self.cursor.records
        queue, self._unanswered = self._queues[worker], self._unanswered - 1
        if result.caught_up is not True:
            self._report_other_batch(result)
        self._resumed.discard(worker)
        if result.opened is not None:
            records[worker] = records[worker].opening(result.opened)
        if not queue.has_ended:
            queue.arrived += zip(result.value, result.updates)
            queue.has_ended = bool(result.value) and result.value[-1] is END
        if self._persists and self._can_rewind:  # only generators can be put back
            self._can_rewind = not any(update.unsaved or (update.changes or {}).get(OWN) for update in result.updates)
        self._sizer.update(result, len(records), self._engine.seconds_waited)

    def _report_other_batch(self, result: TaskResult) -> None:
        if result.worker not in self._resumed:
            text = advice.unrepeatable(self._spec.name, "this pass can't go on without losing or repeating samples")
            raise WorkerCrashError(f"worker {result.worker} died, and {text}")
        if result.caught_up is END:
            raise advice.ends_too_soon(self._spec.name, self.cursor.position)
        advice.warn_of_other_batches(self._spec.name)

    def _drain(self) -> None:
        while self._unanswered:
            self._receive()

    def rest(self, point: SavePoint) -> list[WorkerRecord]:
        """The workers as torch's would be if the user took nothing more. `point` may say that the user is behind."""
        records = list(self.cursor.records)
        if self._is_sound:
            due = self._due(point if point.workers else self.cursor.fill_in(point))
            for worker, queue in enumerate(self._queues):
                if not queue.has_ended and (count := self._available(worker, max(0, due[worker] - queue.submitted))):
                    self._submit(worker, count)
            self._drain()
            records = list(self.cursor.records)
            self._overshot = {worker for worker, queue in enumerate(self._queues) if queue.submitted > due[worker]}
            for worker, queue in enumerate(self._queues):
                for batch, update in itertools.islice(queue.arrived, max(0, due[worker] - records[worker].made)):
                    records[worker] = records[worker].after(batch, update)
        return [record.between_passes() for record in records]

    def _due(self, point: SavePoint) -> list[int]:
        """How many batches torch would have asked of each worker: its lead is dealt round those that haven't ended."""
        assert point.workers is not None
        due = [record.made for record in point.workers]
        going = [worker for worker in self._in_turn(point.turn) if not point.workers[worker].has_ended]
        for worker in itertools.islice(itertools.cycle(going), self._depth * len(due)):
            due[worker] += 1
        return due

    def close(self, notice: float | None = NOTICE) -> None:
        if self._dismiss.detach():
            self._engine.dismiss_workers(notice)
