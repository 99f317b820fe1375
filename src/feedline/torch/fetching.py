"""Makes a dataset's batches by the same calls, in the same order, as torch does.

The one `Fetcher` serves workers and `num_workers=0`. Before each call of the user's code it stores that call's mark,
by which a crash or a stall is traced to a sample. An exception becomes a `Failed` in the batch's place.
"""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data

from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.engine import MARK, Tap, TaskContext
from feedline.errors import StructureError
from feedline.tensors import is_plain_tensor
from feedline.torch import stock
from feedline.torch.collation import DefaultCollation
from feedline.torch.options import Options

Add = Callable[[Any], None]


class Ended(enum.Enum):
    END = enum.auto()


END = Ended.END  # in the place of a batch: there are no more


class Marks(NamedTuple):
    """What a worker shows while it makes one batch, so that a crash or a stall can be traced to a call."""

    each: range
    together: int
    collating: int
    keys: Sequence[Any]


@dataclass(eq=False)
class FetchSpec:
    """A loader's arguments, as they are when a pass opens."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    is_batched: bool
    size: int  # of a stream's batches
    drop_last: bool
    skips: bool  # a sample that fails only shortens its batch
    tap: Tap | None  # in an observed pass

    @classmethod
    def of(cls, loader: data.DataLoader[object], dataset: Any, options: Options) -> "FetchSpec":
        is_stream, is_batched = isinstance(dataset, data.IterableDataset), loader.batch_sampler is not None
        size = getattr(loader.batch_sampler, "batch_size", 1)
        drop_last, skips, tap = loader.drop_last, options.max_errors > 0, None
        if options.observer is not None:
            drop_last, skips, tap = False, True, Tap(options.observer, 0, [size] if drop_last else ())
        return cls(dataset, loader.collate_fn, is_stream, is_batched, size if is_stream else 1, drop_last, skips, tap)

    @property
    def name(self) -> str:
        return f"the dataset {type(self.dataset).__name__}"

    def marks(self, request: Any, context: TaskContext) -> Marks:
        """A request is what the sampler gave or, for a stream, the batch's number in its worker."""
        if self.is_stream:
            keys = list(range(request * self.size, (request + 1) * self.size))
        elif self.is_batched and isinstance(request, Iterable):
            keys = list(request)
        else:
            keys = [request]
        whole = [keys] if self.is_batched else keys
        each = context.marks(self.name, keys)
        return Marks(each, context.marks(self.name, whole).start, context.marks("collate_fn", whole).start, keys)


