"""`.unbatch()`: a flat_map that gives the rows of each batch.

Its demand tells the operator that made those batches, which then keeps what is needed to take them apart exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.unbatching import unbatch
from feedline.ops.base import Context, Demand, Node, Operator, as_indexed
from feedline.ops.flat_map import FlatMapNode
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.stages import Function


@dataclass(frozen=True, eq=False)
class Unbatch(Operator):
    def demand(self, downstream: Demand) -> Demand:
        return Demand(group=1, unbatches=downstream.unbatches + 1)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return UnbatchNode(as_indexed(inputs[0]), context.name, unbatch)


class UnbatchNode(FlatMapNode):
    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = False) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.stable = child.stable

    def outputs(self, element: Any) -> list[Any]:
        rows: list[Any] = self.function(element, is_collated=self.child.batches_samples)
        return rows
