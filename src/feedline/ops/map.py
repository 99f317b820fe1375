"""`.map(fn)`: one call for each element, fused into the task that makes the element.

`MapNode` is also the base of every other node that calls a function on each element. Before each call it stores a
mark, by which a crash or a stall is traced to its sample, and it turns an exception into a `Failed` element.
`ColumnMapNode` is for feedline's own functions, which can skip the rows of a table and work on its columns.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.columns import Column, Unread, copied
from feedline.data.failures import NOTHING, Failed
from feedline.ops.base import Context, FunctionOperator, Node, as_indexed
from feedline.order.blocks import Blocks
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode
from feedline.tasks.stages import Function, Stage, over_blocks

_TASK_ROWS, _TASK_BYTES = 16_384, 4 << 20  # the most of a table, in one task of a `ColumnMapNode`


@dataclass(frozen=True, eq=False)
class Map(FunctionOperator):
    commutes = True

    def takes(self) -> int:
        return 1

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return MapNode(as_indexed(inputs[0]), context.name, self.function)


class MapNode(Stage):
    """Calls a function on each element of its child. A subclass can `bind` another function for each fetch."""

    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, runs_user_code)
        self.function, self.blocks = function, child.blocks

    def in_blocks(self) -> IndexedNode:
        return over_blocks(self)

    def homes(self, positions: Positions, seed: int) -> Iterator[tuple[Hashable, Positions]]:
        return self.child.homes(positions, seed)

    def blocks_before(self, stop: int) -> Blocks | None:
        return self.child.blocks_before(stop)

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        """The function of one element that this fetch applies."""
        return self.function

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        elements, samples = self.child.fetch(positions, seed, context)
        marks = context.marks(self.name, samples, self.child.aligned)
        return Fetched(
            self.apply(context.guarded(self.bind(positions, seed, marks, context)), elements, marks, context), samples
        )

    def apply(self, function: Function, elements: Iterable[Any], marks: range, context: TaskContext) -> Iterator[Any]:
        progress = context.progress
        for element, mark in zip(elements, marks):
            progress[MARK] = mark
            if type(element) is Failed:
                if element.value is not NOTHING:
                    again = range(progress[MARK], progress[MARK] + 1)
                    element = element.holding(next(MapNode.apply(self, function, [element.value], again, context)))
                yield element
                continue
            try:
                result = function(element)
            except BaseException as error:
                result = context.failed(error)
            yield result


class ColumnMapNode(MapNode):
    """Applies a function of feedline's own. It must end its fragment, which then gives a column.

    Args:
        function: Of one element.
        on_column: The same for all rows of a column. If it gives None or raises, `function` is tried on each.
    """

    def __init__(
        self, child: IndexedNode, name: str, function: Function, on_column: Callable[[Column], Column | None]
    ) -> None:
        super().__init__(child, name, function, runs_user_code=False)
        self.on_column = on_column
        if child.tabular and child.row_bytes:  # nothing below draws, so the bounds of tasks are free
            self.least_positions = min(_TASK_ROWS, _TASK_BYTES // child.row_bytes)

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        selection = self.child.select(positions, seed) if self.child.tabular else None
        if selection is None:
            return super().fetch(positions, seed, context)
        samples = selection.samples.tolist()
        [mark], marks = context.marks(self.name, [samples]), context.marks(self.name, samples)

        def read() -> Column:
            context.progress[MARK] = mark
            try:
                column = context.guarded(selection.read)(np.empty)
            except Exception:  # reading them one by one finds the one at fault
                return list(MapNode.fetch(self, positions, seed, context).elements)
            with contextlib.suppress(Exception):
                if (results := self.on_column(column)) is not None:
                    return results
            return list(self.apply(self.function, copied(column), marks, context))

        return Fetched(Unread(read), samples)
