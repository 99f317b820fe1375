"""Takes pipelines apart and builds them anew. No other part of the commands knows a pipeline's private fields."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline.pipeline.batching import Collation, Lookup
from feedline.pipeline.compiler import Compiler, Node
from feedline.pipeline.description import Pipeline

Alter = Callable[[Compiler, Any], Node]  # gives the node that takes the place of a compiled one

_BATCHERS = Compiler.batch, Compiler.bucket


class Coverage(NamedTuple):
    """A pipeline that goes over all the data of another, once."""

    pipeline: Pipeline
    indexed: bool
    endless: bool
    may_be_endless: bool
    joins: bool  # it makes batches


def coverage_of(pipeline: Pipeline, tap: Alter) -> Coverage:
    """`tap` alters each step that is the first to join its samples."""
    whole = _rewritten(pipeline, tap)
    joins = _uses(pipeline, [*_BATCHERS, Compiler.ordered_source])
    return Coverage(whole, whole._traits.indexed, whole._traits.endless, _may_be_endless(whole), joins)


def followed_by(pipeline: Pipeline, label: str, alter: Alter) -> Pipeline:
    return pipeline._then(label, alter)


def collated(batches: Pipeline, collation: Collation) -> Pipeline:
    """Another collation for a pipeline that ends in `.batch`, or is a source whose order gives batches."""
    if batches._build is not Compiler.batch:
        return followed_by(batches, "batch_sampler", functools.partial(_collate_by, collation))
    label, _, *sizes = batches._arguments
    return replace(batches, _arguments=(label, collation, *sizes))


def _collate_by(collation: Collation, compiler: Compiler, batches: Lookup) -> Node:
    compiler.root("collate_fn", collation.function)
    batches.collation = collation
    return batches


def _rewritten(pipeline: Pipeline, tap: Alter) -> Pipeline:
    build, inputs = pipeline._build, tuple(_rewritten(each, tap) for each in _inputs(pipeline))
    if _is_left_out(pipeline, inputs):
        return inputs[0]
    new = _over(inputs, pipeline) if inputs else pipeline
    if build is Compiler.mix:
        weights, until_first = pipeline._arguments
        return replace(new, _arguments=(weights, until_first and not pipeline._traits.endless and _may_be_endless(new)))
    is_first = not any(_uses(each, _BATCHERS) for each in _inputs(pipeline))
    if build is Compiler.ordered_source or (build in _BATCHERS and is_first):
        return replace(new, _build=_Tapped(build, tap))
    return new


@dataclass
class _Tapped:
    build: Callable[..., Node]
    tap: Alter

    def __call__(self, compiler: Compiler, *arguments: Any) -> Node:
        return self.tap(compiler, self.build(compiler, *arguments))


def _over(inputs: tuple[Pipeline, ...], pipeline: Pipeline) -> Pipeline:
    indexed = all(each._traits.indexed for each in (pipeline, *inputs))
    endless = pipeline._build is not Compiler.take and any(each._traits.endless for each in inputs)
    return replace(pipeline, _inputs=inputs, _traits=replace(pipeline._traits, indexed=indexed, endless=endless))


def _is_left_out(pipeline: Pipeline, inputs: Sequence[Pipeline]) -> bool:
    """Operators that would repeat samples, hide some that another epoch or rank reads, or store their failures."""
    if pipeline._build is Compiler.take:
        return (pipeline._traits.shuffled or pipeline._traits.sharded) and not _may_be_endless(inputs[0])
    if pipeline._build in (Compiler.shuffle, Compiler.split):
        return not inputs[0]._traits.indexed  # only a cache had given it an index
    return pipeline._build in (Compiler.repeat, Compiler.shard, Compiler.cache)


def _may_be_endless(pipeline: Pipeline) -> bool:
    """Of one that has been rewritten, in which only a source can be."""
    if pipeline._build is Compiler.stream:
        return pipeline._arguments[-1] is None  # its length
    if not pipeline._inputs:
        return pipeline._traits.endless or isinstance(pipeline._build, _Tapped)  # the user's own order
    return pipeline._build is not Compiler.take and any(map(_may_be_endless, pipeline._inputs))


def _uses(pipeline: Pipeline, builds: Sequence[Any]) -> bool:
    return pipeline._build in builds or any(_uses(each, builds) for each in _inputs(pipeline))


def _inputs(pipeline: Pipeline) -> tuple[Pipeline, ...]:
    return pipeline._arguments[1].args if pipeline._build is Compiler.cache else pipeline._inputs
