"""How a new worker gets to where another was: after a crash, and when a job resumes.

A worker notes after each batch what has changed in it. A `Record` adds those notes up. Some states are *anchors*, from
which another worker can go on: it takes the anchor's state and makes the few batches since then again.

- For a map-style dataset nearly every state is one. If the dataset changes attributes that it doesn't save, none is for
  the first seconds of work, so that a replay brings those back too. After that they are given up, and the user is told.
- A stream has anchors only if it has a `state_dict`. Otherwise it is read again from the start of the pass. Either way
  the last batch is compared with what it was, since a stream that doesn't repeat itself would lose samples unseen.

There are two records of each worker. The dealer's counts the batches that the user has taken, and goes into a state.
The one in `History` counts those that have arrived, which a replacement need not make again.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.tasks.task import Compute, Computed
from feedline.torch.dataset_state import OWN_BEFORE, PASSES_SINCE, State, generators_are_same
from feedline.torch.fetching import END
from feedline.torch.orders import Delivery, Note, Order, Replay, Start
from feedline.torch.worker import LONGEST_REPLAY

logger = logging.getLogger("feedline")

LOST = (
    "`{}` changes as batches are made, and a new worker doesn't get those changes. That is harmless if it is a cache. "
    "If samples depend on it, give the dataset state_dict() and load_state_dict()."
)


class Anchor(NamedTuple):
    made: int
    state: State


class Record(NamedTuple):
    """Where one worker is in a pass."""

    made: int
    state: State  # the latest that is known
    opened: State  # from just before the pass
    anchor: Anchor
    earlier: Anchor  # the one before that
    has_ended: bool = False  # of a stream
    digest: int | None = None
    unsaved: str | None = None  # an attribute that keeps changing
    lost: str | None = None  # the same, if it had changed by the time of the anchor

    @classmethod
    def at(cls, made: int, state: State, lost: str | None = None) -> "Record":
        return cls(made, state, state, Anchor(made, state), Anchor(made, state), unsaved=lost, lost=lost)

    def opening(self, note: Note) -> "Record":
        return Record.at(self.made, self.state | (note.changes or {}), note.unsaved or self.lost)

    def after(self, batch: Any, note: Note) -> "Record":
        state = self.state | note.changes if note.changes else self.state
        if note.changes and OWN_BEFORE in note.changes:
            state[PASSES_SINCE] = 1
            if not self.made and self.state.get(OWN_BEFORE):  # its state from before a pass is none to go on from
                state[OWN_BEFORE], state[PASSES_SINCE] = self.state[OWN_BEFORE], self.state[PASSES_SINCE] + 1
        unsaved = note.unsaved or self.unsaved
        if batch is END:
            return self._replace(state=state, has_ended=True, unsaved=unsaved)
        made = self.made + 1
        if note.is_anchor:
            return Record(
                made, state, self.opened, Anchor(made, state), self.anchor, False, note.digest, unsaved, unsaved
            )
        return Record(made, state, self.opened, self.anchor, self.earlier, False, note.digest, unsaved, self.lost)

    def between_passes(self) -> "Record":
        return Record.at(0, self.state, self.unsaved)

    def anchor_to_resume_from(self) -> Anchor:
        """A stream that has drawn nothing is trusted to seek by its own state, as torchdata trusts it.

        One that has drawn may have shuffled at its start, which it would now do with other draws. That is checked.
        """
        if self.digest is None or generators_are_same(self.anchor.state, self.opened):
            return self.anchor
        return self._anchor_before_last_batch()

    def _anchor_before_last_batch(self) -> Anchor:
        return self.anchor if self.anchor.made < self.made else self.earlier

    def replays(self, worker: int, start: Start, keys: Sequence[Any] | None) -> list[Replay]:
        """`keys` are those of the batches since the anchor, or None for a stream."""
        if self.has_ended or not self.made:
            return [Replay(self.state)]
        if keys is not None:
            return [Replay(self.anchor.state, self.anchor.made, [Order(worker, list(keys))])]
        from_the_start = Replay(self.opened, 0, [Order(worker, range(self.made), start)], self.digest)
        made, state = self.anchor if self.digest is None else self._anchor_before_last_batch()
        if not made:
            return [from_the_start]
        digest = self.digest if made < self.made else None
        return [Replay(state, made, [Order(worker, range(made, self.made))], digest), from_the_start]


class _Life:
    """What one worker, with its replacements, has delivered."""

    def __init__(self, worker: int, record: Record, start: Start, keys: list[Any] | None) -> None:
        self._worker, self._record, self._start, self._keys = worker, record, start, keys
        self._birth = record.replays(worker, start, keys)
        self._orders: list[Order] | None = []  # all since its birth, for as long as they are quick to make again
        self._seconds = 0.0

    def add(self, order: Order, delivery: Delivery) -> None:
        record = self._record
        if order.start is not None and delivery.opened is not None:
            record = record.between_passes().opening(delivery.opened)
            self._start, self._keys = order.start._replace(rewind=None), self._keys and []
        for request, batch, note in zip(order.requests, delivery.value, delivery.notes):
            record = record.after(batch, note)
            if self._keys is not None:
                self._keys.append(request)
                if note.is_anchor:
                    self._keys.clear()
        self._record, self._seconds = record, self._seconds + delivery.seconds
        if self._orders is not None:
            self._orders.append(order)
        if self._seconds > LONGEST_REPLAY:
            self._orders = None

    def replays(self, order: Order) -> list[Replay]:
        record = self._record
        if self._orders == []:
            return self._birth
        if record.unsaved and self._orders is not None:
            digest = None if record.has_ended or self._keys is not None else record.digest
            birth = self._birth[-1]
            return [birth._replace(orders=[*birth.orders, *self._orders], digest=digest)]
        if lost := record.unsaved if order.start is not None else record.lost:
            logger.warning(LOST.format(lost))
        if order.start is not None:
            return [Replay(record.state)]
        if not record.made and not record.has_ended:  # it had opened the pass, and no more
            return [Replay(record.state, 0, [Order(self._worker, (), self._start)])]
        return record.replays(self._worker, self._start, self._keys)


class History:
    """The engine's `History` of a DataLoader's workers. Only the thread that drives them uses it."""

    def __init__(self) -> None:
        self._lives: list[_Life] = []

    def begin(self, records: Sequence[Record], start: Start, keys: Sequence[list[Any] | None]) -> None:
        """Say where each worker starts, before its first task."""
        self._lives = [_Life(worker, record, start, keys[worker]) for worker, record in enumerate(records)]

    def record(self, task: Compute, result: Computed) -> None:
        order: Order = task.items[0][1]
        self._lives[order.worker].add(order, result.elements[0])

    def for_new_worker(self, task: Compute) -> Compute:
        name, order = task.items[0]
        replays = [each for each in self._lives[order.worker].replays(order) if each.state or each.made or each.orders]
        return task._replace(items=[(name, order._replace(replays=replays))])
