"""Runs a `Compute` that has been laid out: pulls its elements through the nodes, and gathers them into a result.

For a plain task that is a seeding and a loop. The rest of this file is for the three ways in which the engine keeps
messages few and memory bounded, none of which may change an element or a draw:

- A merged task stands for several. Each of them is seeded just before its first call, as if it had come alone.
- A result has a `room` in bytes. Once that is used up, no more of the merged tasks begin, and the result says how many
  are `left`.
- A task whose `flat_map` has made `part` bytes gives them as a result that is `paused`. `Computation.results` is a
  generator, so the task goes on from the same place when the worker's `Brake` asks for its next result.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.data.columns import Kept, Unread, concat, from_samples, nbytes
from feedline.data.copying import copy_value
from feedline.data.structure import size_of
from feedline.errors import DataError
from feedline.tasks.context import MARK, ORIGIN, Name, TaskContext
from feedline.tasks.fragment import Fragment, Layout
from feedline.tasks.task import Compute, Computed

Reseed = Callable[..., object]  # seeds the random generators from some integers


class Computation:
    """One run of one `Compute`. `Program.compute` makes it, and explains the arguments."""

    def __init__(self, fragment: Fragment, task: Compute, context: TaskContext, reseed: Reseed | None) -> None:
        self._fragment, self._task, self._context, self._reseed = fragment, task, context, reseed
        self._copies = fragment.copies_at_once(task)
        self._begun = 0  # of the tasks that it stands for
        self._expected = len(task.merged) or 1  # those that no earlier result has given back
        self._is_full = False  # so no other task may begin
        # Of the result under way:
        self._columns: list[Any] = []
        self._names: list[Name] = []
        self._counts: list[int] = []
        self._size = 0

    def results(self, layouts: list[Layout]) -> Generator[Computed, None, None]:
        """One result, unless it pauses."""
        node = self._fragment.node
        for layout in self._started_ahead(layouts, node.leads) if node.leads else layouts:
            first = self._begun
            if len(layout.starts) == 1:
                self._begin(layout.starts[0])
            else:
                self._context.pace = functools.partial(self._paced, layout.starts)
            if node.aligned:
                self._make_aligned(layout)
            else:
                yield from self._make_unaligned(layout, first)
            if self._is_full and not node.leads:
                break
        self._context.pace, self._context.seed = iter, None  # a cycle would keep the task's buffers from being reused
        yield self._result(paused=False)

    def _seed_at(self, start: int, *more: int) -> None:
        if self._reseed is not None:
            self._reseed(self._task.seed, self._task.fragment, self._fragment.shard_spec.position(start), *more)

    def _begin(self, start: int) -> None:
        self._begun += 1
        if self._fragment.node.seeds_on_demand:
            self._context.seed = functools.partial(self._seed_at, start)
        else:
            self._seed_at(start)

    def _paced(self, starts: Sequence[int], elements: Iterable[Any]) -> Iterator[Any]:
        """For tasks that share a layout: each is seeded just before its one element is made."""
        remaining = iter(elements)
        for start in starts:
            if self._is_full:
                return
            self._begin(start)
            yield from itertools.islice(remaining, 1)

    def _add_size(self, size: int) -> None:
        self._size += size
        if 0 < self._task.room < self._size:
            self._is_full = True

    def _weighed(self, elements: Iterable[Any]) -> Iterator[Any]:
        """The elements, each copied and counted against the room before the next is made."""
        for element in elements:
            if self._copies:
                element = copy_value(element)
            self._add_size(size_of(element))
            yield element

    def _all_of(self, elements: Iterable[Any]) -> Any:
        """A column of the elements, where nothing needs their size before the last is made."""
        if type(elements) is Unread:
            return elements.read()
        if not self._copies:
            return list(elements)
        return list(map(copy_value, elements))

    def _make_aligned(self, layout: Layout) -> None:
        """One element for each position."""
        is_shared = len(layout.starts) > 1
        elements = self._context.pace(layout.elements) if is_shared else layout.elements
        weighs_each = is_shared and self._task.room > 0
        made = list(self._weighed(elements)) if weighs_each else self._all_of(elements)
        self._add_column(made, list(layout.samples)[: len(made)], weighs_each)

    def _make_unaligned(self, layout: Layout, first: int) -> Iterator[Computed]:
        """Any number of elements for each position. Yields a result at each pause. `first` tasks came before."""
        task, progress = self._task, self._context.progress
        elements = iter(layout.elements)
        if task.done and sum(1 for _ in itertools.islice(elements, task.done)) < task.done:
            raise DataError(
                "a flat_map that was run again, after its worker was lost, gave fewer elements than before. "
                "Make it give the same ones each time, or use fl.stream(fn, shards=...)."
            )
        origins: list[int] = []  # for each element, which of the layout's positions it came from
        ended = 0  # the layout's tasks that earlier results have ended
        weighs_each = task.part > 0 or (len(layout.starts) > 1 and task.room > 0)

        def noting_origins() -> Iterator[Any]:
            for element in elements:
                origins.append(progress[ORIGIN])
                yield element

        def add(made: Sequence[Any]) -> None:
            if len(layout.starts) > 1:
                self._counts += np.bincount(origins, minlength=self._begun - first).tolist()[ended:]
            else:
                self._counts.append(len(made))
            self._add_column(made, list(map(layout.samples.__getitem__, origins)), weighs_each)

        wants_column = self._fragment.regrouped and len(layout.starts) == 1 and not weighs_each
        if wants_column and isinstance(layout.elements, Kept) and (kept := layout.elements.read()) is not None:
            column, origins = kept
            add(column)
            return
        if not weighs_each:
            add(self._all_of(noting_origins()))
            return
        made = []
        pause_at = self._size + task.part  # only a task that is long by itself pauses
        for element in self._weighed(noting_origins()):
            made.append(element)
            if task.part and self._size >= pause_at:
                add(made)
                self._is_full, mark, origin = True, progress[MARK], progress[ORIGIN]
                made, origins, ended, pause_at = [], [], self._begun - first - 1, task.part
                yield self._result(paused=True)
                progress[MARK], progress[ORIGIN] = mark, origin  # the worker has run other tasks meanwhile
        add(made)

    def _add_column(self, column: Sequence[Any], names: list[Name], is_weighed: bool) -> None:
        if self._task.room and not is_weighed:
            self._add_size(nbytes(column))
        self._columns.append(column)
        self._names += names

    def _result(self, paused: bool) -> Computed:
        """What has been made since the last result. The tasks that have not begun by now never will."""
        elements = concat(self._columns, self._context.allocate)
        if self._fragment.regrouped:
            elements = from_samples(elements, self._context.allocate)
        names: list[Name] = self._names if self._fragment.named else [None] * len(elements)
        result = Computed(elements, names, self._counts, self._size, self._expected - self._begun, paused)
        self._columns, self._names, self._counts, self._size = [], [], [], 0
        self._expected = self._begun
        return result

    def _started_ahead(self, layouts: list[Layout], leads: Sequence[int]) -> Iterator[Layout]:
        """Each layout in its turn, with the overlapping calls of the next ones begun.

        A stage is started twice as many tasks ahead of the stage above it as it takes to fill its `concurrency`.
        """
        distances = [2 * sum(leads[level:]) for level in range(len(leads))]
        turn = -distances[0]
        while turn < len(layouts):
            if self._is_full:  # those whose calls have begun are finished, and no others
                del layouts[turn + distances[0] :]
            for level, distance in enumerate(distances):
                if 0 <= turn + distance < len(layouts):
                    layout = layouts[turn + distance]
                    self._seed_at(layout.starts[0], level)  # so that how tasks were merged can't change a draw
                    for start in (start for own_level, start in layout.starters if own_level == level):
                        start()
            if turn >= 0:
                yield layouts[turn]
            turn += 1
