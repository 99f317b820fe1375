"""`.bucket(length_fn, ...)`: batches of samples of like length.

It lowers to three nodes:

1. The workers label each element with its bucket, and with its *limit*: the size of the largest batch that it may be
   in. Under a budget that follows from its length, and otherwise it is the bucket's batch size.
2. `SequentialBucket` sorts the elements into the buckets by their labels alone, in order. A bucket becomes a batch when
it
   has reached the least limit of its members, or when it is too full for the next one's.
3. `BucketNode` collates the members of each batch, which are still a column if they came as one.
"""

import bisect
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from feedline.arguments import whole_number
from feedline.data.columns import Column, Struct, concat, copied, lengths, take, unpaired
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.padding import Padding
from feedline.data.structure import child, leaves, map_leaves
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, Node, Operator, UserObject, as_indexed
from feedline.ops.map import ColumnMapNode, MapNode
from feedline.order.permutation import Positions
from feedline.tasks.batching import Batcher, Collation
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item, Name, TaskContext
from feedline.tasks.indexed import Fetched, Given
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential, policy_for_holding
from feedline.tasks.stages import Function

BOUNDARY = "boundary"  # as a `pad_to`
UNLIMITED = sys.maxsize  # as a batch size

_LABELLED_TOGETHER = 64  # elements in one task, if no batch size says how many


def pads_to_boundary(pad_to: object) -> bool:
    return any(type(size) is str and size == BOUNDARY for size in leaves(pad_to))


def _with_boundary(pad_to: object, boundary: float) -> object:
    return map_leaves(lambda size: boundary if size == BOUNDARY else size, pad_to)


