"""Reads a case as an unruly user would, and checks all that comes."""

import itertools
import json
import random
import re
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import feedline as fl
from soak.cases import SHORT_TIMEOUT, Case, Epoch, State, digest, saved
from soak.faults import Saboteur, interrupted_next

_END = b"the end"
_MOST_KILLS = 12  # that one sample survives


class _BrokenOff(Exception):
    """Ctrl-C has ended a pass that need not go on after one."""


class Consumer:
    def __init__(self, case: Case, rng: random.Random, saboteur: Saboteur) -> None:
        self.case, self.tally = case, Counter[str]()
        self.history: deque[str] = deque(maxlen=12)
        self.alive_at: float | None = None  # when it last got anywhere, while it runs
        self._rng, self._saboteur = rng, saboteur
        case.write_files()
        self._epochs = case.expected()
        steps = max(10, sum(len(epoch.steps) for epoch in self._epochs))
        self._whims = rng.choice([0, 2, 6]) / steps  # the chance of leaving a pass, at each batch
        self._interrupts = rng.choice([0, 0.3, 0.8])
        if not case.goes_on_after_ctrl_c:  # each then costs a resume
            self._interrupts = min(0.5, 10 * self._interrupts / steps)
        self._state_before_ctrl_c: State | None = None
        self._kept: list[tuple[Any, bytes]] = []
        self._pass_began = deque([0, 0], maxlen=2)  # in blows; a frozen loader starts a pass during the one before
        self._was_interrupted = False
        self._pool_size: int | None = None

    def run(self) -> None:
        self.alive_at = time.monotonic()
        self._loader = self._insist(self.case.loader)
        try:
            if (state := self._epochs[0].state) is not None:
                self._insist(lambda: self._loader.load_state_dict(state))
            for epoch in self._epochs:
                self._read_epoch(epoch)
            self._leave_loader()
        except BaseException:
            self._loader.close()
            raise
        finally:
            self.alive_at = None
        assert all(digest(batch) == wanted for batch, wanted in self._kept), "a batch changed while it was kept"
        self.tally["batches kept"] += len(self._kept)
        self._kept.clear()

    def _note(self, event: str, detail: object = "") -> None:
        self.tally[event] += 1
        self.history.append(f"{event} {detail}")

    def _leave_loader(self) -> None:
        trace = self.case.options.get("trace")
        if trace or self._rng.random() < 0.7:  # or it is only dropped
            self._loader.close()
        assert not trace or json.loads(trace.read_bytes())["traceEvents"]
        del self._loader

    def _read_epoch(self, epoch: Epoch) -> None:
        at: int | None = 0
        while at is not None:
            self._pass_began.append(len(self._saboteur.blows))
            self._note("passes", f"of epoch {epoch.number} from step {at}")
            if (at := self._read_pass(epoch, at)) is not None:
                at = self._resume(epoch, at)

    def _read_pass(self, epoch: Epoch, first: int) -> int | None:
        """How many steps were behind it when it broke off, or None if the next pass is the next epoch's."""
        at, self._was_interrupted = first, False
        try:
            batches = self._next(map(iter, itertools.repeat(self._loader)))  # torch's loader forks here
            for at in range(first, len(epoch.steps) + 1):
                if at > first and self._rng.random() < self._whims:
                    self._note("passes abandoned", f"before step {at}")
                    return at if self._rng.random() < 0.7 or not self.case.epochs_are_independent else None
                self._check(batches, at, epoch.steps[at].digest if at < len(epoch.steps) else _END)
        except fl.FeedlineError as error:
            self._note(self._excuse(error), f"at step {at}")
            return at
        except _BrokenOff:
            return at
        return None

    def _check(self, batches: Iterator[Any], at: int, wanted: bytes | None) -> None:
        found: bytes | None
        try:
            found = digest(batch := self._next(batches))
        except (StopIteration, ZeroDivisionError) as error:
            found, batch = _END if isinstance(error, StopIteration) else None, repr(error)
        assert found == wanted, f"step {at} should be {wanted or 'an error'!r}, but is {batch!r:.300}"
        self.alive_at = time.monotonic()
        self._saboteur.note_progress()
        if found not in (None, _END):
            self.tally["batches"] += 1
            self._use(batch, found)

    def _next(self, batches: Iterator[Any]) -> Any:
        while threading.current_thread() is threading.main_thread() and self._rng.random() < self._interrupts:
            state = None if self.case.goes_on_after_ctrl_c else saved(self._loader)
            try:
                return interrupted_next(batches, 10 ** self._rng.uniform(-5.5, -2))
            except KeyboardInterrupt as interrupt:
                places = [
                    f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(interrupt.__traceback__)
                ]
                self._note("interrupted", " > ".join(places[2:-1]))
                self._was_interrupted, self._state_before_ctrl_c = True, state
            if state is not None:
                raise _BrokenOff
        return next(batches)

    def _use(self, batch: Any, found: bytes) -> None:
        roll = self._rng.random()
        if roll < 0.1:
            self._kept.append((batch, found))
            return
        for leaf in batch.values() if isinstance(batch, dict) else [batch]:
            if isinstance(leaf, np.ndarray):
                leaf.fill(113)  # it is ours to change
            elif hasattr(leaf, "fill_"):
                leaf.fill_(113)
        if roll > (0.7 if self.case.is_tuned else 0.98):
            self._read_stats()
        elif roll > 0.96:
            time.sleep(0.005)  # for the prefetch to fill up

    def _read_stats(self) -> None:
        stats, before = self._loader.stats(), self._pool_size
        assert stats.batches > 0 and 0 <= stats.waited <= 1 and str(stats), stats
        self._pool_size = stats.workers
        if before is not None and stats.workers != before:
            self._note(f"pools seen to {'grow' if stats.workers > before else 'shrink'}")

    def _resume(self, epoch: Epoch, at: int) -> int:
        """Load the loader's own state, into it or into a new one, and say from which step that goes on."""
        while at and epoch.steps[at - 1].digest is None:  # a batch that raised is tried again
            at -= 1
        state, self._state_before_ctrl_c = self._state_before_ctrl_c or self._insist(lambda: saved(self._loader)), None
        wanted = epoch.steps[at - 1].state if at else epoch.state
        assert wanted in (None, state), f"before step {at} the state should be\n{wanted}, but is\n{state}"
        self._note("resumes")
        if self._rng.random() < 0.4:
            self._leave_loader()
            self._loader, self._pool_size = self._insist(self.case.loader), None
        self._insist(lambda: self._loader.load_state_dict(state))
        return at

    def _insist(self, call: Callable[[], Any]) -> Any:
        """Outside a pass too, a loader may ask the store about its files."""
        while True:
            try:
                return call()
            except fl.StoreError as error:
                self._note(self._excuse(error), "between passes")

    def _excuse(self, error: fl.FeedlineError) -> str:
        """Which promise of the docs allows this error here. If none does, it is raised."""
        text, blows = str(error), self._saboteur.blows[self._pass_began[0] :]
        kinds = Counter(blow.kind for blow in blows)
        options = self.case.options
        if options.get("workers") == 0 and self._was_interrupted and "Ctrl-C" in text:
            return "errors: Ctrl-C without workers"
        if isinstance(error, fl.StallError | fl.StoreError) and options["timeout"] == SHORT_TIMEOUT:
            stops = sum(blow.kind == "left stopped" for blow in self._saboteur.blows)  # one may be noticed much later
            if self.case.is_remote:
                return "errors: the store failed for longer than a short timeout"
            if stops >= (1 if self.case.is_stream and text.startswith("stream") else 2):
                return "errors: stopped twice, or while reading a stream"
            if self._saboteur.is_machine_busy(SHORT_TIMEOUT):
                return "errors: the machine was too busy for a short timeout"
        elif self.case.is_stream and "A stream can't be replayed" in text:
            readers = self.case.readers.read_text().split() if self.case.readers.exists() else []
            suspects = {*map(int, readers + re.findall(r"worker process (\d+)", text))}
            if kinds["supervisor killed"] or any(blow.pid in suspects for blow in self._saboteur.blows):
                return "errors: a stream's reader was killed"
        elif "held this pass's copy of your objects was killed" in text:
            if any(blow.kind == "supervisor killed" for blow in self._saboteur.blows):  # it may serve many passes
                return "errors: the fork server was killed"
        elif isinstance(error, fl.WorkerCrashError) and len(blows) >= _MOST_KILLS and "tried before" in text:
            return "errors: twelve kills on one sample"
        raise error
