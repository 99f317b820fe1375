"""Makes the `Plan` for one pass over a pipeline: a program for the workers, and a sequential node for the consumer.

`_lower` walks the tree of operators. A `Demand` goes down towards the sources, and nodes come back up. Operators are
met inputs first and from left to right, and whatever has a number gets it in that order: random operators, fragments
and streams. Draws and saved states depend on those numbers, so the order of the walk may never change.

What one part needs to know of the parts before it is passed along in `_Numbers`, which are never changed in place.
A plan is compiled for every pass, since the data's length may have changed, and is not edited afterwards.
"""

import functools
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from feedline.ops.base import (
    Context,
    Demand,
    Node,
    Opened,
    Operator,
    SourceOperator,
    seekable_nodes,
    sequential_nodes_in,
)
from feedline.ops.cache import Cache
from feedline.ops.remainder import Remaining
from feedline.ops.repeat import Repeat
from feedline.ops.split import Split
from feedline.ops.stream import Interleave, StreamSource
from feedline.order.blocks import NEWEST, SHUFFLE_BYTES, Order
from feedline.order.ranks import WHOLE, ShardSpec
from feedline.plan.batchable import check_batchable
from feedline.plan.observing import as_observed, until_broken, with_observed_output
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import operators_in
from feedline.tasks.block_cache import BlockCache
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.observing import Observer
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.program import Program
from feedline.tasks.provenance import DataFiles, OperatorRecord
from feedline.tasks.sequential import Chunks, Runner, SequentialNode

Tables = Mapping[Cache, Sized]

_NUMBER = attrgetter("number")


@dataclass(frozen=True)
class Plan:
    """A pipeline, lowered for the data as it is now."""

    program: Program  # goes to the workers
    root: SequentialNode  # stays with the consumer: it asks for tasks, and orders their results
    caches: Sequence[tuple[Cache, "Plan"]] = ()  # with what fills each. Such a plan runs only through `with_tables`.
    with_tables: Callable[[Tables], "Plan"] | None = None
    lengths: Sequence[int | None] = ()  # of its sources, and for a stream the number of shards too
    shard_spec: ShardSpec = WHOLE
    files: DataFiles = field(default_factory=DataFiles)
    entries: Sequence["_Entry"] = ()
    order: Order = NEWEST

    @property
    def operators(self) -> list[OperatorRecord]:
        """For the key of a cache: each operator after its inputs, with those before an earlier cache too."""
        records = []
        for entry in self.entries:
            if entry.upstream is not None:
                records += entry.upstream.operators
            records.append(_record(entry))
        return records

    @property
    def seekable(self) -> bool:
        """Whether any batch can be computed from its position alone."""
        root = self.root
        return isinstance(root, ParallelMap) and root.length is not None and bool(seekable_nodes([root.node]))

    def with_program(self, **settings: Any) -> "Plan":
        """A copy whose program has these fields changed, also once its caches are filled.

        Args:
            **settings: Fields of `Program`.
        """
        changed, with_tables = replace(self, program=replace(self.program, **settings)), self.with_tables
        if with_tables is None:
            return changed
        return replace(changed, with_tables=lambda tables: with_tables(tables).with_program(**settings))


def compile_plan(
    pipeline: Pipeline,
    stop_at_failure: bool = True,
    tables: Tables | None = None,
    order: Order = NEWEST,
    whole: bool = True,
    observer: Observer[Any] | None = None,
) -> Plan:
    """The plan for the data as it is now: sources are asked for their lengths.

    Args:
        pipeline: What to compute.
        stop_at_failure: No sample may be skipped, so a batch is given up at its first failure.
        tables: What the pipeline's caches hold.
        order: That of the state which the pass resumes.
        whole: As in `Demand`. False for what fills a cache, as the operators after that are not seen here.
        observer: Is shown all the data once, and no failure ends the pass. `observing.py` has the rules.
    """
    if observer is not None:
        pipeline, stop_at_failure = with_observed_output(pipeline, observer), False
    order, block_cache = _share_memory(pipeline, order)
    walk = _Walk(stop_at_failure, tables or {}, [], {}, observer=observer, order=order, block_cache=block_cache)
    sources = dict.fromkeys(each for each in operators_in(pipeline) if isinstance(each, SourceOperator))
    walk.sources = {source: number for number, source in enumerate(sources)}
    lowered = _lower(pipeline, Demand(whole=whole), _NONE_TAKEN, walk)
    again = functools.partial(compile_plan, pipeline, stop_at_failure, order=order, whole=whole)
    return _assemble(lowered, walk, again)


