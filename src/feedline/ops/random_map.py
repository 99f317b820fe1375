"""`.random_map(fn)`: a map that gives each element a random generator of its own.

The generator is seeded from the epoch, the operator's number and the element's position before sharding. So a draw
doesn't depend on which worker makes it, and no two ranks share one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, Node, as_step
from feedline.ops.map import Map, MapStep
from feedline.pipeline.permutation import Positions
from feedline.pipeline.ranks import Deal
from feedline.pipeline.run import MARK, ORIGIN, Run
from feedline.pipeline.seeds import generator
from feedline.pipeline.stages import Function
from feedline.pipeline.steps import Step


@dataclass(frozen=True, eq=False)
class RandomMap(Map):
    def series(self, inputs: Sequence[Node]) -> str:
        return "random_map"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return RandomMapStep(as_step(inputs[0]), context.name, self.function, context.number, context.deal)

    def key_values(self) -> list[object]:
        return [self.label, self.function]


class RandomMapStep(MapStep):
    def __init__(self, child: Step, name: str, function: Function, number: int, deal: Deal) -> None:
        super().__init__(child, name, function)
        self.number, self.deal = number, deal

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        places, progress = list(map(self.deal.position, positions.tolist())), run.progress
        siblings = [0] * len(places)  # a flat_map upstream makes several elements at one position

        def draw(element: Any) -> Any:
            row = progress[MARK] - marks.start if self.aligned else progress[ORIGIN]
            siblings[row] += 1
            return self.function(element, generator(key, self.number, places[row], siblings[row]))

        return draw
