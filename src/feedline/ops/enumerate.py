"""`.enumerate()`: each element with its position. After a filter, a sequential node first has to count what is left."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, Operator
from feedline.ops.map import MapNode
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, TaskContext
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.stages import Function


@dataclass(frozen=True, eq=False)
class Enumerate(Operator):
    """Counts from 0 in each epoch and lap. After a shard, it counts this rank's elements."""

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return EnumerateNode(context.aligned(inputs[0]))


class EnumerateNode(MapNode):
    """A map that finds each element's position by the mark of its call."""

    def __init__(self, child: IndexedNode) -> None:
        super().__init__(child, "enumerate", tuple, runs_user_code=False)

    def in_blocks(self) -> IndexedNode:
        return self  # another order would give the elements other numbers

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        return lambda element: (int(positions[context.progress[MARK] - marks.start]), element)
