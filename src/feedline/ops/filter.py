"""`.filter(fn)`: a step that gives one element or none for each position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, FunctionOperator, Node, as_step
from feedline.ops.flat_map import ExpandStep
from feedline.pipeline.stages import Function
from feedline.pipeline.steps import Step


@dataclass(frozen=True, eq=False)
class Filter(FunctionOperator):
    commutes = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return FilterStep(as_step(inputs[0]), context.name, self.function)

    def key_values(self) -> list[object]:
        return [FilterStep, self.label, self.function]


class FilterStep(ExpandStep):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.steady = child.steady

    def outputs(self, element: Any) -> Sequence[Any]:
        return (element,) if self.function(element) else ()
