"""Many small samples travel as a few stacked arrays, which costs a tenth of pickling them one by one."""

import contextlib
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline.pipeline.stacking import Allocate, Rows, stack_same_arrays
from feedline.tensors import is_plain_tensor

_FEW = 4
_layout = operator.attrgetter("shape", "dtype")


class Columns(list[Any]):
    """A list that pickles field by field where its elements are alike, and unpickles as an equal plain list."""

    def __init__(self, elements: Iterable[Any], allocate: Allocate = np.empty) -> None:
        super().__init__(elements)
        self._allocate = allocate  # a worker's, so that stacking is the only copy

    def _field(self, name: Any) -> "Columns":
        return Columns(map(operator.itemgetter(name), self), self._allocate)

    def __reduce__(self) -> tuple[Any, ...]:
        kinds = set(map(type, self))
        if len(self) > _FEW and len(kinds) == 1:
            kind, first = kinds.pop(), self[0]
            if kind is tuple and first and len(set(map(len, self))) == 1:
                return _tuples, tuple(map(self._field, range(len(first))))
            if kind is dict and first and len(set(map(tuple, self))) == 1:
                return _dicts, (list(first), *map(self._field, first))
            if issubclass(kind, np.generic) and first.dtype.kind in "biuf":
                return list, (np.array(self),)
            if kind is np.ndarray and first.ndim and first.nbytes < Rows.LARGE:
                with contextlib.suppress(TypeError, ValueError):  # they differ
                    if (stacked := stack_same_arrays(first, self, self._allocate)) is not None:
                        return list, (stacked,)
            if all(map(is_plain_tensor, self)) and first.nbytes < Rows.LARGE and len(set(map(_layout, self))) == 1:
                return list, (sys.modules["torch"].stack(self),)
        return list, (list(self),)


def _tuples(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*columns))


def _dicts(names: list[Any], *columns: Sequence[Any]) -> list[dict[Any, Any]]:
    return [dict(zip(names, row)) for row in zip(*columns)]
