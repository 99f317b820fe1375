"""`.filter(fn)`: a node that gives one element or none for each position.

The function gets the element itself, and what it changes in it goes on. So a table's rows become Python objects here,
and its `filters=` is the quicker way to leave some out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, FunctionOperator, Node, as_indexed
from feedline.ops.flat_map import ExpandNode
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.stages import Function


@dataclass(frozen=True, eq=False)
class Filter(FunctionOperator):
    commutes = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return FilterNode(as_indexed(inputs[0]), context.name, self.function)


class FilterNode(ExpandNode):
    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.stable = child.stable

    def outputs(self, element: Any) -> Sequence[Any]:
        return (element,) if self.function(element) else ()
