"""`.map(fn)`: one call for each element, fused into the task that makes the element.

`MapNode` is also the base of every other node that calls a function on each element. Before each call it stores a
mark, by which a crash or a stall is traced to its sample, and it turns an exception into a `Failed` element.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.failures import NOTHING, Failed
from feedline.ops.base import Context, FunctionOperator, Node, as_indexed
from feedline.order.blocks import Blocks
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode, over_blocks
from feedline.tasks.stages import Function, Stage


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

    def blocks_before(self, stop: int) -> Blocks | None:
        return self.child.blocks_before(stop)

    def bind(self, positions: Positions, key: int, marks: range, context: TaskContext) -> Function:
        """The function of one element that this fetch applies."""
        return self.function

    def fetch(self, positions: Positions, key: int, context: TaskContext) -> Fetched:
        elements, samples = self.child.fetch(positions, key, context)
        marks = context.marks(self.name, samples, self.child.aligned)
        return Fetched(
            self.apply(context.guarded(self.bind(positions, key, marks, context)), elements, marks, context), samples
        )

    def apply(self, function: Function, elements: Iterable[Any], marks: range, context: TaskContext) -> Iterator[Any]:
        progress = context.progress
        for element, progress[MARK] in zip(elements, marks):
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
