"""Rewrites a pipeline into one that goes over all of its data exactly once, for `feedline check`.

Repeats, shards and caches are left out, and so is a `take` that would hide samples which another epoch reads.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from feedline.ops.base import Operator, SourceOperator
from feedline.ops.batch import Batch
from feedline.ops.bucket import Bucket
from feedline.ops.cache import Cache
from feedline.ops.mix import Mix
from feedline.ops.ordered_source import OrderedSource
from feedline.ops.repeat import Repeat
from feedline.ops.shard import Shard
from feedline.ops.shuffle import Shuffle
from feedline.ops.split import Split
from feedline.ops.take import Take
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import inputs_of, operator_of, operators_in, rebuilt, traits_of
from feedline.tasks.batching import Collation

# Gives what takes the place of an operator. It is also told whether that is the first to join its samples.
Tap = Callable[[Operator, bool], Operator]


class Coverage(NamedTuple):
    """A pipeline that goes over all the data of another, once."""

    pipeline: Pipeline
    indexed: bool
    endless: bool
    may_be_endless: bool
    joins: bool  # it makes batches


def coverage_of(pipeline: Pipeline, tap: Tap) -> Coverage:
    whole = _rewritten(pipeline, tap)
    joins = any(isinstance(operator, Batch | Bucket | OrderedSource) for operator in operators_in(pipeline))
    return Coverage(whole, traits_of(whole).indexed, traits_of(whole).endless, _may_be_endless(whole), joins)


def collated(batches: Pipeline, collation: Collation) -> Pipeline:
    """Another collation for a pipeline that ends in `.batch`, or is a source whose order gives batches."""
    operator = operator_of(batches)
    assert isinstance(operator, Batch | OrderedSource)
    return rebuilt(batches, replace(operator, collation=collation))


def _rewritten(pipeline: Pipeline, tap: Tap) -> Pipeline:
    operator, inputs = operator_of(pipeline), [_rewritten(each, tap) for each in inputs_of(pipeline)]
    if not inputs:
        return rebuilt(pipeline, tap(operator, True))
    if _is_left_out(pipeline, inputs[0]):
        return inputs[0]
    if isinstance(operator, Mix):  # it reads every input to its end, unless one may have none
        until_first = operator.until_first and not traits_of(pipeline).endless and any(map(_may_be_endless, inputs))
        operator = replace(operator, until_first=until_first)
    is_first = not any(isinstance(earlier, Batch | Bucket) for each in inputs for earlier in operators_in(each))
    indexed = all(traits_of(each).indexed for each in (pipeline, *inputs))
    endless = not isinstance(operator, Take) and any(traits_of(each).endless for each in inputs)
    return rebuilt(pipeline, tap(operator, is_first), inputs, indexed=indexed, endless=endless)


def _is_left_out(pipeline: Pipeline, new_input: Pipeline) -> bool:
    """Operators that would repeat samples, hide some that another epoch or rank reads, or store their failures."""
    operator, traits = operator_of(pipeline), traits_of(pipeline)
    if isinstance(operator, Take):
        return (traits.shuffled or traits.sharded) and not _may_be_endless(new_input)
    if isinstance(operator, Shuffle | Split):
        return not traits_of(new_input).indexed  # only a cache had given it an index
    return isinstance(operator, Repeat | Shard | Cache)


def _may_be_endless(pipeline: Pipeline) -> bool:
    """Of one that has been rewritten, in which only a source can be."""
    operator = operator_of(pipeline)
    if isinstance(operator, SourceOperator):
        return traits_of(pipeline).endless or operator.may_be_endless()
    return not isinstance(operator, Take) and any(map(_may_be_endless, inputs_of(pipeline)))
