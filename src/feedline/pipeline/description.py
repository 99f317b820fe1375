"""`Pipeline`: what to compute. It holds no position and does no work; each operator returns a new one."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from feedline.pipeline import buckets, stages
from feedline.pipeline import collate as collation
from feedline.pipeline import spec as specs
from feedline.pipeline.arguments import function_name, whole_number
from feedline.pipeline.batching import Collation
from feedline.pipeline.compiler import Cache, Compiler, Node, Plan
from feedline.pipeline.overlapping import MOST_CALLS
from feedline.pipeline.provenance import Operator
from feedline.pipeline.ranks import WHOLE, Deal
from feedline.pipeline.sharding import Rest
from feedline.pipeline.splitting import KeyRange, SplitInput
from feedline.pipeline.stages import Function

_PACKED_TOGETHER = 64  # sequences in one task


@dataclass(frozen=True)
class Traits:
    """What is known before any data is touched, which is enough to refuse an order of operators at once."""

    indexed: bool = True  # any element can be computed from its position
    endless: bool = False
    shuffled: bool = False
    repeated: bool = False
    random: bool = False
    recounted: bool = False  # the number of its elements depends on the data
    sharded: bool = False
    alike: bool = False  # every rank is at the same place in the data after the same number of steps
    even: bool = False  # every rank is to take the same number of steps
    uneven: str = ""  # what keeps them from it

    @property
    def needs_one_seed(self) -> bool:
        """All ranks must see the same elements, and code that makes them in order may draw."""
        return self.sharded and (self.random or not self.indexed)


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    _label: str
    _build: Callable[..., Node]  # a method of `Compiler`
    _arguments: tuple[Any, ...] = ()
    _inputs: tuple["Pipeline", ...] = ()
    _traits: Traits = Traits()
    _commutes: bool = False  # a shuffle or a split may as well come before it
    _group: int | None = None  # how many elements of its input it wants together; None passes the question on
    _takes: int | None = None  # how many elements of its input make each of its own, where no other position matters
    _identity: str | None = None  # what a saved state knows it by, if not by its label
    _portable: str | None = None  # the same without the names of files, which may move

    def __repr__(self) -> str:
        if len(self._inputs) == 1:
            return f"{self._inputs[0]!r}.{self._label}"
        return f"{self._label}({list(self._inputs)})" if self._inputs else self._label

    def _outline(self, portable: bool) -> str:
        """Saved states hold this, so it must stay the same from release to release. In format 1 it isn't portable."""
        own, inputs = self._name(portable), [pipeline._outline(portable) for pipeline in self._inputs]
        if len(inputs) == 1:
            return f"{inputs[0]}.{own}"
        return f"{own}[{', '.join(inputs)}]" if inputs else own

    def _name(self, portable: bool) -> str:
        if portable and self._portable is not None:
            return self._portable
        return self._identity or self._label

    def __iter__(self) -> Any:
        raise TypeError("a Pipeline only describes the work: iterate over feedline.Loader(pipeline)")

    def map(self, fn: Function, concurrency: int = 1) -> "Pipeline":
        """Replace each element with `fn(element)`. After `.batch`, the elements are batches.

        `concurrency` calls may overlap in each worker: on threads, or on an event loop if `fn` is `async def`.
        """
        label, calls = _labelled("map", fn, may_be_async=True), whole_number("concurrency", concurrency, least=1)
        if calls > MOST_CALLS:
            raise ValueError(f"concurrency is at most {MOST_CALLS} in each worker, not {calls}: add workers for more")
        if calls > 1 or stages.is_async(fn):
            return self._then(label, Compiler.overlapped_map, label, fn, calls, commutes=True, takes=1)
        return self._then(label, Compiler.stage, stages.Map, label, fn, commutes=True, takes=1)

    def random_map(self, fn: Function) -> "Pipeline":
        """Replace each element with `fn(element, rng)`, where `rng` is a NumPy generator of that element's own."""
        label = _labelled("random_map", fn)
        return self._then(label, Compiler.random_map, label, fn, commutes=True, takes=1, random=True)

    def filter(self, fn: Function) -> "Pipeline":
        """Keep the elements for which `fn(element)` is true."""
        label = _labelled("filter", fn)
        return self._recounted(label, Compiler.stage, stages.Filter, label, fn, commutes=True)

    def flat_map(self, fn: Function) -> "Pipeline":
        """Replace each element with all that `fn(element)` returns or yields."""
        label = _labelled("flat_map", fn)
        return self._recounted(label, Compiler.stage, stages.FlatMap, label, fn, group=1)

    def check(self, spec: Any) -> "Pipeline":
        """Fail each element whose structure, shapes or dtypes are not those of `spec`."""
        checker = functools.partial(specs.check, spec)
        arguments = stages.Map, "check(spec)", checker, False
        return self._then("check(spec)", Compiler.stage, *arguments, commutes=True, takes=1)

    def batch(self, n: int, drop_last: bool = False, collate: Function | None = None, pad: Any = None) -> "Pipeline":
        """Stack each `n` elements, leaf by leaf, or join them with `collate(list_of_elements)`."""
        size = whole_number("the batch size", n, least=1)
        label = f"batch({size}{', drop_last=True' if drop_last else ''})"
        arguments = label, _collation(collate, pad), size, drop_last
        identity = label if collate is None else f"{label[:-1]}, collate={function_name(collate)})"
        return self._then(label, Compiler.batch, *arguments, group=size, takes=size, identity=identity)

    def bucket(
        self,
        length_fn: Function,
        boundaries: Sequence[int],
        batch_size: int | Sequence[int],
        drop_last: bool = False,
        collate: Function | None = None,
        pad: Any = None,
    ) -> "Pipeline":
        """Batch elements of like `length_fn(element)`. Each boundary is the least length of the next bucket.

        `batch_size` is one for all buckets, or one for each. The other options are those of `batch`.
        """
        label, edges = _labelled("bucket", length_fn), list(boundaries)
        if any(low >= high for low, high in itertools.pairwise(edges)):
            raise ValueError(f"the boundaries must rise, as in [32, 64, 128], not {edges}")
        given = batch_size if isinstance(batch_size, Iterable) else [batch_size] * (len(edges) + 1)
        sizes = [whole_number("the batch size", size, least=1) for size in given]
        if len(sizes) != len(edges) + 1:
            raise ValueError(f"{len(edges)} boundaries make {len(edges) + 1} buckets: give a batch size for each")
        arguments = label, buckets.labeller(length_fn, edges), _collation(collate, pad), sizes, drop_last
        identity = f"{label[:-1]}, {np.asarray(edges).tolist()}, {sizes}, drop_last={bool(drop_last)})"
        return self._recounted(label, Compiler.bucket, *arguments, group=max(sizes), identity=identity)

    def pack(self, length: int, pad: Any = 0, split: Literal["long", "any"] = "long") -> "Pipeline":
        """Pack token sequences, in order, into dicts of "tokens", "segment_ids" and "positions" of this length.

        A sequence is split only if it is longer than a row; with `split="any"`, wherever a row ends.
        """
        size = whole_number("pack's length", length, least=1)
        if split not in ("long", "any"):
            raise ValueError(f'split must be "long" or "any", not {split!r}')
        label = f"pack({size})"
        arguments, identity = (label, size, pad, split == "any"), f"pack({size}, split={split!r})"
        return self._recounted(label, Compiler.pack, *arguments, group=_PACKED_TOGETHER, identity=identity)

    def cache(self, path: str | os.PathLike[str] | None = None, version: str | int | None = None) -> "Pipeline":
        """Compute the elements once, at the start of the first pass, and keep them in shared memory or in a folder.

        It is filled anew when anything before it changes: the operators, the functions and the values that they use,
        or the files. `version` is for what can't be seen from here, such as a database: change it when that changes.
        """
        if self._traits.random or self._traits.endless:
            raise ValueError(
                f"{self!r} is random or endless, so a cache of it would repeat one epoch for ever, or never be full. "
                "Put .cache() first, as in source.map(decode).cache().shuffle().random_map(augment).repeat()."
            )
        if path is None and version is not None:
            raise ValueError("only a cache on disk has a version: give a path too, as in .cache('cache', version='1')")
        given = [] if path is None else [repr(os.fspath(path))]
        if version is not None:
            given.append(f"version={version!r}")
        label = f"cache({', '.join(given)})"
        folder = None if path is None else Path(path).expanduser().absolute()
        cache = Cache(label, folder, None if version is None else str(version), self._traits.sharded)
        arguments = cache, functools.partial(compile_plan, self)
        own = "cache()" if version is None else f"cache({str(version)!r})"
        return Pipeline(
            f"{self!r}.{label}",
            Compiler.cache,
            arguments,
            _traits=replace(self._traits, indexed=True),
            _identity=f"{self._outline(portable=False)}.{own}",
            _portable=f"{self._outline(portable=True)}.{own}",
        )

    def unbatch(self) -> "Pipeline":
        """Replace each batch with its rows."""
        arguments = stages.Unbatch, "unbatch()", collation.unbatch, False
        return self._recounted("unbatch()", Compiler.stage, *arguments, group=1)

    def enumerate(self) -> "Pipeline":
        """Replace each element with `(position, element)`."""
        return self._then("enumerate()", Compiler.enumerate)

    def take(self, n: int) -> "Pipeline":
        """The first `n` elements."""
        count = whole_number("take's count", n)
        even = self._traits.even or (self._traits.sharded and self._traits.endless)
        return self._then(f"take({count})", Compiler.take, count, endless=False, even=even)

    def skip(self, n: int) -> "Pipeline":
        """All but the first `n` elements."""
        count = whole_number("skip's count", n)
        if self._traits.shuffled:
            raise ValueError(
                ".skip() after .shuffle() would skip other samples in each epoch, and so leak validation data into "
                "training. Use `train, validation = pipeline.split([0.9, 0.1])`, or skip before you shuffle."
            )
        return self._then(f"skip({count})", Compiler.skip, count)

    def repeat(self, n: int | None = None) -> "Pipeline":
        """`n` laps, or laps without end. Each lap shuffles and draws afresh."""
        count = None if n is None else whole_number("repeat's count", n)
        endless = count is None or (self._traits.endless and count > 0)
        label = f"repeat({'' if n is None else count})"
        uneven = "" if endless else self._traits.uneven
        return self._then(label, Compiler.repeat, count, endless=endless, repeated=True, uneven=uneven)

    def shuffle(self, buffer: int | None = None) -> "Pipeline":
        """A new order in each epoch and lap: a full permutation, or where there can be none, a window of `buffer`."""
        size = None if buffer is None else whole_number("the shuffle buffer", buffer, least=1)
        if self._traits.indexed and not self._traits.endless:
            return self._then("shuffle()", Compiler.shuffle, commutes=True, shuffled=True, random=True)
        if size is not None:
            return self._then(f"shuffle({size})", Compiler.window, size, indexed=False, shuffled=True, random=True)
        if self._commutes:
            return self._over(self._inputs[0].shuffle())
        raise ValueError(
            f"{self!r} can't be shuffled in full, as it is endless or its elements have no index. Put .shuffle() "
            "before any .repeat(), .flat_map() or .unbatch(), or shuffle through a window: .shuffle(buffer=10_000)."
        )

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, key: Function | None = None
    ) -> tuple["Pipeline", ...]:
        """Disjoint random parts of these relative sizes, the same in every epoch and with every loader.

        Without `key` it splits by position, and raises if the data's length changes. With it, an element's part
        follows from `key(element)` alone, so the data may grow or be a stream, and equal keys stay together.
        """
        seed = whole_number("split's seed", seed)
        if not fractions or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            raise ValueError(f"the fractions must be positive and add up to 1, as in [0.9, 0.1], not {fractions}")
        traits, parts = self._traits, []
        ranges = list(itertools.pairwise([0.0, *itertools.accumulate(fractions[:-1]), 1.0]))
        if key is not None:
            _labelled("split's key", key)
            for part, (begin, end) in enumerate(ranges):
                label = f"split({list(fractions)}, seed={seed}, key={function_name(key)})[{part}]"
                belongs = KeyRange(key, seed, begin, end)
                parts.append(self._recounted(label, Compiler.stage, stages.Filter, label, belongs, commutes=True))
            return tuple(parts)
        if traits.indexed and not (traits.shuffled or traits.repeated or traits.sharded):
            whole = SplitInput()
            for part, (begin, end) in enumerate(ranges):
                label = f"split({list(fractions)}, seed={seed})[{part}]"
                parts.append(self._then(label, Compiler.split, begin, min(end, 1), seed, whole))
            return tuple(parts)
        if self._commutes:
            return tuple(self._over(part) for part in self._inputs[0].split(fractions, seed))
        raise ValueError(
            f"{self!r} can't be split into parts that stay disjoint. Split the source first, then add the other "
            "operators to each part. Or, as for a stream, split by a key: .split(fractions, key=lambda row: row['id'])."
        )

    def shard(self, rank: int | None = None, world: int | None = None, *, tail: Literal["drop", "keep"]) -> "Pipeline":
        """This process's part of a job. With `tail="drop"` all ranks take equal steps; `"keep"` loses no sample.

        Without `rank` and `world`, each pass asks torch.distributed, JAX, or the launcher's variables.
        """
        if tail not in ("drop", "keep"):
            raise ValueError(f'tail must be "drop" (for training) or "keep" (for evaluation), not {tail!r}')
        if self._traits.sharded:
            raise ValueError(f"{self!r} is sharded already. Shard once, with the rank and size of the whole job.")
        if (rank is None) != (world is None):
            raise ValueError("give shard both rank and world, or neither")
        deal = None if rank is None else Deal(whole_number("rank", rank), whole_number("world", world, least=1))
        if deal is not None and deal.rank >= deal.world:
            raise ValueError(f"rank must be from 0 to {deal.world - 1} in a world of {deal.world}, not {rank}")
        if not self._traits.indexed and self._commutes and self._takes == 1:  # or each rank would map every element
            return self._over(self._inputs[0].shard(rank, world, tail=tail))
        identity, even = f"shard(tail={tail!r})", tail == "drop"
        label = identity if deal is None else f"shard({deal.rank}, {deal.world}, tail={tail!r})"
        return self._then(
            label, Compiler.shard, deal, even, self._traits.recounted, commutes=True, identity=identity, sharded=True,
            even=even, alike=even,
        )  # fmt: skip

    def _rest(self, rest: Rest, deal: Deal) -> "Pipeline":
        """This rank's part of what is left of an epoch that other ranks began."""
        if self._takes is not None:
            return replace(self, _inputs=(self._inputs[0]._rest(rest, deal),))
        if self._build is Compiler.shard:
            return replace(self, _arguments=(deal, self._traits.even, False, rest.done * rest.world + rest.offset))
        gathered = Pipeline("the rest", Compiler.gather, (self._compile, rest))
        return replace(
            gathered._then("shard", Compiler.shard, deal, self._traits.even, False, rest.offset), _traits=self._traits
        )

    def _step_size(self) -> int:
        """How many of the elements that `_rest` deals go into each of its own."""
        return 1 if self._takes is None else self._takes * self._inputs[0]._step_size()

    def _then(
        self, label: str, build: Callable[..., Node], *arguments: Any, commutes: bool = False, group: int | None = None,
        takes: int | None = None, identity: str | None = None, **traits: Any,
    ) -> "Pipeline":  # fmt: skip
        traits_now = replace(self._traits, **traits)
        return Pipeline(label, build, arguments, (self,), traits_now, commutes, group, takes, identity)

    def _recounted(self, label: str, build: Callable[..., Node], *arguments: Any, **options: Any) -> "Pipeline":
        """For an operator whose number of elements depends on the data."""
        traits = self._traits
        uneven = traits.uneven or (f".{label}" if traits.even and not traits.endless else "")
        return self._then(
            label, build, *arguments, indexed=False, recounted=True, alike=False, uneven=uneven, **options
        )

    def _over(self, other: "Pipeline") -> "Pipeline":
        """This operator, applied to another input."""
        names = "shuffled", "random", "sharded", "even"
        traits: Any = {name: getattr(self._traits, name) or getattr(other._traits, name) for name in names}
        alike = (self if self._traits.sharded else other)._traits.alike
        return replace(self, _inputs=(other,), _traits=replace(self._traits, alike=alike, **traits))

    def _compile(self, compiler: Compiler, group: int) -> Node:
        wanted = self._group or group
        if self._build is Compiler.shard:
            inputs = [compiler.unsharded(self, wanted, functools.partial(self._inputs[0]._compile, compiler, wanted))]
        else:
            inputs = [pipeline._compile(compiler, wanted) for pipeline in self._inputs]
        compiler.group = wanted
        compiler.deal = compiler.latest_deal if any(pipeline._traits.sharded for pipeline in self._inputs) else WHOLE
        program = compiler.program
        sources, streams = len(program.sources), len(program.streams)
        node = self._build(compiler, *inputs, *self._arguments)
        if self._build is Compiler.cache:  # the operators before it have been noted
            values = [self._arguments[0].version]
        elif self._inputs:
            values = [argument for argument in self._arguments if not isinstance(argument, SplitInput)]
        else:
            values = [source.data for source in program.sources[sources:]]
            values += [stream.open for stream in program.streams[streams:]]
        compiler.operators.append(
            Operator(self._name(portable=True), len(inputs), values, len(program.streams) > streams)
        )
        return node


def compile_plan(pipeline: Pipeline, stop_at_failure: bool = True, tables: Mapping[Cache, Any] | None = None) -> Plan:
    """The plan for the data as it is now: sources are asked for their lengths."""
    compiler = Compiler()
    compiler.program.stop_at_failure, compiler.tables = stop_at_failure, tables or {}
    node = pipeline._compile(compiler, 1)
    compiler.group, compiler.deal = 1, compiler.latest_deal
    plan = compiler.finish(node)
    plan.with_tables = functools.partial(compile_plan, pipeline, stop_at_failure)
    return plan


def _labelled(operator_name: str, fn: Any, may_be_async: bool = False) -> str:
    if not callable(fn):
        raise TypeError(f"{operator_name} takes a function, not {fn!r}")
    if stages.is_async(fn) and not may_be_async:
        raise TypeError(
            f"{operator_name} takes a plain function, not an `async def`: do the waiting in a .map() before it"
        )
    return f"{operator_name}({function_name(fn)})"


def _collation(collate: Function | None, pad: Any) -> Collation:
    if collate is not None:
        _labelled("collate", collate)
        if pad is not None:
            raise ValueError("give either pad or collate: a collate function does its own padding")
    return Collation(collate, pad)
