"""Keeps a worker from making far more than the prefetch has room for.

Tasks are sent ahead on the strength of how large earlier results were, and each says how much room it was given. A
worker whose result is larger *declines* the other tasks of that round: they come back unrun, and are sent again when
there is room. A task whose `flat_map` goes on and on is *paused*: it hands on what it has, and waits in its worker.
This is the worker's half of that protocol. `engine/reorder_buffer.py` has the other half, and the whole story.
"""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass

from feedline.tasks.task import Compute, Computed, Portion, Read, Result, Task

Restore = Callable[[], None]


@dataclass
class _Paused:
    place: tuple[int, int, int]  # the task's seed and start, and how many elements it has handed on
    parts: Generator[Computed, None, None]
    restore_draws: Restore


class Brake:
    """One for each worker. `save_draws` gives a function that puts the random generators back as they are now."""

    def __init__(self, save_draws: Callable[[], Restore]) -> None:
        self._save_draws = save_draws
        # The last round that outgrew its room, by fragment or cursor.
        self._declined: dict[tuple[str, int], int] = {}
        self._paused: dict[int, _Paused] = {}  # by fragment

    def run(self, task: Task, execute: Callable[[], Result]) -> Result:
        """What `execute` gives, unless the task is declined."""
        if not task.round:
            return execute()
        origin = ("shard", task.cursor) if isinstance(task, Read) else ("fragment", task.fragment)
        if task.round <= self._declined.get(origin, 0):
            if isinstance(task, Read):
                return Portion([], None, left=1)
            return Computed([], [], [], left=len(task.merged) or 1)
        result = execute()
        if result.paused or 0 < task.room < result.size:
            self._declined[origin] = task.round
        return result

    def next_part(self, task: Compute, begin: Callable[[], Generator[Computed, None, None]]) -> Computed:
        """Goes on with the task if it waits here. Any other one gives way, as two calls may not overlap."""
        paused = self._paused.get(task.fragment)
        if paused is not None and paused.place == (task.seed, task.start, task.done):
            del self._paused[task.fragment]
            paused.restore_draws()
            parts = paused.parts
        else:
            self.drop(task.fragment)
            parts = begin()
        result = next(parts)
        if result.paused:
            place = task.seed, task.start, task.done + len(result.elements)
            self._paused[task.fragment] = _Paused(place, parts, self._save_draws())
        return result

    def drop(self, fragment: int) -> None:
        """Close the task of this fragment that is paused here, if any, and the user's generator with it."""
        if (paused := self._paused.pop(fragment, None)) is not None:
            with contextlib.suppress(Exception):  # nobody is waiting for it any more
                paused.parts.close()

    def close(self) -> None:
        for fragment in list(self._paused):
            self.drop(fragment)
