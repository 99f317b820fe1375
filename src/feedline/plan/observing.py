"""How a pipeline is lowered for an observer, so that one pass shows it all of the data, once.

The compiler asks `as_observed` about each operator. Those that would repeat samples, or hide some that another epoch
or rank reads, hand on their input as it is. The first to batch some samples gets a `Tap`. Every other operator is
lowered as for any pass. `tasks/observing.py` says what then happens in the workers.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.data.failures import NOTHING, Failed
from feedline.ops.base import Context, Node, Operator, SourceOperator, as_indexed, seekable_nodes
from feedline.ops.batch import Batch
from feedline.ops.bucket import Bucket
from feedline.ops.cache import Cache
from feedline.ops.map import MapNode
from feedline.ops.mix import Mix
from feedline.ops.ordered_source import OrderedSource
from feedline.ops.repeat import Repeat
from feedline.ops.sample import Sample
from feedline.ops.shard import Shard
from feedline.ops.shuffle import Shuffle
from feedline.ops.split import Split
from feedline.ops.take import Take
from feedline.ops.zip import Zip
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import followed_by, inputs_of, operator_of, operators_in, traits_of
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.observing import BrokenShard, Observed, Observer, Tap, observe_output
from feedline.tasks.program import Stream
from feedline.tasks.sequential import Chunks, Runner, UnarySequential
from feedline.tasks.stages import Function


def as_observed(pipeline: Pipeline, inputs: Sequence[Node], observer: Observer[Any], place: int) -> Operator | None:
    """The pipeline's last operator, with the arguments to lower it with; or None if it is passed over.

    Args:
        pipeline: What ends in the operator.
        inputs: Its inputs, lowered.
        observer: Of the pass.
        place: A number that no other operator has.
    """
    operator, traits, upstream = operator_of(pipeline), traits_of(pipeline), inputs_of(pipeline)
    is_finite = not any(map(may_be_endless, upstream))
    if isinstance(operator, Repeat | Sample | Shard | Cache):
        return None
    if isinstance(operator, Take) and (traits.shuffled or traits.sharded) and is_finite:
        return None
    if isinstance(operator, Shuffle | Split) and not seekable_nodes(inputs):  # only a cache had given them an index
        return None
    if isinstance(operator, Mix) and (traits.endless or is_finite):
        return replace(operator, until_first=False)
    if isinstance(operator, Zip) and _has(pipeline, Repeat, Sample, Take, Mix, Batch, Bucket):
        # These rules may have changed the lengths of its inputs.
        return replace(operator, parts=tuple(part._replace(endless=False) for part in operator.parts), stretches=True)
    if isinstance(operator, OrderedSource):
        return replace(operator, collation=replace(operator.collation, tap=Tap(observer, place)))
    if isinstance(operator, Batch | Bucket) and not _has(upstream[0], Batch, Bucket):
        sizes = [operator.size] if isinstance(operator, Batch) else operator.labeller.sizes
        if isinstance(operator, Bucket) and operator.labeller.budget is not None:
            sizes = []  # a batch of any size may be full
        tap = Tap(observer, place, sizes if operator.drop_last else ())
        return replace(operator, collation=replace(operator.collation, tap=tap), drop_last=False)
    return operator


def may_be_endless(pipeline: Pipeline) -> bool:
    """Of an observed pass, in which nothing repeats and so only a source can be."""
    operator = operator_of(pipeline)
    if isinstance(operator, SourceOperator):
        return traits_of(pipeline).endless or operator.may_be_endless()
    return not isinstance(operator, Take) and any(map(may_be_endless, inputs_of(pipeline)))


def _has(pipeline: Pipeline, *kinds: type[Operator]) -> bool:
    return any(isinstance(operator, kinds) for operator in operators_in(pipeline))


def until_broken(stream: Stream) -> Stream:
    """A stream in which an exception ends only its own shard, so that the others are still observed."""
    return stream if stream.gives_keys else replace(stream, open=functools.partial(_read_until_broken, stream))


def _read_until_broken(stream: Stream, shard: int, epoch: int, seed: int) -> Iterator[Any]:
    position = 0
    try:
        for element in stream.open(shard, epoch, seed):
            yield element
            position += 1
    except Exception as error:
        yield Failed(NOTHING, [BrokenShard.of(error, stream.name, stream.sample(shard, position))])


def with_observed_output(pipeline: Pipeline, observer: Observer[Any]) -> Pipeline:
    """The pipeline, ending in the operator that gives an `Observed` for each of its elements.

    Args:
        pipeline: What is observed.
        observer: Is shown each element, in the worker that made it.
    """
    return followed_by(pipeline, _Output("the output", observer, _has(pipeline, Batch, Bucket, OrderedSource)))


@dataclass(frozen=True, eq=False)
class _Output(Operator):
    observer: Observer[Any]
    has_tap: bool  # so an element that is known by a list of samples is a batch whose samples have been shown

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node = context.sequential(_OutputNode(as_indexed(inputs[0]), self))
        return _Unpacked(node, node.length)


class _OutputNode(MapNode):
    def __init__(self, child: IndexedNode, output: _Output) -> None:
        super().__init__(child, output.label, tuple, runs_user_code=False)
        self._observer, self._has_tap = output.observer, output.has_tap

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        def observe(value: Any) -> Failed:
            _, name = context.locate(context.progress[MARK], context.progress[ORIGIN])
            return observe_output(self._observer, name, value, self._has_tap and type(name) is list)

        return observe


class _Unpacked(UnarySequential):
    """Takes the failures out of each element, so that the consumer raises none of them."""

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        for chunk in chunks:
            yield [(name, Observed.of(element)) for name, element in chunk]
