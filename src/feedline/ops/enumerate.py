"""`.enumerate()`: each element with its position. After a filter, a flow first has to count what is left."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, Operator
from feedline.ops.map import MapStep
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, Run
from feedline.pipeline.stages import Function
from feedline.pipeline.steps import Step


@dataclass(frozen=True, eq=False)
class Enumerate(Operator):
    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return EnumerateStep(context.aligned(inputs[0]))


class EnumerateStep(MapStep):
    def __init__(self, child: Step) -> None:
        super().__init__(child, "enumerate", tuple, runs_user_code=False)

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        return lambda element: (int(positions[run.progress[MARK] - marks.start]), element)
