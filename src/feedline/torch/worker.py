"""What runs in a worker process: it looks like one of torch's, makes batches, and reports what each one changed.

As in torch, a worker is seeded once, and its generators and its copy of the dataset run on from batch to batch. So its
tasks must come in sequence, and a new worker must first catch up with the one that it replaces (`replay.py`).
"""

import logging
import random
import time
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed
from feedline.data.structure import size_of
from feedline.engine import MARK, ORIGIN, READERS, TaskContext
from feedline.torch import stock
from feedline.torch.collation import stack_privately
from feedline.torch.dataset_state import HAS_WORKED, OWN, OWN_BEFORE, PASSES_SINCE, DatasetState
from feedline.torch.digests import digest_of
from feedline.torch.fetching import END, FetchSpec, Marks
from feedline.torch.messages import BatchTask, CaughtUp, PassStart, Replay, StateUpdate, TaskResult
from feedline.torch.observing import fetcher_for

logger = logging.getLogger("feedline")

LONGEST_REPLAY = 10.0  # seconds of work that are done again rather than lose state that can't be saved

_SAVING_SHARE, _SAVING_ADVANCE = 0.05, 0.01  # of a worker's time may go on saving states, and these seconds more


@dataclass(eq=False)
class WorkerSetup:
    """What each worker is told. It travels with the dataset, so `dataset` is the very one that is read."""

    dataset: Any
    workers: int
    base_seed: int
    init: stock.InitFunction | None
    collators: dict[Any, Any]  # what the user has added to torch's `default_collate_fn_map`

    def assume(self, slot: int) -> None:
        """Set this process up as torch does its worker of this number."""
        is_reader = slot >= READERS  # a pipeline's stream is read once, and must not take only one worker's part
        number = 0 if is_reader else slot % max(1, self.workers)  # the commands may start more workers
        torch.set_num_threads(1)
        self.seed(number)
        if self.workers:
            stock.set_worker_info(number, 1 if is_reader else self.workers, self.base_seed + number, self.dataset)
            stock.pass_for_a_child(number)
            stock.collators.update({torch.Tensor: stack_privately, **self.collators})
            if self.init is not None:
                self.init(number)

    def seed(self, number: int) -> None:
        random.seed(self.base_seed + number)
        torch.manual_seed(self.base_seed + number)
        high, low = divmod(self.base_seed, 1 << 32)
        np.random.seed(np.random.SeedSequence([number, low, high, 0]).generate_state(4))


class Handler:
    """What `StatefulWorkers` runs in each worker. Until `set_up`, it holds only what must travel."""

    def __init__(self, spec: FetchSpec, setup: WorkerSetup, persists: bool) -> None:
        self.name = spec.name
        self._spec, self._setup, self._persists = spec, setup, persists
        self._worker: Worker | None = None

    def set_up(self, worker: int) -> None:
        self._setup.assume(worker)
        self._worker = Worker(self._spec, self._persists)

    def lay_out(self, task: BatchTask, context: TaskContext) -> tuple[list[Any], Callable[[], TaskResult]]:
        stages = f"catching up with the worker before, in {self.name}", f"the start of {self.name}"
        catching_up, opening = (context.marks(stage, [NOTHING]).start for stage in stages)
        marks = [self._spec.marks(request, context) for request in task.requests]

        def run() -> TaskResult:
            assert self._worker is not None
            if task.replays:
                context.progress[MARK] = catching_up
            caught_up = self._worker.catch_up(task, context.progress)
            context.progress[MARK] = opening
            return self._worker.deliver(task, marks, context, caught_up)

        return [key for each in marks for key in each.keys], run


