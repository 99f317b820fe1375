"""Indexed nodes that make a pipeline say what it sees on the way.

A `Sighting` travels in the list of an element's failures, which every operator hands on to the consumer.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.cli.looks import FREE, ROWS, UNKNOWN, Look, look_at
from feedline.cli.rewriting import Coverage, coverage_of
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.structure import leaves, stable
from feedline.ops.base import Context, Node, Opened, Operator, SourceOperator, UserObject, as_indexed
from feedline.ops.batch import Batch
from feedline.ops.bucket import Bucket, BucketNode
from feedline.ops.map import MapNode
from feedline.ops.ordered_source import OrderedSource
from feedline.ops.source import IndexedSource
from feedline.ops.stream import Interleave
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import followed_by
from feedline.tasks import batching
from feedline.tasks.batching import Batcher, Lookup
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode
from feedline.tasks.program import Stream
from feedline.tasks.stages import Function
from feedline.tasks.streams import Chunks, Runner, UnaryStream

OUTPUT = 0  # the number of the last tap


class Sighting(NamedTuple):
    tap: int
    stage: str
    looks: list[Look]
    of_samples: bool = True  # and not of a batch whose samples have been seen
    pads_with_nan: bool = False


class BrokenShard(Failure):
    """Its stream's generator raised, so the rest of that shard can't be read."""


def tapped(pipeline: Pipeline, gives_batches: bool) -> Coverage:
    """All the data once, in a pipeline whose elements are lists of failures and sightings."""
    coverage = coverage_of(pipeline, _tap)
    output = _Output("the output", coverage.joins, sizes=ROWS if gives_batches else UNKNOWN)
    return coverage._replace(pipeline=followed_by(coverage.pipeline, output))


def _tap(operator: Operator, is_first: bool) -> Operator:
    """What takes an operator's place. `is_first` says that nothing before it has joined its samples."""
    if isinstance(operator, OrderedSource):
        return _TappedOrder(**vars(operator))
    if isinstance(operator, SourceOperator) and not isinstance(operator, IndexedSource):
        return _UntilBroken(operator.label, operator)
    if isinstance(operator, Batch) and is_first:
        return _TappedBatch(**vars(operator))
    if isinstance(operator, Bucket) and is_first:
        return _TappedBucket(**vars(operator))
    return operator


class _Tap(Batcher):
    """Looks at all the samples of a batch before any is joined."""

    def set_up(self, context: Context, whole: Sequence[int] = ()) -> Self:
        """With drop_last, `whole` has the sizes of the batches that the later stages expect."""
        self.number, self.whole, self.is_unbatched = context.number, whole, context.demand.unbatches > 0
        self.may_gather = False  # which would make a batch without its samples
        self.runs_user_code |= self.given is not None  # or it would all be done in this process
        return self

    def _batch(self, group: Fetched, mark: int, context: TaskContext) -> Any:
        looks: list[Look] = []
        elements = [self._look(*pair, looks) for pair in zip(group.samples, stable(group.elements))]
        if self.whole and len(looks) not in self.whole:
            elements = [Failed(NOTHING, element.failures if type(element) is Failed else []) for element in elements]
        nan = any(isinstance(pad, (float, np.floating)) and not np.isfinite(pad) for pad in leaves(self.collation.pad))
        notes: list[Any] = [Sighting(self.number, self.name, looks, pads_with_nan=nan)]
        return Failed(NOTHING, notes).holding(super()._batch(Fetched(iter(elements), group.samples), mark, context))

    def _look(self, sample: Any, element: Any, looks: list[Look]) -> Any:
        failed = element if type(element) is Failed else Failed(element, [])
        try:
            if failed.value is not NOTHING:
                looks.append(look_at(sample, failed.value, self.collation))
        except Exception as error:
            return Failed(NOTHING, [*failed.failures, Failure.of(error, self.name, sample)])
        return element


class _Batch(_Tap, batching.Batch):
    pass


class _Groups(_Tap, BucketNode):
    pass


class _Lookup(_Tap, Lookup):
    pass


class _Numbered:
    """For operators that make a `_Tap`, which is known by its number."""

    def series(self, inputs: Sequence[Node]) -> str:
        return "tap"


class _TappedBatch(_Numbered, Batch):
    """It makes a short last batch even with drop_last, so that those samples are seen too."""

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node = _Batch(context.aligned(inputs[0]), self.label, self.collation, self.size, drop_last=False)
        return node.set_up(context, [self.size] if self.drop_last else ())


class _TappedBucket(_Numbered, Bucket):
    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node = _Groups(self.groups(inputs[0], context, drop_last=False), self.label, self.collation)
        return node.set_up(context, self.sizes if self.drop_last else ())


class _TappedOrder(_Numbered, OrderedSource):
    def open(self, context: Context) -> Opened:
        opened = super().open(context)
        assert isinstance(opened.node, Lookup)
        return opened._replace(node=_Lookup(opened.node.child, opened.node.source, self.collation).set_up(context))


@dataclass(frozen=True, eq=False)
class _UntilBroken(SourceOperator):
    """A stream in which an exception ends only its own shard."""

    source: SourceOperator

    def series(self, inputs: Sequence[Node]) -> str | None:
        return self.source.series(inputs)

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return self.source.user_objects(name)

    def may_be_endless(self) -> bool:
        return self.source.may_be_endless()

    def open(self, context: Context) -> Opened:
        opened = self.source.open(context)
        interleave = opened.node
        assert isinstance(interleave, Interleave)
        stream = replace(interleave.stream, open=functools.partial(_read_until_broken, interleave.stream))
        return opened._replace(node=Interleave(interleave.number, stream, interleave.size, interleave.length))


@dataclass(frozen=True, eq=False)
class _Output(Operator):
    """Looks at what the consumer would get, and gives it the notes in its place."""

    joins: bool  # a tap below has seen the samples of whatever is known by a list of them
    sizes: str  # of any other element

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        stream = context.stream(_OutputNode(as_indexed(inputs[0]), self))
        return _Notes(stream, stream.length)


class _OutputNode(MapNode):
    def __init__(self, child: IndexedNode, output: _Output) -> None:
        super().__init__(child, output.label, tuple, runs_user_code=False)
        self.joins, self.sizes = output.joins, output.sizes

    def bind(self, positions: Positions, key: int, marks: range, context: TaskContext) -> Function:
        def look(value: Any) -> Failed:
            sample = context.locate(context.progress[MARK], context.progress[ORIGIN])[1]
            joined = self.joins and type(sample) is list
            sizes = FREE if joined else self.sizes
            seen = look_at(sample, value, sizes, "sample" if sizes == UNKNOWN else "batch")
            notes: list[Any] = [Sighting(OUTPUT, self.name, [seen], not joined)]
            return Failed(value, notes)

        return look


def _read_until_broken(stream: Stream, shard: int, epoch: int, key: int) -> Iterator[Any]:
    """So that the other shards, and the samples before the failure, are still checked."""
    position = 0
    try:
        for element in stream.open(shard, epoch, key):
            yield element
            position += 1
    except Exception as error:
        yield Failed(NOTHING, [BrokenShard.of(error, stream.name, stream.sample(shard, position))])


class _Notes(UnaryStream):
    """Puts each element's failures in its place, so that the consumer raises none of them."""

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        for chunk in chunks:
            yield [(sample, element.failures) for sample, element in chunk]
