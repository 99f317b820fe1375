"""`Pipeline`: what to compute. It holds no position and does no work; each method returns a new one.

A pipeline is its last operator, the pipelines which that reads, and its `Traits`. A method here checks the user's
arguments, makes the operator from `ops/`, and says how it changes the traits. `compiler.py` lowers the tree, and
`tree.py` lets the rest of the package walk it.

A few methods do compute: `len`, `[]`, `peek`, `spec` and `write`. They only hand over to modules that are built on this
one, which `_later` imports when they are called.
"""

import functools
import importlib
import inspect
import itertools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from feedline.arguments import function_name, whole_number
from feedline.data import spec as specs
from feedline.data.padding import Padding
from feedline.data.structure import leaves
from feedline.ops.base import Operator
from feedline.ops.batch import Batch
from feedline.ops.bucket import Bucket, labeller_for, pads_to_boundary
from feedline.ops.cache import Cache
from feedline.ops.check import Check
from feedline.ops.concurrent_map import ConcurrentMap
from feedline.ops.enumerate import Enumerate
from feedline.ops.filter import Filter
from feedline.ops.flat_map import FlatMap
from feedline.ops.map import Map
from feedline.ops.map_many import MapMany
from feedline.ops.pack import Pack
from feedline.ops.random_map import RandomMap
from feedline.ops.repeat import Repeat
from feedline.ops.sample import Sample, line_of
from feedline.ops.shard import Shard
from feedline.ops.shuffle import Shuffle, WindowShuffle
from feedline.ops.skip import Skip
from feedline.ops.split import KeyRange, Split, SplitInput
from feedline.ops.stratify import StratifiedSplit, stratified_rows
from feedline.ops.take import Take
from feedline.ops.unbatch import Unbatch
from feedline.order.ranks import ShardSpec
from feedline.tasks.batching import Collation
from feedline.tasks.overlapping import MOST_CALLS
from feedline.tasks.stages import Function, is_async

if TYPE_CHECKING:
    from feedline.engine import Workers

_NO_ARRAY = (
    "a Pipeline only describes the work. For Keras, write model.fit(feedline.keras.dataset(pipeline)); elsewhere, "
    "iterate over feedline.Loader(pipeline)."
)


