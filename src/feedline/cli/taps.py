"""Steps that make a pipeline say what it sees on the way.

A `Sighting` travels in the list of an element's failures, which every operator hands on to the consumer.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.cli.looks import FREE, ROWS, UNKNOWN, Look, look_at
from feedline.cli.rewriting import Coverage, coverage_of, followed_by
from feedline.pipeline.batching import Batch, Batcher, Lookup
from feedline.pipeline.bookmarks import Bookmark
from feedline.pipeline.buckets import Groups
from feedline.pipeline.compiler import Compiler, Node
from feedline.pipeline.description import Pipeline
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.flows import Chunks, Filtered, Runner
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, ORIGIN, Run
from feedline.pipeline.stages import Function, Map
from feedline.pipeline.steps import Fetched
from feedline.pipeline.structure import leaves, steady
from feedline.pipeline.tasks import Stream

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
    coverage = coverage_of(pipeline, _tap_batches)
    output = functools.partial(_Output.over, joins=coverage.joins, sizes=ROWS if gives_batches else UNKNOWN)
    return coverage._replace(pipeline=followed_by(coverage.pipeline, "the output", output))


class _Tap(Batcher):
    """Looks at all the samples of a batch before any is joined."""

    number: int
    whole: Sequence[int] = ()  # with drop_last, the sizes of the batches that the later stages expect

    def _batch(self, group: Fetched, mark: int, run: Run) -> Any:
        looks: list[Look] = []
        elements = [self._look(*pair, looks) for pair in zip(group.samples, steady(group.elements))]
        if self.whole and len(looks) not in self.whole:
            elements = [Flawed(NOTHING, element.failures if type(element) is Flawed else []) for element in elements]
        nan = any(isinstance(pad, (float, np.floating)) and not np.isfinite(pad) for pad in leaves(self.collation.pad))
        notes: list[Any] = [Sighting(self.number, self.name, looks, pads_with_nan=nan)]
        return Flawed(NOTHING, notes).holding(super()._batch(Fetched(iter(elements), group.samples), mark, run))

    def _look(self, sample: Any, element: Any, looks: list[Look]) -> Any:
        flaw = element if type(element) is Flawed else Flawed(element, [])
        try:
            if flaw.value is not NOTHING:
                looks.append(look_at(sample, flaw.value, self.collation))
        except Exception as error:
            return Flawed(NOTHING, [*flaw.failures, Failure.of(error, self.name, sample)])
        return element


class _Batch(_Tap, Batch):
    pass


class _Groups(_Tap, Groups):
    pass


class _Lookup(_Tap, Lookup):
    pass


def _tap_batches(compiler: Compiler, node: Batch | Groups | Lookup) -> Node:
    tap: _Tap
    if isinstance(node, Batch):
        tap = _Batch(node.child, node.name, node.collation, node.size, False)
        tap.whole, tap.may_gather = [node.size] if node.drop_last else (), False
    elif isinstance(node, Groups):
        tap, buckets = _Groups(node.child, node.name, node.collation), node.given.flow  # type: ignore[union-attr]
        tap.whole, buckets.drop_last = buckets.sizes if buckets.drop_last else (), False
    else:
        tap = _Lookup(node.child, node.source, node.collation)
    tap.number = compiler.number("tap")
    tap.runs_user_code |= tap.given is not None  # or it would all be done in this process
    return tap


class _Output(Map):
    """Looks at what the consumer would get."""

    joins: bool  # a tap below has seen the samples of whatever is known by a list of them
    sizes: str  # of any other element

    @classmethod
    def over(cls, compiler: Compiler, node: Node, joins: bool, sizes: str) -> Node:
        tap = cls(compiler.step(node), "the output", tuple, runs_user_code=False)
        tap.joins, tap.sizes = joins, sizes
        for stream in compiler.program.streams:
            if not stream.gives_keys:
                stream.open = functools.partial(_read_until_broken, replace(stream))
        flow = compiler.flow(tap)
        return _Notes(flow, flow.length)

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        def look(value: Any) -> Flawed:
            sample = run.locate(run.progress[MARK], run.progress[ORIGIN])[1]
            joined = self.joins and type(sample) is list
            sizes = FREE if joined else self.sizes
            seen = look_at(sample, value, sizes, "sample" if sizes == UNKNOWN else "batch")
            notes: list[Any] = [Sighting(OUTPUT, self.name, [seen], not joined)]
            return Flawed(value, notes)

        return look


def _read_until_broken(stream: Stream, shard: int, epoch: int, key: int) -> Iterator[Any]:
    """So that the other shards, and the samples before the failure, are still checked."""
    position = 0
    try:
        for element in stream.open(shard, epoch, key):
            yield element
            position += 1
    except Exception as error:
        yield Flawed(NOTHING, [BrokenShard.of(error, stream.name, stream.sample(shard, position))])


class _Notes(Filtered):
    """Puts each element's failures in its place, so that the consumer raises none of them."""

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        for chunk in chunks:
            yield [(sample, element.failures) for sample, element in chunk]
