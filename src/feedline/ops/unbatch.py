"""`.unbatch()`: a flat_map that gives the rows of each batch.

Its demand tells the operator that made those batches, which then keeps what is needed to take them apart exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, Demand, Node, Operator, as_step
from feedline.ops.flat_map import FlatMapStep
from feedline.pipeline.collate import unbatch
from feedline.pipeline.stages import Function
from feedline.pipeline.steps import Step


@dataclass(frozen=True, eq=False)
class Unbatch(Operator):
    def demand(self, downstream: Demand) -> Demand:
        return Demand(group=1, unbatches=downstream.unbatches + 1)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return UnbatchStep(as_step(inputs[0]), context.name, unbatch)

    def key_values(self) -> list[object]:
        return [UnbatchStep, self.label, unbatch, False]


class UnbatchStep(FlatMapStep):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = False) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.steady = child.steady

    def outputs(self, element: Any) -> list[Any]:
        rows: list[Any] = self.function(element, is_collated=self.child.batches_samples)
        return rows
