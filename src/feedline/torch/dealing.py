"""A DataLoader's workers, seen from the user's thread: batch k is ordered from worker k modulo their number.

Each worker is kept `prefetch_factor` orders ahead. An order is one batch, so a dataset is read exactly as far ahead as
torch reads it. Only where both the workers and the training loop need mere microseconds for a batch, and the messages
would be the cost, does an order hold several. Persistent workers that have so run ahead of torch's when a pass is
broken off are rewound to where those would be.
"""

import itertools
import sys
import time
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.engine.consumer import Consumer
from feedline.engine.engine import Engine
from feedline.errors import CheckpointError, UsageError, WorkerCrashError
from feedline.plan.compiler import plan_of_node
from feedline.torch.checkpoint import Mark
from feedline.torch.dataset_state import OWN
from feedline.torch.fetching import END, Recipe
from feedline.torch.orders import Delivery, Note, Order, Start
from feedline.torch.repeats import Repeats
from feedline.torch.replay import History, Record
from feedline.torch.sampling import Keys
from feedline.torch.worker import Identity, Orders

NOTICE = 5.0  # seconds that torch gives a worker to finish its batch, which may be writing a file

_ORDER_SECONDS, _ORDER_BYTES, _MOST_IN_AN_ORDER = 0.008, 4 << 20, 128
_PROOF = 8  # batches that must have been quick for each one that an order holds


class Pace:
    """How many batches go into one order. It is remembered from pass to pass."""

    def __init__(self) -> None:
        self.batches = 1
        self._seen = self._taken = 0
        self._since: tuple[float, float] | None = None

    def count(self) -> None:
        self._taken += 1

    def update(self, delivery: Delivery, workers: int, waited: float) -> None:
        """`waited` is the user's waiting so far. The rest of the time since the last update was the training's."""
        if not delivery.notes or self._taken < workers:
            return
        now, since, taken = time.perf_counter(), self._since, self._taken
        self._since, self._seen, self._taken = (now, waited), self._seen + taken, 0
        if since is not None:
            training = (now - since[0] - (waited - since[1])) / taken
            by_time = _ORDER_SECONDS / max(delivery.seconds / len(delivery.notes), training * workers, 1e-6)
            by_size = _ORDER_BYTES / max(delivery.size, 1)
            proven = (self._seen - _PROOF * _PROOF) / _PROOF
            self.batches = max(1, int(min(by_time, by_size, proven, _MOST_IN_AN_ORDER)))

    def pause(self) -> None:
        """The time between two passes is no step's."""
        self._since, self._taken = None, 0


@dataclass
class _Queue:
    """One worker's batches, from their keys to the user."""

    keys: deque[Any] = field(default_factory=deque)  # drawn, and not yet ordered
    ordered: int = 0  # batches of this pass
    start: Start | None = None  # goes with the next order
    arrived: deque[tuple[Any, Note]] = field(default_factory=deque)
    has_ended: bool = False  # its stream's end has arrived


class Place:
    """How far the user has got. It is kept for `state_dict`, so it holds neither workers nor batches."""

    def __init__(self, position: int, records: Sequence[Record], turn: int) -> None:
        self.position, self.records, self.turn = position, list(records), turn
        self._latest: tuple[int, Record] | None = None  # the worker of the latest batch, as it was before that

    def advance(self, batch: Any, note: Note) -> None:
        worker, record = self._latest = self.turn, self.records[self.turn]
        self.records[worker] = record.after(batch, note)
        self.position, self.turn = self.position + (batch is not END), (worker + 1) % len(self.records)

    def fill_in(self, mark: Mark) -> Mark:
        return mark._replace(position=self.position, workers=tuple(self.records), turn=self.turn)

    def before_latest(self, mark: Mark) -> Mark:
        assert self._latest is not None
        (worker, record), records = self._latest, self.records.copy()
        records[worker] = record
        return mark._replace(position=self.position - 1, workers=records, turn=worker)


class Beginning(NamedTuple):
    """Where the workers are when a pass opens."""

    place: Place
    keys_since: Sequence[list[Any] | None]  # for each worker, of its batches since its anchor; None for a stream
    unwanted: int  # batches to drop first
    repeats: Repeats


