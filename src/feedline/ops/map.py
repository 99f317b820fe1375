"""`.map(fn)`: one call for each element, fused into the task that makes the element.

`MapStep` is also the base of every other step that calls a function on each element. Before each call it stores a
mark, by which a crash or a stall is traced to its sample, and it turns an exception into a `Flawed` element.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, FunctionOperator, Node, as_step
from feedline.pipeline.failures import NOTHING, Flawed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, Run
from feedline.pipeline.stages import Function, Stage
from feedline.pipeline.steps import Fetched, Step


@dataclass(frozen=True, eq=False)
class Map(FunctionOperator):
    commutes = True

    def takes(self) -> int:
        return 1

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return MapStep(as_step(inputs[0]), context.name, self.function)

    def key_values(self) -> list[object]:
        return [MapStep, self.label, self.function]


class MapStep(Stage):
    """Calls a function on each element of its child. A subclass can `bind` another function for each fetch."""

    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, runs_user_code)
        self.function, self.blocks = function, child.blocks

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        """The function of one element that this fetch applies."""
        return self.function

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        elements, samples = self.child.fetch(positions, key, run)
        marks = run.marks(self.name, samples, self.child.aligned)
        return Fetched(self.apply(run.guarded(self.bind(positions, key, marks, run)), elements, marks, run), samples)

    def apply(self, function: Function, elements: Iterable[Any], marks: range, run: Run) -> Iterator[Any]:
        progress = run.progress
        for element, progress[MARK] in zip(elements, marks):
            if type(element) is Flawed:
                if element.value is not NOTHING:
                    again = range(progress[MARK], progress[MARK] + 1)
                    element = element.holding(next(MapStep.apply(self, function, [element.value], again, run)))
                yield element
                continue
            try:
                result = function(element)
            except BaseException as error:
                result = run.flaw(error)
            yield result
