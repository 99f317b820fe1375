"""`.map(fn, batch=n)`: one call for up to `n` elements, which stay single before and after it.

It is an indexed node like any map, so it shuffles, shards and resumes as one. It asks for tasks of at least `n`
positions, and cuts each task's elements into calls. When a call fails, its elements are tried again one at a time, so
that the failure names the sample at fault and costs no other.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.copying import copy_stored, copy_value
from feedline.data.failures import NOTHING, Failed
from feedline.data.unbatching import unbatch
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, FunctionOperator, Node
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode
from feedline.tasks.stages import Function, Stage, made_ahead, settled


@dataclass(frozen=True, eq=False)
class MapMany(FunctionOperator):
    size: int

    commutes = True

    def takes(self) -> int:
        return 1

    def demand(self, downstream: Demand) -> Demand:
        return Demand(max(self.size, downstream.group), unbatches=downstream.unbatches)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return MapManyNode(context.aligned(inputs[0]), context.name, self.function, self.size)


class MapManyNode(Stage):
    def __init__(self, child: IndexedNode, name: str, function: Function, size: int) -> None:
        super().__init__(child, name, runs_user_code=True)
        self.function, self.size, self.blocks = function, size, child.blocks
        self.least_positions, self.separable = max(size, child.least_positions), False

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        elements, samples = self.child.fetch(positions, seed, context)
        starts = range(0, len(samples), self.size)
        call_marks = context.marks(self.name, [list(samples[start : start + self.size]) for start in starts])
        marks, remaining = context.marks(self.name, samples), iter(elements)

        def results() -> Iterator[Any]:
            for start, mark in zip(starts, call_marks):
                group = made_ahead(itertools.islice(remaining, self.size), self.child.stable, context)
                with context.going_on():
                    group = self._apply(group, mark, marks[start:], context)
                yield from settled(group, context)

        return Fetched(results(), samples)

    def _apply(self, group: list[Any], mark: int, marks: range, context: TaskContext) -> list[Any]:
        """An element that has failed already is left out of the call, and keeps its place."""
        values = [element.value if type(element) is Failed else element for element in group]
        rows = [row for row, value in enumerate(values) if value is not NOTHING]
        results = self._results([values[row] for row in rows], mark, [marks[row] for row in rows], context)
        for row, result in zip(rows, results):
            group[row] = group[row].holding(result) if type(group[row]) is Failed else result
        return group

    def _results(self, values: list[Any], mark: int, marks: list[int], context: TaskContext) -> list[Any]:
        if not values:
            return []
        # The function may change its elements and then fail, so it gets copies, and the originals are kept for later.
        try:
            return self._call(list(map(copy_stored, values)), mark, context)
        except BaseException as error:
            failure = context.failure(error)
        results = []
        for value, own_mark in zip(values, marks):
            try:
                [result] = copy_value(self._call([value], own_mark, context))
            except BaseException as error:
                result = context.failed(error)
            results.append(result)
        if Failed not in map(type, results):
            failure.traceback += "\nIt then worked for each of these samples alone."
            results[0] = Failed(results[0], [failure])
        return results

    def _call(self, values: list[Any], mark: int, context: TaskContext) -> list[Any]:
        count, context.progress[MARK] = len(values), mark
        results = unbatch(context.guarded(self.function)(values), is_collated=True)
        if len(results) != count:
            raise StructureError(
                f"with batch=, the function must give a result for each element, but it gave {len(results)} for "
                f"{count}. To change their number, use .batch(n, collate=list).flat_map(fn)."
            )
        return results
