"""Tasks, which go to workers, and their results, which come back.

There are two kinds. A `Compute` makes the elements of a fragment at some positions, and gives a `Computed`. Any
worker can run it, any number of times, with the same result. A `Read` takes the next elements from one shard of a
stream, and gives a `Portion`. It must go to the worker that holds that shard's iterator.

`engine/reorder_buffer.py` explains why tasks are merged, declined and paused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.data.columns import concat
from feedline.data.failures import Failure
from feedline.data.structure import size_of
from feedline.tasks.context import Item, Name, SkippedCall


class Compute(NamedTuple):
    """The elements of one fragment at positions `start` up to `stop`."""

    fragment: int  # its place in `Program.fragments`
    seed: int  # derived from the loader's seed, the epoch and the lap
    start: int
    stop: int
    items: Sequence[Item] = ()  # its input, if the fragment reads a sequential node
    merged: tuple[int, ...] = ()  # if it stands for several tasks that are run together: where each starts
    serial: bool = False  # a worker was lost on it, so its calls may not overlap, to show which one is to blame
    skipped_calls: tuple[SkippedCall, ...] = ()
    # For the worker's `Brake`. With 0, none of these applies.
    round: int = 0  # once a result outgrows its room, the worker declines the other tasks of its round
    room: int = 0  # bytes for its result
    part: int = 0  # bytes after which it hands on what it has, and pauses
    done: int = 0  # elements that it has handed on already


class Read(NamedTuple):
    """Elements `start` up to `stop` of one shard of a stream. With `stop` 0, it closes the shard."""

    stream: int  # its place in `Program.streams`
    seed: int
    start: int
    stop: int
    epoch: int
    shard: int
    cursor: int  # names the shard's iterator within its worker
    round: int = 0  # as in `Compute`
    room: int = 0


class Computed(NamedTuple):
    """What a `Compute` made."""

    elements: Sequence[Any]
    names: list[Name]  # of the sample that each element came from
    counts: list[int]  # if they are not aligned: how many each task gave
    size: int = 0  # in bytes, if the task had a limit
    left: int = 0  # how many of the tasks that it stands for were not begun, for lack of room
    paused: bool = False  # the last task that was begun has more to give


class Portion(NamedTuple):
    """What a `Read` found: fewer elements than it asked for at the end of the shard, or before a failure."""

    elements: Sequence[Any]
    failure: Failure | None
    size: int = 0  # as in `Computed`
    left: int = 0
    paused: bool = False
    is_light: bool = False  # so small and so quickly found that twice as many would do no harm


Task = Compute | Read
Result = Computed | Portion


def merge(tasks: Sequence[Compute]) -> Compute:
    """One task that stands for these, which `Fragment.can_merge` must allow. Each is still seeded alone."""
    first = tasks[0]
    items = concat(task.items for task in tasks) if first.items else ()
    return Compute(first.fragment, first.seed, first.start, tasks[-1].stop, items, tuple(task.start for task in tasks))


def weigh(result: Result) -> int:
    """About how many bytes it holds."""
    return result.size or (len(result.elements) and len(result.elements) * size_of(result.elements[0]))
