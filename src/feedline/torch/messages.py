"""What the user's process and a worker tell each other: a `BatchTask` goes out, and a `TaskResult` comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.data.failures import Failed
from feedline.torch.dataset_state import State
from feedline.torch.fetching import Ended

# True if no replay was asked for, or one gave the batch that it had to. END if the stream ended before that.
CaughtUp = bool | Ended


class PassStart(NamedTuple):
    """Begins a pass in a worker."""

    pipe_seed: int | None = None
    rewind: State | None = None  # where torch's worker would be, if this one has made more batches than that


class BatchTask(NamedTuple):
    """One task: some batches, to be made one after the other."""

    worker: int
    requests: Sequence[Any]  # the sampler's keys for each batch or, for a stream, the batches' numbers
    start: PassStart | None = None
    replays: Sequence["Replay"] = ()  # for a new worker: ways to catch up first, the quickest first


class Replay(NamedTuple):
    """A way to bring a new worker to where another was: take a state, and run some tasks again."""

    state: State
    made: int = 0  # the state is from after this many batches of the pass, or from before it
    tasks: Sequence[BatchTask] = ()
    digest: int | None = None  # of the last batch that those gave, if it is to be checked


class StateUpdate(NamedTuple):
    """What has become of a worker, after a batch or before a pass."""

    changes: State | None = None  # None if it didn't look, as looking would slow very quick batches
    is_restore_point: bool = False  # another worker can go on from this state
    unsaved: str | None = None  # an attribute that the dataset keeps changing, and that no state holds
    digest: int | None = None  # of a stream's batch


@dataclass(slots=True)
class TaskResult(Failed):
    """The answer to a `BatchTask`: `value` is its batches, and `failures` are those of all of them.

    The engine looks into the failures, but leaves it to `parallel` to raise each at its batch's turn.
    """

    worker: int
    opened: StateUpdate | None
    updates: list[StateUpdate]
    caught_up: CaughtUp
    seconds: float
    size: int  # of one batch, in bytes