class Dealer:
    """Takes the dataset when it is made, and ends the workers when it is dropped. `open` begins each pass."""

    place: Place
    _repeats: Repeats
    _deliveries: Consumer  # one pass of the engine, for as long as the workers live

    def __init__(self, engine: Engine, recipe: Recipe, identity: Identity, persists: bool, pace: Pace) -> None:
        self.has_failed = False
        self._engine, self._recipe, self._persists, self._pace = engine, recipe, persists, pace
        self._keys: Keys | None = None
        self._queues: list[_Queue] = []
        self._inbox: deque[Delivery] = deque()
        self._depth = self._dealt = self._unanswered = self._unwanted = 0
        self._can_rewind = True
        self._overshot: set[int] = set()  # workers that have made more batches than torch's would have
        self._resumed: set[int] = set()  # workers that have yet to show that they are where a state says
        self._is_broken = False  # an error has ended the workers, or Ctrl-C has come in the middle of a change here
        step, self._history = Orders(recipe, identity, persists), History()
        roots = [("dataset", recipe.dataset), ("collate_fn", recipe.collate_fn), ("worker_init_fn", identity.init)]
        plan = plan_of_node(step).with_program(roots=roots, setup=step.set_up, reseeds=False, history=self._history)
        self._dismiss = weakref.finalize(self, engine.dismiss_workers, NOTICE)
        self._prepared = engine.prepare(plan)

    @property
    def is_open(self) -> bool:
        return bool(self._queues)

    @property
    def can_go_on(self) -> bool:
        """Whether these workers can make another pass."""
        return self._persists and self.is_open and self._is_sound

    @property
    def _is_sound(self) -> bool:
        return self._dismiss.alive and not self._is_broken and not self._deliveries.is_revoked

    def open(self, beginning: Beginning, keys: Keys | None, start: Start, depth: int) -> None:
        """A later pass must begin where `rest` has said. `depth` is the loader's `prefetch_factor`."""
        self.place, keys_since, self._unwanted, self._repeats = beginning
        if not self.is_open:
            self._resumed = {worker for worker, record in enumerate(self.place.records) if record.made}
            self._history.begin(self.place.records, start, keys_since)
            self._deliveries = self._engine.begin(self._prepared, 0, 0, counted=False)
        self._keys, self._depth, self._dealt = keys, depth, self.place.position
        self._queues = [_Queue(ordered=record.made, has_ended=record.has_ended) for record in self.place.records]
        self._pace.pause()
        for worker, (queue, record) in enumerate(zip(self._queues, self.place.records)):
            if not record.made and not record.has_ended:
                queue.start = start._replace(rewind=record.state if worker in self._overshot else None)
        for _ in range(depth):  # round by round, as results come in the order of their orders
            for worker in self._in_turn(self.place.turn):
                self._top_up(worker, most=1)
        for worker, queue in enumerate(self._queues):
            if queue.start is not None:  # it has no batch to make, but torch would set it up all the same
                self._order(worker, 0)

    def next(self) -> Any:
        """The next batch, a `Failed`, or END. The keys that torch would have drawn by now must have been drawn."""
        while self._unwanted:
            if self._take() is END:
                self._unwanted = 0
                raise self._ends_too_soon()
            self._unwanted -= 1
        return self._take()

    def _take(self) -> Any:
        if self.has_failed:
            return END
        if self._is_broken:
            self.has_failed = True
            raise UsageError("Ctrl-C broke off this pass. Iterate again for the next one.")
        place = self.place
        while self._has_more():
            worker = place.turn
            queue = self._queues[worker]
            if place.records[worker].has_ended:
                place.turn = (worker + 1) % len(self._queues)
                continue
            if not queue.arrived:
                self._top_up(worker)
            while not queue.arrived:
                self._receive()
            batch, note = queue.arrived[0]
            if not place.records[worker].made and self._repeats.is_unwanted(worker, note, self._recipe):
                batch = END
            self._is_broken = True
            del queue.arrived[0]
            place.advance(batch, note)
            self._pace.count()
            self._top_up(worker)
            self._is_broken = False
            if batch is not END:
                return batch
        self._drain()
        return END

    def _has_more(self) -> bool:
        if self._keys is not None:
            return self.place.position < self._keys.tally.drawn
        return not all(record.has_ended for record in self.place.records)

    def _in_turn(self, first: int) -> list[int]:
        return [(first + step) % len(self._queues) for step in range(len(self._queues))]

    def _top_up(self, worker: int, most: int = sys.maxsize) -> None:
        """Give a worker the orders that it lacks, or `most` of them."""
        queue, size = self._queues[worker], self._pace.batches if self._can_rewind else 1
        wanted = self.place.records[worker].made + self._depth * size
        while most and queue.ordered < wanted and not queue.has_ended and (count := self._available(worker, size)):
            self._order(worker, count)
            most -= 1

    def _available(self, worker: int, count: int) -> int:
        """How many of this many batches can be ordered now."""
        keys, queues = self._keys, self._queues
        if keys is None:
            return count
        if count > 1:
            keys.draw_ahead((queues[worker].ordered + count) * len(queues))
        while keys.drawn:
            queues[self._dealt % len(queues)].keys.append(keys.drawn.popleft())
            self._dealt += 1
        return min(count, len(queues[worker].keys))

    def _order(self, worker: int, count: int) -> None:
        queue = self._queues[worker]
        requests: Sequence[Any] = range(queue.ordered, queue.ordered + count)
        if self._keys is not None:
            requests = [queue.keys.popleft() for _ in requests]
        self._deliveries.feed.elements.append(Order(worker, requests, queue.start))
        queue.ordered, queue.start, self._unanswered = queue.ordered + count, None, self._unanswered + 1
        self._deliveries.nudge()

    def _receive(self) -> None:
        try:
            if not self._inbox:  # in one call, so that Ctrl-C can't come between taking a delivery and keeping it
                self._inbox.extend(itertools.islice(self._deliveries, 1))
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

    def _file(self, delivery: Delivery) -> None:
        worker, records = delivery.worker, self.place.records
        queue, self._unanswered = self._queues[worker], self._unanswered - 1
        if delivery.caught_up is not True:
            self._report_other_batch(delivery)
        self._resumed.discard(worker)
        if delivery.opened is not None:
            records[worker] = records[worker].opening(delivery.opened)
        if not queue.has_ended:
            queue.arrived += zip(delivery.value, delivery.notes)
            queue.has_ended = bool(delivery.value) and delivery.value[-1] is END
        if self._persists and self._can_rewind:  # only generators can be put back
            self._can_rewind = not any(note.unsaved or (note.changes or {}).get(OWN) for note in delivery.notes)
        self._pace.update(delivery, len(records), self._engine.metrics.waited)

    def _report_other_batch(self, delivery: Delivery) -> None:
        name, remedy = self._recipe.name, "Seed its shuffling, or give it state_dict() and load_state_dict()."
        if delivery.worker not in self._resumed:
            raise WorkerCrashError(
                f"worker {delivery.worker} died, and {name} gave other batches when it was read again, so this pass "
                f"can't go on without losing or repeating samples. {remedy}"
            )
        if delivery.caught_up is END:
            raise self._ends_too_soon()
        text = f"feedline: {name} gave other batches when it was read again, so this epoch may repeat or miss samples."
        warnings.warn(f"{text} {remedy}", RuntimeWarning, stacklevel=1)

    def _ends_too_soon(self) -> CheckpointError:
        return CheckpointError(
            f"{self._recipe.name} now ends before the place that the state is of. Resume with the data as it was, or "
            "from the end of an epoch."
        )

    def _drain(self) -> None:
        while self._unanswered:
            self._receive()

    def rest(self, mark: Mark) -> list[Record]:
        """The workers as torch's would be if the user took nothing more. `mark` may say that the user is behind."""
        records = list(self.place.records)
        if self._is_sound:
            due = self._due(mark if mark.workers else self.place.fill_in(mark))
            for worker, queue in enumerate(self._queues):
                if not queue.has_ended and (count := self._available(worker, max(0, due[worker] - queue.ordered))):
                    self._order(worker, count)
            self._drain()
            records = list(self.place.records)
            self._overshot = {worker for worker, queue in enumerate(self._queues) if queue.ordered > due[worker]}
            for worker, queue in enumerate(self._queues):
                for batch, note in itertools.islice(queue.arrived, max(0, due[worker] - records[worker].made)):
                    records[worker] = records[worker].after(batch, note)
        return [record.between_passes() for record in records]

    def _due(self, mark: Mark) -> list[int]:
        """How many batches torch would have asked of each worker: its lead is dealt round those that haven't ended."""
        assert mark.workers is not None
        due = [record.made for record in mark.workers]
        going = [worker for worker in self._in_turn(mark.turn) if not mark.workers[worker].has_ended]
        for worker in itertools.islice(itertools.cycle(going), self._depth * len(due)):
            due[worker] += 1
        return due

    def close(self, notice: float | None = NOTICE) -> None:
        if self._dismiss.detach():
            self._engine.dismiss_workers(notice)
