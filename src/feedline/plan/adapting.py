"""The few operators that only adapters need, and what they ask about a pipeline. None of this is public."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.ops.base import Context, Node, Opened, Operator, SourceOperator, UserObject
from feedline.ops.batch import Batch
from feedline.ops.bucket import Bucket
from feedline.ops.map import MapNode
from feedline.ops.source import IndexedSource
from feedline.ops.unbatch import Unbatch
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline, Traits
from feedline.plan.tree import followed_by, inputs_of, operator_of
from feedline.tasks.context import TaskContext
from feedline.tasks.fragment import Fragment
from feedline.tasks.indexed import ENDLESS, Fetched, Given, IndexedNode, Source
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.sequential import Fed
from feedline.tasks.stages import Function

Surround = Callable[[int, int], AbstractContextManager[object]]  # of a pass's seed and an index


class Batching(NamedTuple):
    """How the shapes of one operator's batches may vary."""

    pads: bool
    is_always_full: bool


def batchings_of(pipeline: Pipeline) -> list[Batching]:
    """Of the operators that made the batches which come out of a pipeline. It is empty if samples come out."""
    operator = operator_of(pipeline)
    if isinstance(operator, Unbatch):
        return []
    if isinstance(operator, Batch | Bucket):
        return [Batching(operator.collation.pad_value is not None, isinstance(operator, Batch) and operator.drop_last)]
    return [batching for upstream in inputs_of(pipeline) for batching in batchings_of(upstream)]


def with_worker_setup(pipeline: Pipeline, label: str, setup: Callable[[int], None] | None) -> Pipeline:
    """The same elements, from workers that have each run `setup` with their number. Saved states hold the label.

    Args:
        pipeline: What to compute.
        label: Of the operator that this adds.
        setup: A function of a worker's number, or None for no set-up.
    """
    return followed_by(pipeline, _WorkerSetup(label, setup))


@dataclass(frozen=True, eq=False)
class _WorkerSetup(Operator):
    setup: Callable[[int], None] | None

    def takes(self) -> int:
        return 1

    def worker_setup(self) -> Callable[[int], None] | None:
        return self.setup

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return inputs[0]


def map_over_feed(label: str, function: Function, call: Function) -> Pipeline:
    """A pipeline that maps the elements which the consumer feeds to its pass.

    Args:
        label: For errors and statistics.
        function: The user's own, to be named if it can't be sent to a worker.
        call: Wraps it, and is called on each element.
    """
    return Pipeline(_MapOverFeed(label, function, call), _traits=Traits(indexed=False))


@dataclass(frozen=True, eq=False)
class _MapOverFeed(SourceOperator):
    function: Function
    call: Function

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [(name, self.function), (name, self.call)]

    def open(self, context: Context) -> Opened:
        node = MapNode(Given(Fed()), context.name, self.call)
        fragment = Fragment(node, size=1, named=False, regrouped=True)  # tf.data gets the results stacked anyway
        return Opened(ParallelMap(context.first_fragment, fragment))


def batches_of(dataset: Any, count: Callable[[Any], int | None], surround: Callable[[], Surround]) -> Pipeline:
    """A source over a framework's dataset of batches.

    Args:
        dataset: Anything with `[]`.
        count: Gives its length, or None if it has no end. It is asked for each pass.
        surround: Is called for each pass too. What it gives is entered around each read, in the worker.
    """
    source = _Batches(f"source({type(dataset).__name__})", dataset, count=count, surround=surround)
    return Pipeline(source, _traits=Traits(endless=count(dataset) is None))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Batches(IndexedSource):
    count: Callable[[Any], int | None]
    surround: Callable[[], Surround]

    def open(self, context: Context) -> Opened:
        count = self.count(self.data)
        source = Source(context.name, self.data, ENDLESS if count is None else count)
        return Opened(_Surrounded(source, self.surround()), source)


class _Surrounded(IndexedNode):
    runs_user_code = True

    def __init__(self, source: Source, surround: Surround) -> None:
        self._source, self._surround = source, surround
        self.length, self.separable = source.length, source.separable

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        fetched = self._source.fetch(positions, seed, context)
        return Fetched(self._read_each(iter(fetched.elements), positions.tolist(), seed), fetched.samples)

    def _read_each(self, batches: Iterator[Any], indices: list[int], seed: int) -> Iterator[Any]:
        for index in indices:
            with self._surround(seed, index):
                batch = next(batches)
            yield batch
