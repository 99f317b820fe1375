"""`.bucket(length_fn, ...)`: batches of samples of like length.

It lowers to three nodes. A map in the workers labels each element with its bucket. A stream node sorts the elements
into the buckets, in order, and gives each that fills. A node in the workers collates those.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.failures import NOTHING, Failed
from feedline.ops.base import Context, Demand, FunctionOperator, Node, UserObject, as_indexed
from feedline.ops.map import MapNode
from feedline.order.permutation import Positions
from feedline.tasks.batching import Batcher, Collation
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item, TaskContext
from feedline.tasks.indexed import Fetched, Given, IndexedNode
from feedline.tasks.stages import Function
from feedline.tasks.streams import Chunks, Runner, StreamNode, UnaryStream, detached


@dataclass(frozen=True, eq=False)
class Bucket(FunctionOperator):
    """Its function is a `labeller`."""

    collation: Collation
    sizes: list[int]  # of each bucket's batches
    drop_last: bool

    def demand(self, downstream: Demand) -> Demand:
        return Demand(max(self.sizes), unbatches=max(0, downstream.unbatches - 1))

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [("collate", self.collation.function), (name, self.function)]

    def groups(self, node: Node, context: Context, drop_last: bool) -> IndexedNode:
        """The node whose elements are each the members of one batch."""
        labelled = context.stream(MapNode(as_indexed(node), context.name, self.function))
        return Given(StreamBucket(labelled, self.sizes, drop_last))

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node = BucketNode(self.groups(inputs[0], context, self.drop_last), self.label, self.collation)
        node.is_unbatched = context.demand.unbatches > 0
        return node

    def key_values(self) -> list[object]:
        assert isinstance(self.function, functools.partial)
        return [self.function.args[0], self.collation]  # its name has the boundaries and the sizes


def labeller(length_fn: Function, boundaries: Sequence[int]) -> Function:
    """The function that pairs an element with the number of its bucket."""
    return functools.partial(_label, length_fn, boundaries)


def _label(length_fn: Function, boundaries: Sequence[int], element: Any) -> tuple[int, Any]:
    return bisect.bisect_right(boundaries, length_fn(element)), element


class StreamBucket(UnaryStream):
    """Takes labelled elements, and gives the members of each batch as one item.

    A resume point is where the oldest element that still waits came in, how many batches had been made by then, and how
    full each bucket was. It begins again from there, with stand-ins for the elements before.
    """

    def __init__(self, child: StreamNode, sizes: Sequence[int], drop_last: bool) -> None:
        super().__init__(child, None)
        self.sizes, self.drop_last = sizes, drop_last

    def bookmark(self, log: ResumeLog, key: int, count: int) -> Bookmark:
        if not (mark := log.find(self, key, count).mark):
            return Bookmark(0, count)
        return self.over_child(log, key, Bookmark(mark[1], count - mark[1], mark), mark[0])

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        position, made, *fills = at.mark or (0, 0, *(0 for _ in self.sizes))
        buckets: list[list[Item]] = [[(None, None)] * fill for fill in fills]
        begun = {number: tuple(at.mark) for number, fill in enumerate(fills) if fill}  # oldest first
        for chunk in chunks:
            full: list[list[Item]] = []
            earlier = list(map(len, buckets))  # the members from earlier chunks
            for sample, labelled in chunk:
                position, before = position + 1, made + len(full)
                if type(labelled) is Failed:
                    full.append([(sample, Failed(NOTHING, labelled.failures))])  # it has no length, so no bucket
                    if (labelled := labelled.value) is NOTHING:
                        continue
                number, element = labelled
                if not buckets[number]:
                    begun[number] = position - 1, before, *map(len, buckets)
                buckets[number].append((sample, element))
                if len(buckets[number]) == self.sizes[number]:
                    runner.resume_log.record(self, key, made + len(full), *next(iter(begun.values())))
                    full.append(buckets[number])
                    buckets[number], earlier[number] = [], 0
                    del begun[number]
            for bucket, count in zip(buckets, earlier):
                bucket[count:] = detached(bucket[count:])
            made += len(full)
            yield list(map(_grouped, full))
        if not self.drop_last:
            yield [_grouped(bucket) for bucket in buckets if bucket]


def _grouped(members: list[Item]) -> Item:
    return [sample for sample, _ in members], [element for _, element in members]


class BucketNode(Batcher):
    """Collates items that are each the members of one batch."""

    def fetch(self, positions: Positions, key: int, context: TaskContext) -> Fetched:
        groups, samples = self.child.fetch(positions, key, context)
        return self.batches([Fetched(group, names) for group, names in zip(groups, samples)], context)