def _share_memory(pipeline: Pipeline, order: Order) -> tuple[Order, BlockCache]:
    """The sources have one budget, the largest that any was given. Those that are read at one time divide it."""

    def readers_in(part: Pipeline) -> int:
        return part._operator.readers([readers_in(each) for each in part._inputs])

    budgets = [operator.shuffle_bytes() for operator in operators_in(pipeline)]
    readers = max(1, readers_in(pipeline))
    window_bytes = order.window_bytes or max(1, (max(budgets) or SHUFFLE_BYTES) // readers)
    budget = sum(budgets) if order.version == 1 else window_bytes * readers
    return order._replace(window_bytes=window_bytes), BlockCache(budget, readers)


def plan_of_node(node: IndexedNode) -> Plan:
    """The plan that runs one node, for an adapter that has no pipeline.

    Args:
        node: It becomes the plan's only fragment.
    """
    return _assemble(_Lowered(node, WHOLE, False, {}), _Walk(True, {}, [], {}), None)


@dataclass(slots=True)
class _Numbers:
    """The numbers that the operators before some point of the walk have taken."""

    series: Mapping[str, int]  # how many random operators there are of each kind
    fragments: int
    streams: int


_NONE_TAKEN = _Numbers({}, 0, 0)


@dataclass(slots=True)
class _Lowered:
    """A pipeline that was lowered."""

    node: Node
    shard_spec: ShardSpec
    guessed: bool  # as in `Context`
    series: Mapping[str, int]  # as in `_Numbers`, after it. Its fragments and streams can be counted in its node.


@dataclass(slots=True)
class _Entry:
    """One operator that was lowered."""

    pipeline: Pipeline  # that ends in it
    name: str
    opened: Opened | None = None  # for a source or a cache
    data: object = None  # what its source node held when it was made; a snapshot may give the node a shared form
    upstream: Plan | None = None  # for a cache


@dataclass(slots=True)
class _Walk:
    """The settings of one walk, and its notes, which are only added to. No operator sees it."""

    stop_at_failure: bool
    tables: Tables
    entries: list[_Entry]  # each after its inputs
    namesakes: dict[str, dict[int, int]]  # for each label, the number of each owner, by its id
    shared: dict[object, _Lowered] | None = None  # see `_lower_ranks`
    observer: Observer[Any] | None = None
    order: Order = NEWEST
    block_cache: BlockCache | None = None
    sources: Mapping[Operator, int] = field(default_factory=dict)  # their numbers, as in `Order.dear`

    def name_for(self, operator: Operator) -> str:
        """Its label, numbered from the second on, so that errors and statistics tell two lambdas apart."""
        owner = operator.owner()
        if owner is None:
            return operator.label
        owners = self.namesakes.setdefault(operator.label, {})
        number = owners.setdefault(id(owner), len(owners) + 1)
        return f"{operator.label} #{number}" if number > 1 else operator.label


def _lower(pipeline: Pipeline, demand: Demand, before: _Numbers, walk: _Walk) -> _Lowered:
    """Lowers the inputs and then the operator. `demand` is on the pipeline's own elements."""
    operator = pipeline._operator
    if isinstance(operator, Cache) and walk.observer is None:
        return _lower_cache(pipeline, operator, before, walk)
    # Its elements may wait in a sequential node, so they must be copies.
    if demand.read_only and not pipeline._traits.indexed:
        demand = demand._replace(read_only=False)
    own_demand = operator.demand(demand)._replace(
        whole=demand.whole and not operator.cuts(),
        # Behind a filter every rank makes all the elements, whose order must then be that of any number of ranks.
        ranks=operator.ranks(demand.ranks) if all(each._traits.indexed for each in pipeline._inputs) else 1,
        repeated=demand.repeated or isinstance(operator, Repeat),
        split=demand.split or isinstance(operator, Split),
    )

    nodes: list[Node] = []
    series, shard_spec, guessed = before.series, WHOLE, False
    if pipeline._inputs:
        lower_inputs = _lower_ranks if isinstance(operator, Remaining) else _lower_in_turn
        for each in lower_inputs(pipeline._inputs, own_demand, before, walk):
            nodes.append(each.node)
            series, shard_spec, guessed = each.series, each.shard_spec, guessed or each.guessed

    if walk.observer is not None:
        if (observed := as_observed(pipeline, nodes, walk.observer, len(walk.entries))) is None:
            return _Lowered(nodes[0], shard_spec, guessed, series)
        operator = observed

    number = 0
    if (kind := operator.series(nodes)) is not None:
        number = series.get(kind, 0) + 1
        series = {**series, kind: number}
    name, shard_spec = walk.name_for(operator), operator.shard_spec(shard_spec)
    context = Context(name, number, own_demand.group, demand, shard_spec, guessed, before.fragments, before.streams)
    context = context._replace(order=walk.order, block_cache=walk.block_cache)

    if isinstance(operator, SourceOperator):
        if walk.order.dear is not None:
            context = context._replace(dear=walk.sources[operator] in walk.order.dear)
        opened = operator.open(context)
        node = opened.node
        walk.entries.append(_Entry(pipeline, name, opened, opened.source and opened.source.data))
    else:
        node = operator.lower(nodes, context)
        walk.entries.append(_Entry(pipeline, name))
        if demand.whole and operator.cuts() and isinstance(node, IndexedNode):  # otherwise a table checks all its rows
            check_batchable(node)
    return _Lowered(node, shard_spec, guessed, series)


def _lower_in_turn(inputs: Sequence[Pipeline], demand: Demand, before: _Numbers, walk: _Walk) -> list[_Lowered]:
    """Each input goes on counting where the one before it stopped."""
    lowered: list[_Lowered] = []
    for pipeline in inputs:
        if lowered:
            fragments, sources = _fragments_and_sources(lowered[-1].node)
            before = _Numbers(lowered[-1].series, before.fragments + len(fragments), before.streams + len(sources))
        if walk.shared is None:
            lowered.append(_lower(pipeline, demand, before, walk))
            continue
        place = id(pipeline), demand, *before.series.items()
        if place not in walk.shared:
            walk.shared[place] = _lower(pipeline, demand, before, walk)
        lowered.append(walk.shared[place])
    return lowered


def _lower_ranks(ranks: Sequence[Pipeline], demand: Demand, before: _Numbers, walk: _Walk) -> list[_Lowered]:
    """Each rank of an earlier job had compiled its pipeline alone, so each counts from the same numbers.

    What they have in common is lowered once, or a plan would hold its data once for each of them.
    """
    walk = replace(walk, shared={})
    return [_lower(pipeline, demand, before, walk) for pipeline in ranks]


def _lower_cache(pipeline: Pipeline, cache: Cache, before: _Numbers, walk: _Walk) -> _Lowered:
    """The input gets a plan of its own, so that what fills a cache doesn't depend on what reads it."""
    upstream = compile_plan(pipeline._inputs[0], walk.stop_at_failure, whole=False)
    name, table = walk.name_for(cache), walk.tables.get(cache)
    reader = cache.reader(name, table, upstream.root.length)
    opened = Opened(reader, reader, upstream.lengths, upstream.files)
    walk.entries.append(_Entry(pipeline, name, opened, upstream=upstream))
    guessed = table is None and upstream.root.length is None
    return _Lowered(cache.lower([reader], Context(name)), upstream.shard_spec, guessed, before.series)


def _fragments_and_sources(node: Node) -> tuple[list[ParallelMap], list[Interleave]]:
    """The sequential nodes under this node that ask for tasks: those of fragments, and those that read a stream."""
    fragments, sources = [], []
    for each in sequential_nodes_in(node):
        if isinstance(each, ParallelMap):
            fragments.append(each)
        elif isinstance(each, Interleave):
            sources.append(each)
    return fragments, sources


def _assemble(lowered: _Lowered, walk: _Walk, with_tables: Callable[[Tables], Plan] | None) -> Plan:
    """Ends the last fragment, and collects what the engine needs to know of the nodes and the operators."""
    root = lowered.node
    fragments, sources = _fragments_and_sources(root)
    if isinstance(root, IndexedNode):
        root = ParallelMap(len(fragments), Context("", shard_spec=lowered.shard_spec).fragment(root, named=False))
        fragments.append(root)
    if lowered.guessed:
        root = _OfUnknownLength(root)

    program = Program(stop_at_failure=walk.stop_at_failure, skips_calls=walk.observer is not None)
    for fragment in sorted(fragments, key=_NUMBER):  # a task names its fragment by its place in this list
        assert fragment.number == len(program.fragments), (
            "an operator must give all its inputs to one `Context.all_sequential`"
        )
        program.fragments.append(fragment.fragment)
    for source in sources:
        assert source.number == len(program.streams), "a stream's number must be `Context.first_stream`"
        program.streams.append(source.stream if walk.observer is None else until_broken(source.stream))
    caches: list[tuple[Cache, Plan]] = []
    lengths: list[int | None] = []
    files = DataFiles()
    for entry in walk.entries:
        operator, opened = entry.pipeline._operator, entry.opened
        program.roots += operator.user_objects(entry.name)
        program.setup = operator.worker_setup() or program.setup
        if operator.overlaps_calls():
            program.overlapped.add(entry.name)
        if opened is not None:
            lengths += opened.lengths
            if opened.files:
                files.add(opened.files)
            if opened.source is not None:
                program.sources.append(opened.source)
                program.roots.append(("dataset", opened.source.data))
        if isinstance(operator, Cache) and entry.upstream is not None:
            caches.append((operator, entry.upstream))
    return Plan(program, root, caches, with_tables, lengths, lowered.shard_spec, files, walk.entries, _order_of(walk))


def _order_of(walk: _Walk) -> Order:
    """With the sources that were found dear, so that a resume reads them alike wherever their files then lie."""
    dear = set()
    for entry in walk.entries:
        source = entry.opened and entry.opened.source
        if source and source.blocks and source.blocks.dear:
            dear.add(walk.sources[entry.pipeline._operator])
    return walk.order._replace(dear=tuple(sorted(dear)))


def _record(entry: _Entry) -> OperatorRecord:
    """What the key of a later cache takes from an operator. A source counts by its data."""
    operator = entry.pipeline._operator
    if entry.opened is None:
        return OperatorRecord(operator.state_name(), len(entry.pipeline._inputs), operator.key_values(), False)
    if entry.upstream is not None:
        return OperatorRecord(entry.pipeline._outline(portable=True), 0, operator.key_values(), False)
    _, sources = _fragments_and_sources(entry.opened.node)
    values = [] if entry.opened.source is None else [entry.data]
    values += operator.key_values() if isinstance(operator, StreamSource) else [each.stream.open for each in sources]
    return OperatorRecord(operator.state_name(), 0, values, bool(sources))


class _OfUnknownLength(SequentialNode):
    """A sequential node whose length comes from the stand-in for a cache, and so may not be told."""

    def __init__(self, root: SequentialNode) -> None:
        self.inputs, self.finite = [root], root.finite

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        return self.inputs[0].bookmark(log, seed, count)

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        return self.inputs[0].chunks(runner, seed, at)
