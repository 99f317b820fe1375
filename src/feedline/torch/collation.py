"""The worker's half of torch's default collation: feedline's own, with torch's rules for the leaves.

It makes NumPy arrays, and `conversion.as_default_collate` finishes the batch in the user's process.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.errors import StructureError
from feedline.pipeline.collate import collate
from feedline.pipeline.stacking import Allocate, Mismatch, expect_alike, stack
from feedline.tensors import is_tensor

_NUMERIC = (np.ndarray, np.number, np.bool_, int, float)


class Column:
    """One leaf of each sample, left for torch to join: strings, and rarities such as dtypes that differ."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)


def join(
    function: Callable[[Any], Any] | None, samples: Iterator[Any], names: Sequence[Any], allocate: Allocate
) -> Any:
    """The batch of at most `len(names)` samples, by the user's function or, with None, by the default."""
    if function is not None:
        return function(list(samples))
    if not names:
        raise StructureError("a batch is empty: the batch sampler or __getitems__ gave no samples")
    try:
        return collate(samples, len(names), None, allocate, stack_as_torch)
    except Mismatch as mismatch:
        mismatch.remedy = "Make them alike, or join them with a collate_fn."
        raise StructureError(mismatch.describe(names)) from None


def stack_as_torch(column: Sequence[Any], path: str, pad: None, allocate: Allocate) -> Any:
    first = column[0]
    if isinstance(first, _NUMERIC):
        dtype = np.asarray(first).dtype
        if dtype.kind not in "biufc":
            raise _refusal(f"an array of dtype {dtype}", path)
        batch = stack(column, path, pad, allocate)
        return batch if getattr(batch, "dtype", None) == dtype else Column(column)
    if is_tensor(first):
        return stack(column, path, pad, allocate)
    if type(first) is list:  # torch makes a tensor of each position
        expect_alike(column, path, lambda items: f"{len(items)} items" if isinstance(items, Sequence) else "no list")
        return [stack_as_torch(values, f"{path}[{at}]", pad, allocate) for at, values in enumerate(zip(*column))]
    if isinstance(first, Sequence):
        return Column(column)
    raise _refusal(f"a value of type {type(first).__qualname__}", path)


def _refusal(found: str, path: str) -> TypeError:
    return TypeError(
        "the default collation takes tensors, arrays of numbers, numbers, strings and containers of them, but "
        f"`{path}` is {found}. Convert it in the dataset, or give a collate_fn."
    )
