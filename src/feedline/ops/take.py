"""`.take(n)`: a slice of the positions, or a sequential node that stops after `n` elements.

At the end of a pipeline its count may change between saving a state and loading it: see `plan/resharding.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.indexed import Length, Slice
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential


@dataclass(frozen=True, eq=False)
class Take(Operator):
    count: int

    only_moves = keeps_strides = True

    def cuts(self) -> bool:
        return True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = inputs
        length = None if node.length is None else min(node.length, self.count)
        if nodes := seekable_nodes(inputs):
            return Slice(nodes[0], 0, length)
        return SequentialTake(context.sequential(node), self.count, length)


class SequentialTake(UnarySequential):
    """Stops reading its child after `count` items. Its position is the child's, so it records no resume points."""

    def __init__(self, child: SequentialNode, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count, self.finite = count, True

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        return self.over_child(log, seed, Bookmark(count), min(count, self.count))

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        wanted = self.count - at.start
        while wanted > 0 and (chunk := next(chunks, None)) is not None:
            yield chunk[:wanted]
            wanted -= len(chunk)
