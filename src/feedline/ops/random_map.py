"""`.random_map(fn)`: a map that gives each element a random generator of its own.

The generator is seeded from the epoch, the operator's number and the element's position before sharding. So a draw
doesn't depend on which worker makes it, and no two ranks share one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, Node, as_indexed
from feedline.ops.map import Map, MapNode
from feedline.order.permutation import Positions
from feedline.order.ranks import ShardSpec
from feedline.order.seeds import generator
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.stages import Function


@dataclass(frozen=True, eq=False)
class RandomMap(Map):
    """Its function takes an element and a NumPy generator."""

    def series(self, inputs: Sequence[Node]) -> str:
        return "random_map"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return RandomMapNode(as_indexed(inputs[0]), context.name, self.function, context.number, context.shard_spec)


class RandomMapNode(MapNode):
    """Makes each element's generator as the call begins.

    Args:
        number: Which of the pipeline's random maps it is.
        shard_spec: Turns this rank's positions into those of the whole job.
    """

    def __init__(self, child: IndexedNode, name: str, function: Function, number: int, shard_spec: ShardSpec) -> None:
        super().__init__(child, name, function)
        self.number, self.shard_spec = number, shard_spec

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        places, progress = list(map(self.shard_spec.position, positions.tolist())), context.progress
        siblings = [0] * len(places)  # a flat_map upstream makes several elements at one position

        def draw(element: Any) -> Any:
            row = progress[MARK] - marks.start if self.aligned else progress[ORIGIN]
            siblings[row] += 1
            return self.function(element, generator(seed, self.number, places[row], siblings[row]))

        return draw
