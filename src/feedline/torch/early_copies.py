"""Copies a sample's large arrays into its batch as soon as the sample is made.

They are still in the CPU's cache then, and their memory serves the next sample, which makes large batches several times
as quick. The sample keeps a view of its row, so torch's collation works on it as ever; `joined` spares that its copy.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from feedline.data.memory import Allocate
from feedline.tensors import is_plain_tensor

NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bBhiqefdFD"}
SHARED_DTYPES = frozenset(NUMPY_DTYPES.values())

_LARGE = 32 * 1024  # bytes
_WHOLE = object()  # the name of a sample that is itself an array


class _Column:
    def __init__(self, first: Any, capacity: int, allocate: Allocate) -> None:
        self._like = type(first), first.shape, first.dtype
        self.batch = allocate((capacity, *first.shape), NUMPY_DTYPES.get(first.dtype, first.dtype))
        self.rows: list[Any] = []

    def add(self, leaf: Any) -> Any:
        """What is to take the leaf's place. One that is unlike the first stays, for torch to deal with."""
        if type(leaf) is not self._like[0] or (leaf.shape, leaf.dtype) != self._like[1:] or not _is_large(leaf):
            return leaf
        row = self.batch[len(self.rows)]
        row[...] = _as_array(leaf)
        self.rows.append(row if type(leaf) is np.ndarray else torch.from_numpy(row))
        return self.rows[-1]


class EarlyCopies:
    """Collects the samples of one batch, of at most `capacity`."""

    def __init__(self, capacity: int, allocate: Allocate) -> None:
        self.samples: list[Any] = []
        self.columns: dict[Any, _Column] = {}
        self._capacity, self._allocate = capacity, allocate
        self._first: Any = None

    def add(self, sample: Any) -> None:
        parts = _parts(sample)
        if not self.samples:
            self._first = sample
            large = {name: part for name, part in parts.items() if _is_large(part)}
            self.columns = {name: _Column(part, self._capacity, self._allocate) for name, part in large.items()}
        elif len(self.samples) == 1 and self._overwrites_the_first(parts):
            self.samples[0], self.columns = self._first, {}  # torch would see the last sample's values in every row
        names = self.columns.keys() & parts.keys()
        for name in names:
            parts[name] = self.columns[name].add(parts[name])
        self.samples.append(_rebuilt(sample, parts) if names else sample)

    def _overwrites_the_first(self, parts: dict[Any, Any]) -> bool:
        first = _parts(self._first)
        pairs = [(first[name], parts[name]) for name in self.columns if _is_large(parts.get(name))]
        return any(np.may_share_memory(_as_array(one), _as_array(other)) for one, other in pairs)

    def joined(self, leaves: Sequence[Any]) -> torch.Tensor | None:
        """The batch of these leaves, if they are its rows."""
        for column in self.columns.values():
            if len(column.rows) == len(leaves) and all(map(operator.is_, column.rows, leaves)):
                return torch.from_numpy(column.batch[: len(leaves)])
        return None


def _is_large(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return leaf.nbytes >= _LARGE and leaf.dtype in SHARED_DTYPES
    return is_plain_tensor(leaf) and leaf.nbytes >= _LARGE and leaf.dtype in NUMPY_DTYPES and not leaf.requires_grad


def _as_array(leaf: Any) -> Any:
    return leaf if type(leaf) is np.ndarray else leaf.numpy(force=True)


def _parts(sample: Any) -> dict[Any, Any]:
    if type(sample) is dict:
        return sample.copy()
    return dict(enumerate(sample)) if type(sample) in (tuple, list) else {_WHOLE: sample}


def _rebuilt(sample: Any, parts: dict[Any, Any]) -> Any:
    if type(sample) is dict:
        return parts
    return type(sample)(parts.values()) if type(sample) in (tuple, list) else parts[_WHOLE]