@dataclass(frozen=True)
class Traits:
    """What is known before any data is touched, which is enough to refuse an order of operators at once."""

    indexed: bool = True  # any element can be computed from its position
    endless: bool = False
    shuffled: bool = False  # which elements come first differs from epoch to epoch
    repeated: bool = False  # an element may come more than once
    random: bool = False  # its order or its elements depend on the seed
    recounted: bool = False  # the number of its elements depends on the data
    sharded: bool = False  # it is one rank's part
    alike: bool = False  # every rank is at the same place in the data after the same number of steps
    even: bool = False  # every rank is to take the same number of steps
    uneven: str = ""  # what keeps them from it

    @property
    def needs_one_seed(self) -> bool:
        """All ranks must see the same elements, and code that makes them in order may draw."""
        return self.sharded and (self.random or not self.indexed)

    def changed(self, **traits: bool | str) -> "Traits":
        """A copy with these fields changed."""
        return Traits(**{**vars(self), **traits})


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A description of data and of the work on it. Begin with a source such as `feedline.source`, and add operators.

    Nothing is read until a `feedline.Loader` iterates over it. A pipeline never changes, so several may build on one.
    """

    _operator: Operator
    _inputs: tuple["Pipeline", ...] = ()
    _traits: Traits = Traits()

    def __repr__(self) -> str:
        label = self._operator.label
        if len(self._inputs) == 1:
            return f"{self._inputs[0]!r}.{label}"
        return f"{label}({list(self._inputs)})" if self._inputs else label

    def __iter__(self) -> Any:
        raise TypeError("a Pipeline only describes the work: iterate over feedline.Loader(pipeline)")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        """Keras takes whatever has this for an array, and asks for its `shape`, whose error says what to write."""
        raise TypeError(_NO_ARRAY)

    @property
    def shape(self) -> NoReturn:
        """Internal: a pipeline has none, and the error tells a user of Keras what to write."""
        raise AttributeError(_NO_ARRAY)

    def __bool__(self) -> bool:
        return True  # or Python would ask for the length

    def __len__(self) -> int:
        """The number of elements in a pass. It is a `TypeError` if they never end, or only a pass could count them."""
        if self._traits.endless:
            raise TypeError(f"{self!r} never ends, so it has no length. Give it one with .take(n).")
        length = _later("plan.compiler").compile_plan(self).root.length
        if not isinstance(length, int):
            raise TypeError(
                f"{self!r} has a length that is not known before it has run. Count its elements with "
                "sum(1 for _ in feedline.Loader(pipeline)), or give a stream its length=."
            )
        return length

    def __getitem__(self, index: int) -> Any:
        """One element of the first epoch of `Loader(pipeline, seed=0)`, computed in this process.

        It is a `TypeError` after a stream, `filter`, `flat_map`, `unbatch`, `bucket` or `pack`, which leave no index.
        The random draws are the same each time, so it is not for training. Any `cache` is filled first.

        Args:
            index: Its position. One below 0 counts from the end.
        """
        # Torch takes anything with `[]` for a dataset, and would get the first epoch's order and draws in every epoch.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data."):
            raise TypeError(
                "a Pipeline is no dataset for torch's own classes: use feedline.torch.DataLoader(pipeline), and "
                ".split() or feedline.concat() in place of random_split or ConcatDataset"
            )
        return _later("looking").element_at(self, index)

    def peek(self, n: int = 5) -> list[Any]:
        """The first elements of `Loader(pipeline, seed=0)`, computed in this process.

        Args:
            n: How many, at most.
        """
        elements: list[Any] = _later("looking").first_elements(self, whole_number("peek's count", n))
        return elements

    def spec(self, n: int = 8) -> Any:
        """The structure, shapes and dtypes of some elements, as `check` takes them. What differs among them is None.

        Args:
            n: How many to compute: from the first to the last if they have an index, and otherwise the first ones.
        """
        return _later("looking").spec_of(self, whole_number("spec's count", n, least=1))

    def map(self, fn: Function, concurrency: int = 1, *, batch: int | None = None) -> "Pipeline":
        """Replace each element with `fn(element)`. After `.batch`, the elements are batches.

        Args:
            fn: A function of one element. A tuple is one argument. It may be `async def`.
            concurrency: How many calls may overlap in each worker, up to 4,096: on threads, or on the worker's event
                loop if `fn` is async.
            batch: With it, `fn` takes a list of up to this many elements, as a fast tokenizer wants, and gives their
                results: in a list, or as a batch that `unbatch` could take apart. They stay single elements. If a call
                raises, its elements are tried one at a time. Which elements share a call is not fixed, so no result
                may depend on its neighbours: leave padding to `.batch`.
        """
        if batch is not None:
            if concurrency != 1 or is_async(fn):
                raise ValueError("batch= takes a plain function and no concurrency: a worker makes one call at a time")
            size = whole_number("map's batch", batch, least=1)
            return self._then(MapMany(f"{_labelled('map', fn)[:-1]}, batch={size})", fn, size))
        label, calls = _labelled("map", fn, may_be_async=True), whole_number("concurrency", concurrency, least=1)
        if calls > MOST_CALLS:
            raise ValueError(f"concurrency is at most {MOST_CALLS} in each worker, not {calls}: add workers for more")
        if calls > 1 or is_async(fn):
            return self._then(ConcurrentMap(label, fn, calls))
        return self._then(Map(label, fn))

    def random_map(self, fn: Function) -> "Pipeline":
        """Replace each element with `fn(element, rng)`.

        Args:
            fn: A function of an element and a NumPy generator, which is that element's own and new in each epoch.
        """
        return self._then(RandomMap(_labelled("random_map", fn, arguments=2), fn), random=True)

    def filter(self, fn: Function) -> "Pipeline":
        """Keep some of the elements. A later `batch` still makes full batches.

        Args:
            fn: A function of one element, which is true for those to keep.
        """
        return self._recounted(Filter(_labelled("filter", fn), fn))

    def flat_map(self, fn: Function) -> "Pipeline":
        """Replace each element with any number of elements, up to 10 million.

        A long generator is run 4 MB or 16,384 elements at a time, and waits while the prefetch is full. If it fails in
        its first stretch none of its elements arrive, and later all that it has yielded do. After a crash or a resume
        it runs again from its start, so it must give the same elements each time. A `map` with `concurrency` right
        after it takes them all at once. Each input is seeded by itself, so for a very cheap function, give it many at
        once: `.batch(n).flat_map(fn)`.

        Args:
            fn: A function of one element, which returns its replacements in a list, or yields them.
        """
        return self._recounted(FlatMap(_labelled("flat_map", fn), fn))

    def check(self, spec: Any) -> "Pipeline":
        """Fail each element whose structure, shapes or dtypes are not those of `spec`, with a `StructureError`.

        Args:
            spec: The structure of an element. Each leaf is `(shape, dtype)`, with None for any size or dtype; an
                example array; a dtype; a type, where `int` and `float` stand for every width; or None for anything.
        """
        return self._then(Check("check(spec)", functools.partial(specs.check, spec)))

    def batch(
        self,
        n: int,
        drop_last: bool = False,
        collate: Function | None = None,
        pad: Any = None,
        *,
        pad_to: Any = None,
        pad_multiple: Any = None,
        pad_last: bool = False,
        mask: bool = False,
    ) -> "Pipeline":
        """Stack each `n` elements, leaf by leaf.

        Args:
            n: The number of elements in a batch.
            drop_last: Leave out a last batch that has fewer.
            collate: A function that joins a list of elements, in place of stacking.
            pad: The value with which arrays of unequal shapes are filled up. Like the next two, it is one for all
                leaves, or a structure like an element's with one for each.
            pad_to: The length to fill a leaf's first axis up to, or a tuple for its first few, as in
                `{"image": (640, 640), "boxes": 100}`. A longer leaf is an error. It acts on the leaves that have a pad.
            pad_multiple: The same for a number that the length is rounded up to.
            pad_last: Fill a batch that has fewer elements up to `n` rows, with the pad or with 0. A list is filled
                with an empty string, empty bytes or None.
            mask: Give `(batch, mask)`. For each leaf, the mask is True where it holds data and not padding. An array
                with a pad has a mask of its own shape, and any other leaf has one value for each row.
        """
        size = whole_number("the batch size", n, least=1)
        if pads_to_boundary(pad_to):
            raise ValueError("only .bucket() has boundaries to pad to: give a number, as in pad_to=512")
        label = f"batch({size}{', drop_last=True' if drop_last else ''})"
        collation = _collation(collate, Padding(pad, pad_to, pad_multiple, size if pad_last else 0, bool(mask)))
        identity = label if collate is None else f"{label[:-1]}, collate={function_name(collate)})"
        return self._then(Batch(label, collation, size, drop_last, identity=identity))

    def bucket(
        self,
        length_fn: Function | str,
        boundaries: Sequence[float] = (),
        batch_size: int | Sequence[int] | None = None,
        drop_last: bool = False,
        collate: Function | None = None,
        pad: Any = None,
        *,
        budget: float | None = None,
        pad_to: Any = None,
        pad_multiple: Any = None,
        pad_last: bool = False,
        mask: bool = False,
    ) -> "Pipeline":
        """Batch elements of like length, so that little padding is needed.

        Args:
            length_fn: A function that gives an element's length, or the name of the field whose `len` that is.
            boundaries: The least length of each bucket after the first, rising.
            batch_size: One for all buckets, or one for each.
            drop_last: Leave out the buckets that are not full at the end.
            collate: As for `batch`.
            pad: As for `batch`.
            budget: The most that a batch's size times its greatest length may be, in tokens, seconds or whatever
                `length_fn` counts. With it, `batch_size` is only a limit, and may be left out. An element that
                is over the budget by itself fails. Without `boundaries`, the elements keep their order.
            pad_to: As for `batch`, or "boundary". Then each boundary is the greatest length of its own bucket, and an
                element that is longer than the last one fails.
            pad_multiple: As for `batch`.
            pad_last: Fill the buckets that are not full at the end up to their batch size.
            mask: As for `batch`.
        """
        label = f"bucket({length_fn!r})" if isinstance(length_fn, str) else _labelled("bucket", length_fn)
        padding = Padding(pad, pad_to, pad_multiple, int(bool(pad_last)), bool(mask))
        collation = _collation(collate, padding)
        labeller = labeller_for(length_fn, list(boundaries), batch_size, budget, padding)
        identity = f"{label[:-1]}, {labeller.rule()}, drop_last={bool(drop_last)})"
        return self._recounted(Bucket(label, labeller, collation, drop_last, identity=identity))

    def pack(
        self, length: int, pad: Any = 0, split: Literal["long", "any"] = "long", *, window: int | None = None
    ) -> "Pipeline":
        """Pack token sequences into dicts of "tokens", "segment_ids" and "positions".

        An element is a sequence, or a dict of equally long sequences, which keep their names. Segments are numbered
        from 1, padding has the number 0, and positions start again with each segment. No token is dropped.

        Args:
            length: The number of tokens in a row.
            pad: What fills the end of a row. For elements that are dicts of sequences, it may be a dict too, and a
                field that it leaves out gets 0.
            split: With "long", a sequence is split only if it is longer than a row; with "any", wherever a row ends.
            window: Without it the sequences keep their order. With it, this many at a time are placed wherever they
                fit best, which leaves far less padding if they fill a hundred rows or more.
        """
        size = whole_number("pack's length", length, least=1)
        if split not in ("long", "any"):
            raise ValueError(f'split must be "long" or "any", not {split!r}')
        identity = f"pack({size}, split={split!r})"
        if window is not None:
            if split == "any":
                raise ValueError('with split="any" every row is full already: leave out either that or window=')
            window = whole_number("pack's window", window, least=1)
            identity = f"pack({size}, window={window})"
        return self._recounted(Pack(f"pack({size})", size, pad, split == "any", window, identity=identity))

    def cache(self, path: str | os.PathLike[str] | None = None, version: str | int | None = None) -> "Pipeline":
        """Compute the elements once, at the start of the first pass, and keep them.

        It is filled anew when anything before it changes: the operators, the functions and the values that they use,
        or the files.

        Args:
            path: A folder to keep them in. Without one, they are kept in shared memory.
            version: For what can't be seen from here, such as a database: change it when that changes.
        """
        if self._traits.random or self._traits.endless:
            raise ValueError(
                f"{self!r} is random or endless, so a cache of it would repeat one epoch for ever, or never be full. "
                "Put .cache() first, as in source.map(decode).cache().shuffle().random_map(augment).repeat()."
            )
        if path is None and version is not None:
            raise ValueError("only a cache on disk has a version: give a path too, as in .cache('cache', version='1')")
        given, folder, identity = [], None, "cache()"
        if path is not None:
            given.append(repr(os.fspath(path)))
            folder = Path(path).expanduser().absolute()
        if version is not None:
            given.append(f"version={version!r}")
            version = str(version)
            identity = f"cache({version!r})"
        cache = Cache(f"cache({', '.join(given)})", folder, version, self._traits.sharded, identity=identity)
        return self._then(cache, indexed=True)

    def unbatch(self) -> "Pipeline":
        """Replace each batch with its rows.

        A list that your code has made counts as one item for each sample, so give fields as a tuple or a dict.
        """
        return self._recounted(Unbatch("unbatch()"))

    def enumerate(self) -> "Pipeline":
        """Replace each element with `(position, element)`."""
        return self._then(Enumerate("enumerate()"))

    def take(self, n: int) -> "Pipeline":
        """The first elements.

        Args:
            n: How many, at most.
        """
        count = whole_number("take's count", n)
        even = self._traits.even or (self._traits.sharded and self._traits.endless)
        return self._then(Take(f"take({count})", count), endless=False, even=even)

    def skip(self, n: int) -> "Pipeline":
        """All but the first elements.

        Args:
            n: How many to leave out.
        """
        count = whole_number("skip's count", n)
        if self._traits.shuffled:
            raise ValueError(
                ".skip() after .shuffle() would skip other samples in each epoch, and so leak validation data into "
                "training. Use `train, validation = pipeline.split([0.9, 0.1])`, or skip before you shuffle."
            )
        return self._then(Skip(f"skip({count})", count))

    def repeat(self, n: int | None = None) -> "Pipeline":
        """Go over the elements several times. Each lap shuffles and draws afresh. An empty lap is a `DataError`.

        Args:
            n: The number of laps. Without it, they never end.
        """
        count = None if n is None else whole_number("repeat's count", n)
        endless = count is None or (self._traits.endless and count > 0)
        label = f"repeat({'' if n is None else count})"
        uneven = "" if endless else self._traits.uneven
        return self._then(Repeat(label, count), endless=endless, repeated=True, uneven=uneven)

    def shuffle(self, buffer: int | None = None) -> "Pipeline":
        """A new order in each epoch and lap: a full permutation, wherever there can be one.

        Args:
            buffer: For a stream, or other elements that have no index: the size of a window to shuffle them through.
        """
        size = None if buffer is None else whole_number("the shuffle buffer", buffer, least=1)
        if self._traits.indexed and not self._traits.endless:
            return self._then(Shuffle("shuffle()"), shuffled=True, random=True)
        if size is not None:
            return self._then(WindowShuffle(f"shuffle({size})", size), indexed=False, shuffled=True, random=True)
        if (indexed := self._operator.with_index()) is not None:
            return Pipeline(indexed).shuffle()
        if self._operator.commutes:
            return self._over(self._inputs[0].shuffle())
        raise ValueError(
            f"{self!r} can't be shuffled in full, as it is endless or its elements have no index. Put .shuffle() "
            "before any .repeat(), .flat_map() or .unbatch(), or shuffle through a window: .shuffle(buffer=10_000)."
        )

    def sample(self, weights: ArrayLike, n: int | None = None) -> "Pipeline":
        """Draw elements with replacement, afresh in each epoch and lap. The result has a length and an index.

        Over files that don't fit in memory, the draws come from a few blocks at a time. The chances are the same over
        an epoch, but a batch holds only what its blocks have.

        Args:
            weights: A number for each element, in order. An element's chance is its share of their sum.
            n: The number of draws. By default, as many as there are elements.
        """
        traits, edges = self._traits, line_of(weights)
        if not traits.indexed or traits.endless or traits.shuffled or traits.sharded:
            raise ValueError(
                f"the elements of {self!r} have no fixed positions for weights to belong to. Put .sample() before any "
                ".shuffle(), .filter(), .shard() or endless .repeat(). To blend streams, use feedline.mix."
            )
        count = len(edges) - 1 if n is None else whole_number("sample's count", n)
        # Rounded, since weights that another machine has computed may differ in their last bits.
        identity = f"sample({_digest(edges.astype(np.float32))}, {count})"
        operator = Sample(f"sample(weights, {count})", edges, count, identity=identity)
        return self._then(operator, shuffled=True, repeated=True, random=True)

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        *,
        key: Function | None = None,
        stratify: ArrayLike | None = None,
    ) -> tuple["Pipeline", ...]:
        """Disjoint random parts, the same in every epoch and with every loader.

        Args:
            fractions: The relative size of each part. They add up to 1. After a `filter`, they are of its input.
            seed: Decides which elements go into which part.
            key: A function of one element. With it, an element's part follows from its key alone, so the data may grow
                or be a stream, and equal keys stay together. Without it, the split is by position, and raises if the
                data's length changes. A key is a string, bytes, a number, a path, or a tuple of those.
            stratify: A label for each element, in the source's order. Each label is then split by the fractions, and
                the parts keep the order of the data.
        """
        seed = whole_number("split's seed", seed)
        if not fractions or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            raise ValueError(f"the fractions must be positive and add up to 1, as in [0.9, 0.1], not {fractions}")
        traits, parts = self._traits, []
        ranges = list(itertools.pairwise([0.0, *itertools.accumulate(fractions[:-1]), 1.0]))
        if key is not None and stratify is not None:
            raise ValueError("give split either key or stratify: a key's part can't depend on the other elements")
        if key is not None:
            _labelled("split's key", key)
            for part, (begin, end) in enumerate(ranges):
                label = f"split({list(fractions)}, seed={seed}, key={function_name(key)})[{part}]"
                parts.append(self._recounted(Filter(label, KeyRange(key, seed, begin, end))))
            return tuple(parts)
        if traits.indexed and not (traits.shuffled or traits.repeated or traits.sharded):
            whole = SplitInput()
            if stratify is not None:
                members = stratified_rows(stratify, fractions, seed)
                total = sum(map(len, members))
                for part, ((begin, end), rows) in enumerate(zip(ranges, members)):
                    label = f"split({list(fractions)}, seed={seed}, stratify=labels)[{part}]"
                    identity = f"split({_digest(rows)})"
                    split = StratifiedSplit(label, begin, end, seed, whole, rows, total, identity=identity)
                    parts.append(self._then(split))
                return tuple(parts)
            for part, (begin, end) in enumerate(ranges):
                label = f"split({list(fractions)}, seed={seed})[{part}]"
                parts.append(self._then(Split(label, begin, min(end, 1), seed, whole)))
            return tuple(parts)
        if self._operator.commutes:
            return tuple(self._over(part) for part in self._inputs[0].split(fractions, seed, stratify=stratify))
        raise ValueError(
            f"{self!r} can't be split into parts that stay disjoint. Split the source first, then add the other "
            "operators to each part. Or, as for a stream, split by a key: .split(fractions, key=lambda row: row['id'])."
        )

    def shard(self, rank: int | None = None, world: int | None = None, *, tail: Literal["drop", "keep"]) -> "Pipeline":
        """This process's part of a distributed job.

        Args:
            rank: This process's number, from 0. Without `rank` and `world`, each pass asks torch.distributed, JAX, or
                the launcher's variables.
            world: The number of processes.
            tail: With "drop" all ranks take equal steps, as training needs; "keep" loses no sample.
        """
        if tail not in ("drop", "keep"):
            raise ValueError(f'tail must be "drop" (for training) or "keep" (for evaluation), not {tail!r}')
        if self._traits.sharded:
            raise ValueError(f"{self!r} is sharded already. Shard once, with the rank and size of the whole job.")
        if (rank is None) != (world is None):
            raise ValueError("give shard both rank and world, or neither")
        shard_spec = (
            None if rank is None else ShardSpec(whole_number("rank", rank), whole_number("world", world, least=1))
        )
        if shard_spec is not None and shard_spec.rank >= shard_spec.world:
            raise ValueError(
                f"rank must be from 0 to {shard_spec.world - 1} in a world of {shard_spec.world}, not {rank}"
            )
        if not self._traits.indexed and self._operator.commutes and self._operator.takes() == 1:
            return self._over(self._inputs[0].shard(rank, world, tail=tail))  # or each rank would map every element
        identity, even = f"shard(tail={tail!r})", tail == "drop"
        label = identity if shard_spec is None else f"shard({shard_spec.rank}, {shard_spec.world}, tail={tail!r})"
        shard = Shard(label, shard_spec, even, fragile=self._traits.recounted, identity=identity)
        return self._then(shard, sharded=True, even=even, alike=even)

    def write(
        self,
        folder: str | os.PathLike[str],
        format: Literal["parquet", "tar", "tfrecord"] = "parquet",
        *,
        shard_size: int | None = None,
        workers: "Workers" = "auto",
        seed: int = 0,
        timeout: float | None = 300,
        max_errors: int = 0,
        setup: Callable[[], object] | None = None,
        progress: bool = True,
        force: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Pipeline":
        """Compute one epoch in the workers, and store it as shards. Gives what `feedline.load(folder)` does.

        If it is run again, it goes on where it stopped. It raises `FileExistsError` if the folder holds shards of
        another pipeline or of other data.

        Args:
            folder: A path or a URL, which all workers can write to.
            format: Of the shards. A "tar" is in WebDataset's convention.
            shard_size: The number of samples in a shard. By default, as many as make about 64 MB, judged by the first
                16, and at most 100,000. Data of known length gets at least 16 shards if each then has 256 samples. A
                stream's shards have 1,024. One worker makes a shard, and holds all its samples meanwhile.
            workers: As for `Loader`, and so are the next four. Ray's workers need a URL or a folder on every node.
            seed: Decides the order and the random draws.
            timeout: The seconds that one call of your code, or storing one shard, may take.
            max_errors: How many failing samples may be left out.
            setup: Runs in each worker before its first sample.
            progress: Shows a bar.
            force: Go on with an unfinished write although the code or the files that it reads have changed. You
                vouch that the shards which are done would come out the same. The operators, and the source's length
                and files, must still be the same.
            storage_options: For fsspec, if the folder is a URL.
        """
        seed = whole_number("seed", seed)
        options = {"workers": workers, "seed": seed, "timeout": timeout, "max_errors": max_errors, "setup": setup}
        writer = _later("writing.writer")
        written: Pipeline = writer.write(self, folder, format, shard_size, progress, force, storage_options, options)
        return written

    def _then(self, operator: Operator, **traits: bool | str) -> "Pipeline":
        """With one more operator, which changes these traits."""
        return Pipeline(operator, (self,), self._traits.changed(**traits))

    def _recounted(self, operator: Operator) -> "Pipeline":
        """With one more operator, whose number of elements depends on the data."""
        uneven = self._traits.uneven
        if not uneven and self._traits.even and not self._traits.endless:
            uneven = f".{operator.label}"
        return self._then(operator, indexed=False, recounted=True, alike=False, uneven=uneven)

    def _over(self, other: "Pipeline") -> "Pipeline":
        """The last operator, applied to another input."""
        names = "shuffled", "random", "sharded", "even"
        traits = {name: getattr(self._traits, name) or getattr(other._traits, name) for name in names}
        alike = (self if self._traits.sharded else other)._traits.alike
        return Pipeline(self._operator, (other,), self._traits.changed(alike=alike, **traits))

    def _outline(self, portable: bool) -> str:
        """Saved states hold this, so it must stay the same from release to release. In format 1 it isn't portable."""
        own, inputs = self._operator.state_name(portable), [pipeline._outline(portable) for pipeline in self._inputs]
        if len(inputs) == 1:
            return f"{inputs[0]}.{own}"
        return f"{own}[{', '.join(inputs)}]" if inputs else own


