"""A look at a pipeline with no loader: what `p[i]`, `p.peek(n)` and `p.spec()` do.

Each runs a short pass in this process, of the first epoch of `Loader(p, seed=0)`, so it shows what that loader gives.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.data.structure import child, fields, rebuild
from feedline.engine import Engine
from feedline.errors import DataError
from feedline.order.seeds import derive
from feedline.plan.compiler import Plan, compile_plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import traits_of
from feedline.tasks.bookmarks import BEGINNING, ResumeLog
from feedline.tensors import dtype_name, is_tensor

_SEED = derive(0, 0)  # of seed 0 and epoch 0


def element_at(pipeline: Pipeline, index: int) -> Any:
    """`pipeline[index]`."""
    if not hasattr(index, "__index__"):
        raise TypeError(f"a pipeline's index is one integer, not {index!r}. For a range, use .skip(a).take(n).")
    if not traits_of(pipeline).indexed:
        raise TypeError(
            f"{pipeline!r} can only be read in order, so its elements have no index. Look at the first ones with "
            ".peek(n), or give them an index with .cache()."
        )
    position = operator.index(index)
    with _prepared(pipeline) as (plan, begin):
        length = plan.root.length or 0
        if position < 0:
            position += length if isinstance(length, int) else len(pipeline)  # which says why there is no end
        if not 0 <= position < length:
            raise IndexError(f"{pipeline!r} has {length:,} elements, so it has none at {index}")
        return next(begin(position))


def first_elements(pipeline: Pipeline, count: int) -> list[Any]:
    """`pipeline.peek(count)`."""
    with _prepared(pipeline) as (_, begin):
        return list(itertools.islice(begin(0), count))


def spec_of(pipeline: Pipeline, count: int) -> Any:
    """`pipeline.spec(count)`."""
    with _prepared(pipeline) as (plan, begin):
        length = plan.root.length
        if plan.seekable and isinstance(length, int) and length > count:
            # They end with the last, as the last batch may be smaller.
            elements = [next(begin((length - 1) * step // max(1, count - 1))) for step in range(count)]
        else:
            elements = list(itertools.islice(begin(0), count))
    if not elements:
        raise DataError(f"{pipeline!r} has no elements to take a spec from")
    return _describe(elements)


@contextlib.contextmanager
def _prepared(pipeline: Pipeline) -> Iterator[tuple[Plan, Callable[[int], Iterator[Any]]]]:
    """The plan with its caches filled, and a function that begins a pass at some position."""

    def begin(position: int) -> Iterator[Any]:
        # As a resume does, so that tasks have the bounds, and so the seeds, that they have in a whole pass.
        start = prepared.plan.root.bookmark(ResumeLog(), _SEED, position) if position else BEGINNING
        return engine.begin(prepared, _SEED, 0, start=start)

    with contextlib.closing(Engine(workers=0)) as engine:
        prepared = engine.prepare(compile_plan(pipeline))
        yield prepared.plan, begin


def _describe(values: Sequence[Any]) -> Any:
    """The closest spec that all these values match."""
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        return None
    if isinstance(first, np.ndarray | np.generic) or is_tensor(first):
        return _describe_arrays(values)
    names = fields(first)
    if names is None or any(set(fields(value) or ()) != set(names) for value in values):
        return type(first)
    children = [_describe([child(value, name) for value in values]) for name in names]
    if isinstance(first, Mapping):
        return dict(zip(names, children))
    return rebuild(first, names, children)


def _describe_arrays(arrays: Sequence[Any]) -> tuple[tuple[int | None, ...], str | None] | None:
    if len({array.ndim for array in arrays}) > 1:
        return None
    shape = tuple(map(_common, zip(*(array.shape for array in arrays))))
    return shape, _common([_dtype(array) for array in arrays])


def _dtype(array: Any) -> str | None:
    if is_tensor(array):
        return dtype_name(array)
    # The dtype of text or of records changes with their width.
    return None if array.dtype.kind in "SUVT" else str(array.dtype.name)


def _common(values: Sequence[Any]) -> Any:
    """Their one value, or None if they differ."""
    return values[0] if len(set(values)) == 1 else None