class Worker:
    """With `persists`, the state after any batch may be the one that the next pass begins from, so none is left out."""

    def __init__(self, spec: FetchSpec, persists: bool) -> None:
        self._spec, self._persists = spec, persists
        self._fetcher = fetcher_for(spec, in_worker=True)
        self._state = DatasetState(self._fetcher)
        self._is_first = True  # the next batch is this pass's first here
        self._has_worked = False
        self._unsaved: str | None = None
        self._working = self._saving = 0.0  # seconds

    def deliver(self, task: BatchTask, marks: Sequence[Marks], context: TaskContext, caught_up: CaughtUp) -> TaskResult:
        began, batches, updates = time.perf_counter(), [], []
        opened = None if task.start is None else self._start(task.start)
        may_be_overwritten = len(marks) > 1 and not self._fetcher.makes_copies
        for request, its_marks in zip(task.requests, marks):
            was_open = self._fetcher.iterator is not None
            batch = self._read(request, its_marks, context)
            batches.append(copy_value(batch) if may_be_overwritten and batch is not END else batch)
            updates.append(self._update(batch, was_open))
            if batch is END:
                break
        failures = [failure for batch in batches if type(batch) is Failed for failure in batch.failures]
        size = size_of(batches[0]) if batches and not failures else 0
        return TaskResult(batches, failures, task.worker, opened, updates, caught_up, time.perf_counter() - began, size)

    def _start(self, start: PassStart) -> StateUpdate:
        if start.rewind is not None:
            self._state.set_generators(start.rewind)
        if start.pipe_seed is not None:
            data.graph_settings.apply_random_seed(self._spec.dataset, torch.Generator().manual_seed(start.pipe_seed))
        self._fetcher.iterator, self._is_first = None, True
        self._state.own.begin_anew()
        update = StateUpdate(self._state.changes(), True, None if self._state.last_own else self._unsaved)
        self._fetcher.open()
        return update

    def _read(self, request: Any, marks: Marks, context: TaskContext) -> Any:
        began = time.perf_counter()
        batch = self._fetcher.read(request, marks, context)
        self._working += time.perf_counter() - began
        return batch

    def _update(self, batch: Any, was_open: bool) -> StateUpdate:
        """`was_open` says that a stream had not ended before this batch."""
        state, is_first = self._state, self._is_first
        digest = digest_of(batch) if self._spec.is_stream and type(batch) is not Failed else None
        can_afford = self._saving < _SAVING_SHARE * self._working + _SAVING_ADVANCE
        if not (self._persists or is_first or can_afford):
            return StateUpdate(digest=digest)
        # In CPU time, or a busy machine would make saving look dear.
        began, own_before = time.thread_time(), state.last_own
        is_whole = self._look_at_attributes()
        changes = state.changes()
        if not is_first:  # which includes a survey of the dataset
            self._saving += time.thread_time() - began
        has_own = state.last_own is not None
        if self._spec.is_stream:  # only its own state can tell where its iterator is
            is_restore_point = has_own and self._fetcher.iterator is not None
            if has_own and was_open and self._persists:
                changes[OWN_BEFORE] = own_before
            # A stream may use up what it reads, so it is set up by a needless batch only for its generators' sake.
            may_have_seeded = state.has_generators and not is_whole and not has_own
            if is_first and (state.has_new_generators or may_have_seeded):
                changes[HAS_WORKED] = True
        else:
            is_restore_point = is_whole or has_own or self._working > LONGEST_REPLAY
            if is_first and (state.has_generators or not is_whole):
                changes[HAS_WORKED] = True
        return StateUpdate(changes, is_restore_point, None if has_own else self._unsaved, digest)

    def _look_at_attributes(self) -> bool:
        """Whether the generators are all that has changed. What a worker's first batch changes is taken for set-up."""
        changed = self._unsaved or self._state.attributes.changed()
        if self._has_worked:
            self._unsaved = changed
        if self._is_first:
            self._state.look_again()
        self._has_worked, self._is_first = True, False
        return changed is None

    def catch_up(self, task: BatchTask, progress: MutableSequence[int]) -> CaughtUp:
        """Try the task's replays in turn, until one gives the batch that it has to."""
        context, caught_up = TaskContext(_Ticking(progress)), True  # type: ignore[arg-type]
        for replay in task.replays:
            if caught_up is not True:
                logger.warning("%s didn't seek to the same batch, so it is read from its start", self._spec.name)
            if (caught_up := self._replay(replay, task, context)) is True:  # type: ignore[assignment]
                break
        progress[ORIGIN] = 0
        return caught_up

    def _replay(self, replay: Replay, task: BatchTask, context: TaskContext) -> CaughtUp:
        state, fetcher = replay.state, self._fetcher
        requests = [request for each in (*replay.tasks[:1], task) for request in each.requests[:1]]
        # The dataset's set-up must not come later, and undo the state.
        if state.get(HAS_WORKED) and self._spec.is_stream:
            self._redo(BatchTask(task.worker, range(1), PassStart()), context)
        elif state.get(HAS_WORKED) and requests:
            self._redo(BatchTask(task.worker, requests[:1]), context)
        fetcher.iterator, fetcher.may_be_spent = None, False
        if replay.made:
            self._seek(state.get(OWN))
        elif state.get(OWN_BEFORE):
            # A stream that is given a state goes on from it, so for a new pass it must first have ended the old one.
            self._seek(state[OWN_BEFORE])
            for number in range(state[PASSES_SINCE]):
                self._redo(BatchTask(task.worker, range(1), PassStart() if number else None), context)
        elif state.get(OWN):
            self._state.own.load(state[OWN])
            fetcher.may_be_spent = True
        self._state.set_generators(state)
        last = END
        for each in replay.tasks:
            last = self._redo(each, context)
        self._state.forget_what_was_told()
        if replay.digest is None:
            return True
        return END if last is END else digest_of(last) == replay.digest

    def _seek(self, own: bytes | None) -> None:
        self._state.own.load(own)
        self._fetcher.open()
        self._state.own.load_into(self._fetcher.iterator, own)

    def _redo(self, task: BatchTask, context: TaskContext) -> Any:
        """Run a task for its effects alone, and give its last batch."""
        batch = END
        if task.start is not None:
            self._start(task.start)
        for request in task.requests:
            # A long replay would otherwise keep the marks of all its samples.
            own_context = TaskContext(context.progress)
            batch = self._read(request, self._spec.marks(request, own_context), own_context)
            if self._is_first or not self._unsaved:
                self._look_at_attributes()
        return batch


class _Ticking:
    """Stands for a task's progress during a replay. Each call moves it on, so that no stall is seen."""

    def __init__(self, progress: MutableSequence[int]) -> None:
        self._progress, self._words = progress, [0, 0]

    def __getitem__(self, index: int) -> int:
        return self._words[index]

    def __setitem__(self, index: int, value: int) -> None:
        self._words[index] = value
        self._progress[ORIGIN] += 1