def _later(module: str) -> ModuleType:
    """A module that imports this one, and so can't be imported from here until it is needed."""
    return importlib.import_module(f"feedline.{module}")


def _digest(array: NDArray[Any]) -> str:
    """Stands for an array in a saved state."""
    return xxhash.xxh3_64_hexdigest(array.tobytes())


def _labelled(operator_name: str, fn: Any, may_be_async: bool = False, arguments: int = 1) -> str:
    if not callable(fn):
        raise TypeError(f"{operator_name} takes a function, not {fn!r}")
    if is_async(fn) and not may_be_async:
        raise TypeError(
            f"{operator_name} takes a plain function, not an `async def`: do the waiting in a .map() before it"
        )
    if len(wanted := _required_parameters(fn)) > arguments:
        rng = ", rng" * (arguments - 1)
        raise TypeError(
            f"{operator_name} gives its function each element whole, but {function_name(fn)} wants "
            f"({', '.join(wanted)}). To spread a tuple, write `lambda element{rng}: fn(*element{rng})`, or take it "
            "apart in the function. Bind other arguments with functools.partial."
        )
    return f"{operator_name}({function_name(fn)})"


def _required_parameters(fn: Any) -> list[str]:
    """The positional ones of a plain function. Of any other callable, only a call can tell."""
    if not inspect.isfunction(fn):
        return []
    code = fn.__code__
    return list(code.co_varnames[: code.co_argcount - len(fn.__defaults__ or ())])


def _collation(collate: Function | None, padding: Padding) -> Collation:
    static = padding.size is not None or padding.multiple is not None or padding.rows or padding.mask
    if collate is not None:
        _labelled("collate", collate)
        if padding.value is not None or static:
            raise ValueError("give either pad or collate: a collate function does its own padding")
    for name, setting in ("pad_to", padding.size), ("pad_multiple", padding.multiple):
        if setting is not None and padding.value is None:
            raise ValueError(f"{name} needs the value to fill up with: add pad=0")
        for number in itertools.chain(*(each if type(each) is list else [each] for each in leaves(setting))):
            if number is not None and not (name == "pad_to" and pads_to_boundary(number)):
                whole_number(name, number, least=1)
    pad = padding if static else padding.value
    return Collation(collate, pad)
