"""`.repeat(n)`: the input again and again. Each lap has a seed of its own, so it shuffles and draws afresh."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.take import Take
from feedline.order.blocks import Blocks
from feedline.order.permutation import Positions
from feedline.order.seeds import derive
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined, Length
from feedline.tasks.sequential import Chained, SequentialNode

EMPTY_LAP = "a lap of .repeat() is empty. If it repeats a stream, its function must make a new iterator on each call."


@dataclass(frozen=True, eq=False)
class Repeat(Operator):
    count: int | None  # None is without end

    only_moves = keeps_strides = True

    def series(self, inputs: Sequence[Node]) -> str | None:
        has_laps = self.count != 0 and inputs[0].length != ENDLESS
        return "repeat" if has_laps else None

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = inputs
        if self.count == 0:
            return Take(self.label, 0).lower(inputs, context)
        if node.length == ENDLESS:
            return node
        if node.length == 0:
            raise DataError(EMPTY_LAP)
        length = None if node.length is None else node.length * (self.count or ENDLESS)
        if nodes := seekable_nodes(inputs):
            return IndexedRepeat(nodes[0], context.number, length)
        return SequentialRepeat(context.sequential(node), self.count, context.number, length)


def lap_seed(seed: int, repeat: int, lap: int) -> int:
    """The first lap of a repeat is the pipeline itself; later ones shuffle and draw afresh."""
    return derive(seed, "lap", repeat, lap) if lap else seed


class IndexedRepeat(Joined):
    """A position divided by the child's length is the lap, and the remainder is the position in that lap."""

    def __init__(self, child: IndexedNode, number: int, length: Length) -> None:
        super().__init__([child], length)
        self.number = number
        if isinstance(length, int):
            self.blocks = self.blocks_before(length)

    def in_blocks(self) -> IndexedNode:
        return IndexedRepeat(self.children[0].in_blocks(), self.number, self.length)

    def blocks_before(self, stop: int) -> Blocks | None:
        [child] = self.children
        assert isinstance(child.length, int)
        return child.blocks and child.blocks.repeated(-(-stop // child.length))

    def split(self, positions: Positions, seed: int) -> tuple[Positions, Positions]:
        assert isinstance(self.children[0].length, int)
        return np.divmod(positions, self.children[0].length)

    def part(self, number: int, seed: int) -> tuple[IndexedNode, int]:
        return self.children[0], lap_seed(seed, self.number, number)


class SequentialRepeat(Chained):
    """Reads its child from the start for each lap."""

    empty_part_error = EMPTY_LAP

    def __init__(self, child: SequentialNode, count: int | None, number: int, length: Length) -> None:
        self.child, self.count, self.number, self.length = child, count, number, length
        self.inputs = [child]
        self.finite = child.finite and count is not None

    def part(self, number: int, seed: int) -> tuple[SequentialNode, int]:
        return self.child, lap_seed(seed, self.number, number)