class Fetcher:
    """Reads one copy of a dataset."""

    def __init__(self, spec: FetchSpec, in_worker: bool) -> None:
        self.spec, self._in_worker = spec, in_worker
        self.iterator: Iterator[Any] | None = None  # of a stream, until it has ended
        self.may_be_spent = False  # the stream was just given a state from the end of a pass
        self._collation = DefaultCollation(in_worker)
        self._collates_by_default = spec.is_batched and spec.collate_fn is data.default_collate
        self._inner = spec.dataset
        while type(self._inner) is data.Subset:  # its `__getitems__` only passes the keys on
            self._inner = self._inner.dataset
        # In the user's process, `sys.exit` in a signal's handler must end the program.
        self._failure = BaseException if in_worker else Exception

    @property
    def makes_copies(self) -> bool:
        """Whether a batch shares nothing with the dataset, which a later call might change."""
        return self._collates_by_default

    def open(self) -> None:
        if self.spec.is_stream:
            self.iterator = iter(self.spec.dataset)

    def read(self, request: Any, marks: Marks, context: TaskContext) -> Any:
        """A batch, a `Failed` if something raised, or END."""
        skipped: list[Failure] = []
        try:
            if self.spec.is_stream:
                batch = self._next_of_stream(marks, context)
            elif self.spec.is_batched:
                batch = self._batch_of(request, marks, context, skipped)
            else:
                batch = self._one(request, marks, context)
        except self._failure as error:
            is_one_sample = not (self.spec.is_stream or self.spec.is_batched or context.progress[MARK] > marks.together)
            return Failed(NOTHING, [*skipped, context.failure(error, skippable=is_one_sample)])
        return Failed(batch, skipped) if skipped else batch

    def _one(self, key: Any, marks: Marks, context: TaskContext) -> Any:
        context.progress[MARK] = marks.together
        return self._collate(context.guarded(self.spec.dataset.__getitem__)(key), marks, context)

    def _batch_of(self, request: Any, marks: Marks, context: TaskContext, skipped: list[Failure]) -> Any:
        dataset = self.spec.dataset
        context.progress[MARK] = marks.together
        if (rows := self._rows_of_tensors(marks.keys)) is not None:
            return rows
        if isinstance(request, Iterator):  # which the marks have used up
            request = marks.keys
        if not getattr(self._inner, "__getitems__", None):
            samples, add = self._collector(marks, context)
            self._each(context.guarded(dataset.__getitem__), add, marks, context, skipped)
        elif not self.spec.skips:
            samples = dataset.__getitems__(request)
        else:
            samples = self._together_or_each(request, marks, context, skipped)
        if skipped and not samples:
            return NOTHING
        return self._collate(samples, marks, context)

    def _rows_of_tensors(self, keys: Sequence[Any]) -> list[torch.Tensor] | None:
        """The batch of a `TensorDataset`, by one indexing of each tensor. None if it must be read key by key."""
        if type(self._inner) is not data.TensorDataset or not self._collates_by_default or stock.added_collators():
            return None
        tensors, dataset = self._inner.tensors, self.spec.dataset
        if not all(is_plain_tensor(tensor) and tensor.is_contiguous() for tensor in tensors):
            return None
        try:
            while dataset is not self._inner:
                keys, dataset = [dataset.indices[key] for key in keys], dataset.dataset
            if set(map(type, keys)) != {int}:  # other keys may be masks, or add a dimension
                return None
            rows = torch.tensor(keys)
            return [tensor[rows] for tensor in tensors]
        except (LookupError, TypeError, RuntimeError):  # key by key, the error names its sample
            return None

    def _collector(self, marks: Marks, context: TaskContext) -> tuple[list[Any], Add]:
        if self._collates_by_default:
            self._collation.allocate = context.allocate
            return self._collation.collector(len(marks.keys))
        samples: list[Any] = []
        return samples, samples.append

    def _each(
        self, read: Callable[[Any], Any], add: Add, marks: Marks, context: TaskContext, skipped: list[Failure]
    ) -> None:
        progress = context.progress
        for key, mark in zip(marks.keys, marks.each):
            progress[MARK] = mark
            try:
                add(read(key))
            except Exception as error:
                if not self.spec.skips:
                    raise
                skipped.append(context.failure(error))

    def _together_or_each(self, request: Any, marks: Marks, context: TaskContext, skipped: list[Failure]) -> Any:
        """Only reading the samples singly can tell which to skip."""
        read = context.guarded(self.spec.dataset.__getitems__)
        try:
            return read(request)
        except Exception:
            singles: list[Any] = []
            self._each(lambda key: read([key]), singles.append, marks, context, skipped)
            if not skipped or not all(isinstance(each, list) for each in singles):
                context.progress[MARK] = marks.together
                raise
        return list(itertools.chain.from_iterable(singles))

    def _next_of_stream(self, marks: Marks, context: TaskContext) -> Any:
        progress, iterator = context.progress, self.iterator
        if iterator is None:
            return END
        samples, add = self._collector(marks, context)
        try:
            for mark in marks.each:
                progress[MARK] = mark
                add(next(iterator))
        except StopIteration:
            self.iterator = None
        was_spent, self.may_be_spent = self.may_be_spent and not samples, False
        if was_spent:  # it has given the empty rest of the saved pass, and now begins the next
            self.open()
            return self._next_of_stream(marks, context)
        if not samples or (self.spec.drop_last and len(samples) < self.spec.size):
            return END
        return self._collate(samples if self.spec.is_batched else samples[0], marks, context)

    def _collate(self, samples: Any, marks: Marks, context: TaskContext) -> Any:
        context.progress[MARK] = marks.collating
        if self._collates_by_default:
            if type(samples) is list and not samples:
                raise StructureError("a batch is empty: the batch sampler or __getitems__ gave no samples")
            self._collation.allocate = context.allocate
            return self._collation(samples, marks.keys if len(samples) == len(marks.keys) else ())
        batch = context.guarded(self.spec.collate_fn)(samples)
        is_the_datasets_own = not self._in_worker and self.spec.collate_fn is data.default_convert
        return copy_value(batch) if is_the_datasets_own else batch
