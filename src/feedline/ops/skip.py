"""`.skip(n)`: a slice of the positions, or a stream that drops its first `n` elements after they have been made."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.tasks.bookmarks import BEGINNING, Bookmark, ResumeLog
from feedline.tasks.indexed import Length, Slice
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential


@dataclass(frozen=True, eq=False)
class Skip(Operator):
    """Leaves out the first `count` elements."""

    count: int

    only_moves = True

    def cuts(self) -> bool:
        return True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        [node] = inputs
        length = None if node.length is None else max(node.length - self.count, 0)
        if seekable := seekable_nodes(inputs):
            return Slice(seekable[0], self.count, length)
        return SequentialSkip(context.sequential(node), self.count, length)


class SequentialSkip(UnarySequential):
    """Drops the first `count` items of its child. Its position is the child's less `count`."""

    def __init__(self, child: SequentialNode, count: int, length: Length) -> None:
        super().__init__(child, length)
        self.count = count

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        return self.over_child(log, seed, Bookmark(count), count + self.count) if count else BEGINNING

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        unwanted = 0 if at.start else self.count
        failures: list[Failure] = []  # a failure may have moved the cut, so it is reported all the same
        for chunk in chunks:
            failures += (f for _, value in chunk[:unwanted] if type(value) is Failed for f in value.failures)
            kept, unwanted = chunk[unwanted:], max(0, unwanted - len(chunk))
            if kept and failures:
                kept, failures = [(kept[0][0], Failed(NOTHING, failures).holding(kept[0][1])), *kept[1:]], []
            yield kept
        if failures:
            yield [(None, Failed(NOTHING, failures))]
