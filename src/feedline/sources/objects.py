"""The user's own objects as sources: anything indexable, and any iterator."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.arguments import function_name, whole_number
from feedline.data.tables import is_table, library_of
from feedline.ops.ordered_source import OrderedSource
from feedline.ops.source import IndexedSource
from feedline.ops.stream import StreamSource
from feedline.plan.pipeline import Pipeline, Traits
from feedline.sources.arrays import Arrays


def source(obj: Any, order: Callable[..., Iterable[Any]] | None = None) -> Pipeline:
    """The elements `obj[0]` to `obj[len(obj) - 1]`, or those at the keys that `order(epoch, rng)` gives.

    If `order` gives lists of keys, each list is a batch. A table of pandas, polars or Arrow, or a sparse matrix, is
    read by row and by position. Only the keys into a pandas Series are its labels, as in `series[key]`.
    If `obj` has `__getitems__(indices)`, each batch is read with one call.

    Args:
        obj: Anything with `len()` and `[]`. With an `order`, it needs only `[]`.
        order: A function of the epoch and a NumPy generator, which returns or yields the keys of one pass.
    """
    name = f"source({type(obj).__name__})"
    if isinstance(obj, (str, bytes)):
        raise TypeError(f"source takes a collection of samples, not the string {obj!r}. For files, list their paths.")
    if isinstance(obj, Pipeline):
        raise TypeError(f"{obj!r} is a pipeline already: add operators to it, or give it to feedline.Loader")
    is_indexable = hasattr(obj, "__getitem__") and (order is not None or hasattr(obj, "__len__"))
    if not (is_indexable or is_table(obj)):
        raise TypeError(
            f"source takes an object with len() and [], which a {type(obj).__name__} lacks. "
            "Make a list of it, or read it with fl.stream(function_that_returns_an_iterator)."
        )
    convert = Arrays if is_table(obj) else None
    if order is None:
        return Pipeline(IndexedSource(name, obj, convert))
    if not callable(order):
        raise TypeError("order must be a function of (epoch, rng), as in order=lambda epoch, rng: keys")
    traits, identity = Traits(indexed=False, random=True), f"{name[:-1]}, order={function_name(order)})"
    if library_of(obj) == "pandas" and obj.ndim == 1:
        convert = None
    return Pipeline(OrderedSource(name, obj, convert, order=order, identity=identity), _traits=traits)


def stream(
    fn: Callable[..., Iterable[Any]], shards: Iterable[Any] | None = None, length: int | None = None
) -> Pipeline:
    """What `fn()` yields, or `fn(shard)` for each of `shards`, interleaved. Each is read once in a pass.

    Eight shards are open at a time and give one element each in turn, and the next shard takes the place of one that
    ends. That order is the same on every machine.

    Args:
        fn: A function that returns a new iterable each time, such as a generator function.
        shards: The argument of each call, or a number `n` for `range(n)`. Workers read different shards at once.
        length: The number of elements in a pass, if you know it, for `len()`. A wrong one is a `DataError`.
    """
    if not callable(fn):
        example = "fl.stream(read_lines), not fl.stream(read_lines())" if isinstance(fn, Iterator) else "lambda: data"
        raise TypeError(f"stream takes a function that returns a new iterator for each pass: {example}")
    if isinstance(shards, (str, bytes)):
        raise TypeError(f"shards must be a list, as in shards=[{shards!r}]")
    if isinstance(shards, int):
        shards = range(whole_number("the number of shards", shards))
    elif shards is not None and not isinstance(shards, list):  # a list may still change between passes
        shards = list(shards)
    name = f"stream({function_name(fn)})"
    count = None if length is None else whole_number("length", length)
    return Pipeline(StreamSource(name, fn, shards, count), _traits=Traits(indexed=False))
