"""torch's default collation, with quicker functions for the commonest leaves.

torch's own code walks the samples, so whatever it accepts is accepted here and gets the same containers. Only the
functions that join arrays and tensors are replaced, and each hands back to torch's for anything unusual.
"""

import abc
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.data.memory import Allocate
from feedline.data.stacking import Mismatch, expect_alike, stack_same_arrays
from feedline.data.structure import child, child_path, fields, rebuild
from feedline.errors import StructureError
from feedline.tensors import is_plain_tensor
from feedline.torch import stock
from feedline.torch.early_copies import NUMPY_DTYPES, SHARED_DTYPES, EarlyCopies

Collators = dict[Any, Any]

_SMALL = 4096  # bytes of a sample's array, up to which two copies in bulk cost less than a tensor for each


class _Dataclass(abc.ABC):  # noqa: B024
    """Matches the dataclasses that torch would refuse."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return dataclasses.is_dataclass(other) and not issubclass(other, Mapping | Sequence)


class DefaultCollation:
    """`in_worker` matters because torch's workers always give contiguous batches, and its main process may not."""

    def __init__(self, in_worker: bool) -> None:
        self.allocate: Allocate = np.empty  # where batches are to be made
        self._in_worker = in_worker
        self._quicker: Collators = {stock.collate_arrays: self._join_arrays}
        if in_worker:
            self._quicker |= dict.fromkeys((stock.collate_tensors, stack_privately), self._join_tensors)
        self._theirs: Collators = {}
        self._ours: Collators = {}
        self._early: EarlyCopies | None = None
        self._may_be_large = in_worker

    def collector(self, capacity: int) -> tuple[list[Any], Callable[[Any], None]]:
        """A list for the samples of the next batch, and the function that adds one to it."""
        if self._may_be_large and self._is_stock():
            self._early = EarlyCopies(capacity, self.allocate)
            return self._early.samples, self._early.add
        samples: list[Any] = []
        return samples, samples.append

    def __call__(self, samples: Any, names: Sequence[Any]) -> Any:
        """`names` are the samples' keys, for an error."""
        if self._theirs != stock.collators:  # libraries add to it when they first need to
            self._theirs = dict(stock.collators)
            self._ours = {kind: self._quicker.get(join, join) for kind, join in self._theirs.items()}
            self._ours[_Dataclass] = _join_dataclasses
        try:
            return stock.collate_by_map(samples, collate_fn_map=self._ours)
        except RuntimeError as error:
            if (mismatch := _first_mismatch(samples)) is None:
                raise
            described = mismatch.describe(names if len(names) >= len(samples) else range(len(samples)))
            raise StructureError(f"{error}: {described}") from None
        finally:
            if self._early is not None:
                self._may_be_large, self._early = bool(self._early.columns), None

    def _join_arrays(self, arrays: Sequence[Any], *, collate_fn_map: Collators) -> Any:
        if self._early is not None and (joined := self._early.joined(arrays)) is not None:
            return joined
        first = arrays[0]
        are_plain = operator.countOf(map(type, arrays), np.ndarray) == len(arrays)
        is_quicker = self._in_worker or (first.flags.c_contiguous and first.nbytes <= _SMALL)
        if are_plain and first.ndim and first.dtype in SHARED_DTYPES and is_quicker and self._is_stock():
            with contextlib.suppress(TypeError, ValueError):  # they differ, and torch knows what to do
                if (batch := stack_same_arrays(first, arrays, self.allocate)) is not None:
                    # Without workers, torch's batches have memory of their own, which `resize_` needs.
                    return torch.from_numpy(batch) if self._in_worker else torch.from_numpy(batch).clone()
        return stock.collate_arrays(arrays, collate_fn_map=collate_fn_map)

    def _is_stock(self) -> bool:
        """Whether the user has left alone how arrays are joined, and tensors, which torch turns them into."""
        for_arrays, for_tensors = stock.collators.get(np.ndarray), stock.collators.get(torch.Tensor)
        return for_arrays is stock.collate_arrays and for_tensors in (stock.collate_tensors, stack_privately)

    def _join_tensors(self, tensors: Sequence[Any], *, collate_fn_map: Collators) -> Any:
        if self._early is not None and (joined := self._early.joined(tensors)) is not None:
            return joined
        first = tensors[0]
        if not is_plain_tensor(first) or first.dtype not in NUMPY_DTYPES:
            return stack_privately(tensors, collate_fn_map=collate_fn_map)
        batch = self.allocate((len(tensors), *first.shape), NUMPY_DTYPES[first.dtype])
        return _stack_into(torch.from_numpy(batch), tensors)


def stack_privately(tensors: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    """As torch stacks in a worker, but not into /dev/shm, which is slow and may be small."""
    first = tensors[0]
    if not is_plain_tensor(first):
        return stock.collate_tensors(tensors, collate_fn_map=collate_fn_map)
    return _stack_into(first.new_empty((len(tensors), *first.shape)), tensors)


def _stack_into(batch: torch.Tensor, tensors: Sequence[Any]) -> torch.Tensor:
    try:
        return torch.stack(list(tensors), out=batch)
    except (RuntimeError, TypeError):  # torch takes gradients and mixed dtypes without workers; the rest raise again
        return torch.stack(list(tensors))


def _join_dataclasses(samples: Sequence[Any], *, collate_fn_map: Collators) -> Any:
    names = [field.name for field in dataclasses.fields(samples[0])]
    columns = ([getattr(sample, name) for sample in samples] for name in names)
    joined = [stock.collate_by_map(column, collate_fn_map=collate_fn_map) for column in columns]
    return rebuild(samples[0], names, joined)


def _first_mismatch(samples: Sequence[Any]) -> Mismatch | None:
    """torch says that sizes differ, but neither of which sample nor where in it."""
    try:
        _expect_same_sizes(samples, "sample")
    except Mismatch as mismatch:
        return mismatch
    except (LookupError, TypeError, AttributeError):  # they differ in some other way as well
        pass
    return None


def _expect_same_sizes(column: Sequence[Any], path: str) -> None:
    first, remedy = column[0], "Make them alike, or join them with a collate_fn."
    if hasattr(first, "shape"):
        expect_alike(column, path, lambda value: f"shape {tuple(value.shape)}", remedy)
    elif isinstance(first, list | tuple):
        expect_alike(column, path, lambda value: f"{len(value)} items", remedy)
    for name in fields(first) or ():
        _expect_same_sizes([child(value, name) for value in column], child_path(path, first, name))