@dataclass(frozen=True)
class Labeller:
    """Gives an element as `(bucket, limit, element)`."""

    length_fn: Function | str  # or the name of the field whose `len` it is
    boundaries: Sequence[float]
    sizes: Sequence[int]  # of each bucket's batches
    budget: float | None = None
    multiple: int = 1  # that padding rounds a length up to, which the budget must allow for
    inclusive: bool = False  # a boundary is the greatest length of its bucket, and not the least of the next

    def rule(self) -> str:
        """All that decides the batches. Saved states hold this, so it must stay the same from release to release."""
        rule = f"{np.asarray(self.boundaries).tolist()}, {list(self.sizes)}"
        if self.budget is not None:
            rule += f", budget={self.budget}, multiple={self.multiple}"
        return f"{rule}, inclusive" if self.inclusive else rule

    def __call__(self, element: Any) -> tuple[int, int, Any]:
        if isinstance(self.length_fn, str):
            return *self.label(len(child(element, self.length_fn))), element
        return *self.label(self.length_fn(element)), element

    def label(self, length: float) -> tuple[int, int]:
        """The bucket and the limit."""
        bucket = (bisect.bisect_left if self.inclusive else bisect.bisect_right)(self.boundaries, length)
        if bucket == len(self.sizes):
            raise StructureError(
                f"its length, {length}, is beyond the last boundary, {self.boundaries[-1]}, so there is none to pad "
                "to. Add a boundary, cut it in a .map(), or leave it out with .filter()."
            )
        if self.budget is None:
            return bucket, self.sizes[bucket]
        if self.multiple > 1:
            length = math.ceil(length / self.multiple) * self.multiple
        if not 0 <= length <= self.budget:
            raise StructureError(
                f"its length, {length}, doesn't fit the budget of {self.budget} even alone. Raise the budget, cut it "
                "in a .map(), or leave it out with .filter()."
            )
        # An empty element counts as one, or a batch of them would never end.
        return bucket, min(self.sizes[bucket], max(1, int(self.budget // (length or 1))))

    def label_column(self, column: Column) -> Column | None:
        """The same for all rows at once, where the length is a `len`."""
        measured = column
        if isinstance(self.length_fn, str):
            if type(column) is not Struct or self.length_fn not in column.names:
                return None
            measured = column.fields[column.names.index(self.length_fn)]
        distinct, back = np.unique(lengths(measured), return_inverse=True)
        labels = np.array(list(map(self.label, distinct.tolist())))[back]
        return Struct([labels[:, 0].tolist(), labels[:, 1].tolist(), column])


def labeller_for(
    length_fn: Function | str,
    boundaries: list[float],
    batch_size: int | Sequence[int] | None,
    budget: float | None,
    padding: Padding,
) -> Labeller:
    """Checks the arguments of `.bucket`."""
    if any(low >= high for low, high in itertools.pairwise(boundaries)):
        raise ValueError(f"the boundaries must rise, as in [32, 64, 128], not {boundaries}")
    inclusive = pads_to_boundary(padding.size)
    if inclusive:
        boundaries = [whole_number("a boundary to pad to", boundary, least=1) for boundary in boundaries]
        if not boundaries:
            raise ValueError('pad_to="boundary" needs boundaries, as in [128, 256, 512]')
    count = len(boundaries) if inclusive else len(boundaries) + 1
    if batch_size is None and budget is None:
        raise TypeError("bucket needs a batch_size, a budget, or both")
    sizes = [UNLIMITED] * count
    if batch_size is not None:
        given = batch_size if isinstance(batch_size, Iterable) else [batch_size] * count
        sizes = [whole_number("the batch size", size, least=1) for size in given]
    if len(sizes) != count:
        raise ValueError(f"{len(boundaries)} boundaries make {count} buckets: give a batch size for each")
    if budget is None:
        return Labeller(length_fn, boundaries, sizes, inclusive=inclusive)
    if not 0 < budget < math.inf:
        raise ValueError(f"the budget must be a positive number, not {budget!r}")
    if inclusive:  # every member of a bucket will be as long as its boundary
        if budget < boundaries[-1]:
            raise ValueError(f"a budget of {budget} has no room for one element that is padded to {boundaries[-1]}")
        sizes = [min(size, int(budget // boundary)) for size, boundary in zip(sizes, boundaries)]
        return Labeller(length_fn, boundaries, sizes, inclusive=True)
    if padding.rows or padding.size is not None:
        raise ValueError('under a budget, only pad_to="boundary" gives fixed shapes: use that, or a batch_size')
    multiple = 1 if padding.multiple is None else whole_number("with a budget, pad_multiple", padding.multiple)
    return Labeller(length_fn, boundaries, sizes, budget, multiple)


@dataclass(frozen=True, eq=False)
class Bucket(Operator):
    labeller: Labeller
    collation: Collation
    drop_last: bool

    def demand(self, downstream: Demand) -> Demand:
        largest = max(self.labeller.sizes)
        group = _LABELLED_TOGETHER if largest == UNLIMITED else largest
        stacked = self.collation.function is None and largest > 1
        return Demand(group, unbatches=max(0, downstream.unbatches - 1), stacked=stacked)

    def owner(self) -> object:
        return self.labeller.length_fn if "<lambda>" in self.label else None

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [("collate", self.collation.function), (name, self.labeller)]

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        labeller, elements = self.labeller, as_indexed(inputs[0])
        labelled: MapNode = MapNode(elements, context.name, labeller)
        if labeller.length_fn is len or isinstance(labeller.length_fn, str):
            labelled = ColumnMapNode(elements, context.name, labeller, labeller.label_column)
        groups = SequentialBucket(context.sequential(labelled), labeller, self.drop_last)
        node = BucketNode(Given(groups), self.label, self.collation, self._pads())
        node.is_unbatched = context.demand.unbatches > 0
        return node

    def _pads(self) -> list[Any]:
        """The pad of each bucket."""
        pad, labeller = self.collation.pad, self.labeller
        if type(pad) is not Padding:
            return [pad] * len(labeller.sizes)
        sizes = [pad.size] * len(labeller.sizes)
        if labeller.inclusive:
            sizes = [_with_boundary(pad.size, boundary) for boundary in labeller.boundaries]
        return [replace(pad, size=size, rows=pad.rows and rows) for size, rows in zip(sizes, labeller.sizes)]

    def key_values(self) -> list[object]:
        return [self.labeller.length_fn, self.collation]  # its name has the boundaries, the sizes and the budget


@dataclass
class _Waiting:
    """The members of one bucket."""

    count: int = 0
    limit: int = UNLIMITED
    samples: list[Any] = field(default_factory=list)  # the names of those from earlier chunks
    parts: list[Column] = field(default_factory=list)  # and their values
    rows: list[int] = field(default_factory=list)  # the others, in the chunk under way

    def gather(self, samples: Sequence[Any], values: Column) -> None:
        """Takes its rows out of the chunk."""
        self.samples += map(samples.__getitem__, self.rows)
        self.parts.append(take(values, np.array(self.rows, np.int64)))
        self.rows = []


class SequentialBucket(UnarySequential):
    """Takes labelled elements, and gives each batch as one item: its bucket, and a column of its members.

    A resume point is where the oldest element that still waits came in, how many batches had been made by then, how
    full each bucket was, and under a budget the limit of each. It begins again from there with only those numbers, so
    the batches that lack their earlier members are made, but they all come before the place to resume from.
    """

    def __init__(self, child: SequentialNode, labeller: Labeller, drop_last: bool) -> None:
        super().__init__(child, None)
        self.bucket_count, self.has_budget = len(labeller.sizes), labeller.budget is not None
        self.drop_last = drop_last

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        if not (point := log.find(self, seed, count).point):
            return Bookmark(0, count)
        return self.over_child(log, seed, Bookmark(point[1], count - point[1], point), point[0])

    def _state(self, buckets: list[_Waiting]) -> list[int]:
        counts = [bucket.count for bucket in buckets]
        if not self.has_budget:
            return counts
        return counts + [bucket.count and bucket.limit for bucket in buckets]

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        position, made, *state = at.point or (0, 0, *[0] * self.bucket_count)
        limits = state[self.bucket_count :] or [0] * self.bucket_count
        buckets = [_Waiting(count, limit or UNLIMITED) for count, limit in zip(state, limits)]
        # For each bucket that isn't empty, oldest first: the resume point from just before its first member.
        begun = {number: tuple(at.point) for number, bucket in enumerate(buckets) if bucket.count}
        batches: list[Item] = []

        def close(number: int) -> _Waiting:
            runner.resume_log.record(self, seed, made + len(batches), *next(iter(begun.values())))
            del begun[number]
            buckets[number].gather(samples, values)
            batches.append(_batch_item(number, buckets[number]))
            buckets[number] = _Waiting()
            return buckets[number]

        for chunk in chunks:
            samples, labelled = unpaired(chunk)
            numbers, limits, values, failures = _split_labels(labelled)
            for row, (number, limit) in enumerate(zip(numbers, limits)):
                before = made + len(batches)
                if row in failures:  # they have no length, so they go on at once as a batch of their own
                    batches.append(([samples[row]], (0, [Failed(NOTHING, failures[row])])))
                    if values[row] is NOTHING:
                        continue
                bucket = buckets[number]
                if not 0 < bucket.count < limit:
                    point = position + row, before, *self._state(buckets)
                    if bucket.count:
                        bucket = close(number)
                    begun[number] = point
                bucket.rows.append(row)
                bucket.count += 1
                if limit < bucket.limit:
                    bucket.limit = limit
                if bucket.count == bucket.limit:
                    close(number)
            _hold(buckets, samples, values)
            position, made = position + len(numbers), made + len(batches)
            yield batches
            batches = []
        if not self.drop_last:
            yield [_batch_item(number, bucket) for number, bucket in enumerate(buckets) if bucket.count]


def _split_labels(labelled: Column) -> tuple[Any, Any, Column, dict[int, list[Failure]]]:
    """The buckets, the limits and the values of a chunk, and the failures of its rows."""
    if type(labelled) is Struct:
        numbers, limits, values = labelled.fields
        return numbers, limits, values, {}
    failures = {row: element.failures for row, element in enumerate(labelled) if type(element) is Failed}
    triples = list(labelled)
    for row in failures:
        triples[row] = (0, 0, NOTHING) if triples[row].value is NOTHING else triples[row].value
    numbers, limits, values = ([triple[part] for triple in triples] for part in range(3))
    return numbers, limits, values, failures


def _hold(buckets: list[_Waiting], samples: Sequence[Any], values: Column) -> None:
    """At the end of a chunk, those who go on waiting get memory of their own."""
    policy = None
    for bucket in buckets:
        if bucket.rows:
            policy = policy or policy_for_holding(values[bucket.rows[0]])
            bucket.gather(samples, values)
            bucket.parts[-1] = copied(bucket.parts[-1], arrays=False, policy=policy)


def _batch_item(number: int, bucket: _Waiting) -> Item:
    return bucket.samples, (number, concat(bucket.parts))


class BucketNode(Batcher):
    """Collates the items of a `SequentialBucket`, each with its bucket's pad."""

    def __init__(self, child: Given, name: str, collation: Collation, pads: list[Any]) -> None:
        super().__init__(child, name, collation)
        self._collations = [replace(collation, pad=pad) for pad in pads]

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        items, samples = self.child.fetch(positions, seed, context)
        numbers, columns = unpaired(list(items))
        groups = list(map(Fetched, columns, cast("list[list[Name]]", samples)))
        return self.batches(groups, context, [self._collations[number] for number in numbers])
