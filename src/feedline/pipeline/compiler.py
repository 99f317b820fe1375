"""Turns each operator into steps where it can fuse with its neighbours, and into a flow where order matters."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.errors import CheckpointError, DataError
from feedline.pipeline import buckets, mixing, ordering, packing, sharding, stages, steps
from feedline.pipeline.batching import Batch, Collation, Lookup
from feedline.pipeline.blocks import Part
from feedline.pipeline.flows import Flow
from feedline.pipeline.interleave import Interleave
from feedline.pipeline.lanes import Lane
from feedline.pipeline.overlapping import OverlappedMap
from feedline.pipeline.provenance import DataFiles, Listing, Operator
from feedline.pipeline.ranks import WHOLE, Deal, find_deal
from feedline.pipeline.seeds import derive, generator
from feedline.pipeline.splitting import SplitInput
from feedline.pipeline.stages import Function, Stage
from feedline.pipeline.steps import ENDLESS, Length, Step
from feedline.pipeline.tasks import Program, Segment, Stream

Node = Step | Flow

OPEN_SHARDS = 8  # fixed, because the order of a stream may not depend on the machine
_KEYS_PER_READ = 64


@dataclass(frozen=True, eq=False)
class Cache:
    """One `.cache()` of a pipeline."""

    name: str
    folder: Path | None
    version: str | None
    sharded: bool


@dataclass
class Plan:
    program: Program
    flow: Flow
    caches: Sequence[tuple[Cache, "Plan"]] = ()  # with what fills each. Such a plan runs only through `with_tables`.
    with_tables: Callable[[Mapping[Cache, Any]], "Plan"] | None = None
    lengths: Sequence[int | None] = ()  # of its sources, and for a stream the number of shards too
    deal: Deal = WHOLE
    operators: Sequence[Operator] = ()  # each after its inputs, with those before a cache too
    files: DataFiles = field(default_factory=DataFiles)

    @property
    def seekable(self) -> bool:
        """Whether any batch can be computed from its position alone."""
        return isinstance(self.flow, Lane) and self.flow.length is not None and _is_indexed(self.flow.step)


def _is_indexed(node: Node) -> bool:
    return isinstance(node, Step) and node.aligned and node.given is None


def _lengths(combine: Callable[..., Length], *nodes: Node) -> Length:
    lengths = [node.length for node in nodes]
    return None if None in lengths else combine(*lengths)


class Compiler:
    """One method for each operator: it takes the compiled inputs, then the operator's own arguments."""

    def __init__(self) -> None:
        self.program = Program()
        self.group = 1  # the size of the batch that lies downstream, which sets the size of tasks
        self.tables: Mapping[Cache, Any] = {}
        self.caches: list[tuple[Cache, Plan]] = []
        self.guessed = False
        self.operators: list[Operator] = []
        self.files = DataFiles()
        self.deal = WHOLE  # of the input of the operator at hand
        self.latest_deal = WHOLE
        self._counts = Counter[str]()
        self._lengths: list[int | None] = []
        self._earlier_rank: Deal | None = None
        self._common: dict[Any, tuple[Node, Counter[str]]] = {}
        self._namesakes: dict[str, dict[int, int]] = {}

    def finish(self, node: Node) -> Plan:
        flow = self.flow(node, last=True)
        if self.guessed:
            flow.length = None
        return Plan(self.program, flow, self.caches, None, self._lengths, self.latest_deal, self.operators, self.files)

    def number(self, kind: str) -> int:
        """Random operators are numbered by kind, so that adding another kind leaves their draws alone."""
        self._counts[kind] += 1
        return self._counts[kind]

    def root(self, name: str, value: Any) -> Any:
        self.program.roots.append((name, value))
        return value

    def named(self, name: str, function: Function) -> tuple[str, Function]:
        name = self._numbered(name, function) if "<lambda>" in name else name
        return name, self.root(name, function)

    def _numbered(self, name: str, owner: object) -> str:
        """From the second on, so that errors and statistics tell apart what has one name."""
        numbers = self._namesakes.setdefault(name, {})
        number = numbers.setdefault(id(owner), len(numbers) + 1)
        return f"{name} #{number}" if number > 1 else name

    def step(self, node: Node) -> Step:
        return node if isinstance(node, Step) else steps.Given(node)

    def aligned(self, node: Node) -> Step:
        step = self.step(node)
        return step if step.aligned else steps.Given(self.flow(step))

    def flow(self, node: Node, last: bool = False) -> Flow:
        if isinstance(node, Flow):
            return node
        counted = node
        while not counted.aligned:
            assert isinstance(counted, Stage)
            counted = counted.child
        size = self.group if node.single else node.per_task
        self.program.segments.append(Segment(node, size, named=not last, regrouped=self.group > 1, deal=self.deal))
        return Lane(len(self.program.segments) - 1, node, size, counted.length)

    def source(self, name: str, data: Any) -> Node:
        self._lengths.append(len(data))
        return self.add_source(name, data, self._lengths[-1])

    def listing(self, name: str, listing: Listing) -> Node:
        self.files.listings.append(listing)
        return self.source(name, listing)

    def add_source(self, name: str, data: Any, length: int | None) -> steps.Source:
        self.program.sources.append(steps.Source(self._numbered(name, data), self.root("dataset", data), length))
        return self.program.sources[-1]

    def ordered_source(self, name: str, data: Any, order: Function) -> Node:
        opener = functools.partial(_open_order, self.root("order", order))
        keys = Stream(f"the order of {name}", opener, repeatable=True, gives_keys=True)
        self._lengths.append(len(data) if isinstance(data, Sized) else None)
        flow = self.add_stream(keys, max(self.group, _KEYS_PER_READ), None)
        return Lookup(steps.Given(flow), self.add_source(name, data, None), Collation())

    def stream(self, name: str, function: Function, shards: Sequence[Any] | None, length: int | None) -> Node:
        opener = functools.partial(_open_stream, self.root(name, function), self.root("shards", shards))
        return self.add_stream(Stream(name, opener, 1 if shards is None else len(shards)), self.group, length)

    def add_stream(self, stream: Stream, size: int, length: int | None, width: int = OPEN_SHARDS) -> Flow:
        stream.regrouped = self.group > 1
        self.program.streams.append(stream)
        self._lengths += stream.shard_count, length
        return Interleave(len(self.program.streams) - 1, stream, size, width, length)

    def concat(self, *parts: Node) -> Node:
        length = _lengths(lambda *lengths: sum(lengths), *parts)
        if all(map(_is_indexed, parts)):
            return steps.Concat([self.step(part) for part in parts], length)
        return ordering.Chain([self.flow(part) for part in parts], length)

    def mix(self, *arguments: Any) -> Node:
        *parts, weights, until_first = arguments
        known = all(part.length is not None for part in parts)
        lengths = [part.length if known else ENDLESS for part in parts]
        schedule = mixing.Schedule(weights, lengths, until_first, self.number("mix"))
        if all(map(_is_indexed, parts)):
            return mixing.Mix(parts, schedule)
        return mixing.Blend(
            [self.flow(part) for part in parts], schedule, until_first, schedule.length if known else None
        )

    def cache(self, cache: Cache, upstream: Callable[[bool], "Plan"]) -> Node:
        plan = upstream(self.program.stop_at_failure)
        if cache.sharded:
            if self._earlier_rank is not None:
                raise CheckpointError(
                    f"{cache.name} holds one rank's part, so the rest of this epoch can't be dealt anew. Resume with "
                    f"{self._earlier_rank.world} ranks, or from the end of an epoch."
                )
            self.latest_deal = plan.deal
        self.caches.append((cache, plan))
        self._lengths += plan.lengths
        self.operators += plan.operators
        self.files.add(plan.files)
        if cache in self.tables:
            return self.add_source(cache.name, self.tables[cache], len(self.tables[cache]))
        # Until it is filled, it only stands in for the sake of the plan's length.
        self.guessed |= plan.flow.length is None
        return self.add_source(cache.name, (), 1 << 30 if plan.flow.length is None else int(plan.flow.length))

    def bucket(
        self, node: Node, name: str, label: Function, collation: Collation, sizes: list[int], drop_last: bool
    ) -> Node:
        self.root("collate", collation.function)
        labelled = self.flow(self.stage(node, stages.Map, name, label))
        return buckets.Groups(steps.Given(buckets.Buckets(labelled, sizes, drop_last)), name, collation)

    def pack(self, node: Node, name: str, length: int, pad: Any, split_all: bool) -> Node:
        checked = self.stage(node, stages.Map, name, packing.as_sequences, user=False)
        return packing.Pack(self.flow(checked), length, pad, split_all)

    def stage(self, node: Node, kind: type[stages.Map], name: str, function: Function, user: bool = True) -> Node:
        return kind(self.step(node), *self.named(name, function), user)

    def overlapped_map(self, node: Node, name: str, function: Function, concurrency: int) -> Node:
        stage = OverlappedMap(self.step(node), *self.named(name, function), concurrency, -(-concurrency // self.group))
        if concurrency > 1:
            self.program.overlapped.add(stage.name)
        return stage

    def random_map(self, node: Node, name: str, function: Function) -> Node:
        return stages.RandomMap(self.step(node), *self.named(name, function), self.number("random_map"), self.deal)

    def enumerate(self, node: Node) -> Node:
        return stages.Enumerate(self.aligned(node))

    def batch(self, node: Node, name: str, collation: Collation, size: int, drop_last: bool) -> Node:
        self.root("collate", collation.function)
        return Batch(self.aligned(node), name, collation, size, drop_last)

    def take(self, node: Node, count: int) -> Node:
        length = _lengths(lambda length: min(length, count), node)
        if _is_indexed(node):
            return steps.Slice(self.step(node), 0, length)
        return ordering.Take(self.flow(node), count, length)

    def skip(self, node: Node, count: int) -> Node:
        length = _lengths(lambda length: max(length - count, 0), node)
        if _is_indexed(node):
            return steps.Slice(self.step(node), count, length)
        return ordering.Skip(self.flow(node), count, length)

    def repeat(self, node: Node, count: int | None) -> Node:
        if count == 0:
            return self.take(node, 0)
        if node.length == ENDLESS:
            return node
        if node.length == 0:
            raise DataError(ordering.EMPTY_LAP)
        length = _lengths(functools.partial(operator.mul, count or ENDLESS), node)
        if _is_indexed(node):
            return steps.Repeat(self.step(node), self.number("repeat"), length)
        return ordering.Laps(self.flow(node), count, self.number("repeat"), length)

    def shuffle(self, node: Node) -> Node:
        return steps.Shuffle(self.step(node), self.number("shuffle"))

    def shard(self, node: Node, given: Deal | None, even: bool, fragile: bool, offset: int = 0) -> Node:
        deal = self.latest_deal = (self._earlier_rank or given or find_deal())._replace(offset=offset)
        if _is_indexed(node):
            return sharding.Shard(self.step(node), deal, even)
        if isinstance(node, Lookup) and node.given is not None:  # deal the keys, so that each rank reads only its own
            return Lookup(steps.Given(sharding.Dealt(node.given.flow, deal, even, False)), node.source, node.collation)
        if isinstance(node, Interleave) and not even and node.length is None and len(node.shards) >= deal.world:
            node.shards = node.shards[deal.rank :: deal.world]
            node.width = min(node.width, len(node.shards))
            return node
        return sharding.Dealt(self.flow(node), deal, even, fragile)

    def unsharded(self, pipeline: object, group: int, compile_it: Callable[[], Node]) -> Node:
        """The ranks of an earlier job have this part in common, and with it its tables."""
        if self._earlier_rank is None:
            return compile_it()
        if (place := (id(pipeline), group, *self._counts.items())) not in self._common:
            self._common[place] = compile_it(), self._counts.copy()
        node, counts = self._common[place]
        self._counts = counts.copy()
        return node

    def gather(self, compile_rank: Callable[["Compiler", int], Node], rest: sharding.Rest) -> Node:
        """What each rank of an earlier job had yet to take."""
        counts, group, ranks = self._counts, self.group, []
        for rank in range(rest.world):
            self._counts, self._earlier_rank = counts.copy(), Deal(rank, rest.world)
            ranks.append(self.step(compile_rank(self, group)))
        self._earlier_rank = None
        return sharding.Gathered(ranks, rest.done)

    def window(self, node: Node, size: int) -> Node:
        return ordering.Window(self.flow(node), size, self.number("window"))

    def split(self, node: Node, begin: float, end: float, seed: int, whole: SplitInput) -> Node:
        assert isinstance(node, Step) and isinstance(node.length, int)
        if not self.guessed:  # or the length may be that of a cache's stand-in
            whole.expect_unchanged(node)
        if node.blocks:
            return steps.Share(node, Part(node.blocks, begin, end, derive(seed, "split")))
        start, stop = round(begin * node.length), round(end * node.length)
        return steps.Slice(steps.Shuffle(self.step(node), 0, derive(seed, "split")), start, stop - start)


def _open_order(order: Function, shard: int, epoch: int, key: int) -> Iterator[Any]:
    yield from order(epoch, generator(key, "order"))


def _open_stream(function: Function, shards: Sequence[Any] | None, shard: int, epoch: int, key: int) -> Iterator[Any]:
    yield from function() if shards is None else function(shards[shard])
