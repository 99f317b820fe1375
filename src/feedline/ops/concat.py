"""`concat([a, b])`: one input after another. It is arithmetic on positions if every input is indexed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.order.blocks import find, joined_blocks
from feedline.order.permutation import Positions
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined, Length
from feedline.tasks.sequential import Chained, SequentialNode


@dataclass(frozen=True, eq=False)
class Concat(Operator):
    only_moves = keeps_strides = True

    def readers(self, of_inputs: Sequence[int]) -> int:
        return max(of_inputs)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        known = [node.length for node in inputs if node.length is not None]
        length = sum(known) if len(known) == len(inputs) else None
        if nodes := seekable_nodes(inputs):
            return IndexedConcat(nodes, length)
        return SequentialConcat(context.all_sequential(inputs), length)


class IndexedConcat(Joined):
    """Finds the part of a position by where each part starts."""

    def __init__(self, children: Sequence[IndexedNode], length: Length) -> None:
        super().__init__(children, length)
        self.starts = np.array([0, *itertools.accumulate(child.length for child in children[:-1])], np.int64)
        if length != ENDLESS:
            self.blocks = joined_blocks([(int(child.length or 0), child.blocks) for child in children])

    def in_blocks(self) -> IndexedNode:
        return IndexedConcat([child.in_blocks() for child in self.children], self.length)

    def split(self, positions: Positions, seed: int) -> tuple[Positions, Positions]:
        parts = find(self.starts, positions)
        return parts, positions - self.starts[parts]


class SequentialConcat(Chained):
    """Begins a part only when the one before it has ended."""

    def __init__(self, children: Sequence[SequentialNode], length: Length) -> None:
        self.inputs, self.count, self.length = children, len(children), length
        self.finite = all(child.finite for child in children)

    def part(self, number: int, seed: int) -> tuple[SequentialNode, int]:
        return self.inputs[number], seed
