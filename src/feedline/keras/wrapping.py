"""`dataset`: a pipeline, or the user's own dataset, as an object that the loaded Keras takes."""

import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from feedline.arguments import whole_number
from feedline.engine import Pipeline, Reader, batches_of, with_seed
from feedline.errors import require
from feedline.keras import stand_in
from feedline.keras.batches import Batches
from feedline.keras.image_iterators import placer

_ADAPTERS = {"keras": "feedline.keras.keras3", "tf_keras": "feedline.keras.legacy"}


def dataset(x: Any, **loader_options: Any) -> Any:
    """A pipeline of batches, a `PyDataset` or a `Sequence`, loaded in parallel for `fit`, `evaluate` and `predict`.

    The result has `set_epoch` and `close`, and works in a `with` block. For a pipeline, it also has `state_dict` and
    `load_state_dict`. That state holds the seed and the next epoch, and one from the middle of a `Loader`'s pass is
    refused. With an infinite `PyDataset`, the indices go on from epoch to epoch.

    Args:
        x: What gives the batches.
        **loader_options: Those of `feedline.Loader`. `workers` defaults to the dataset's own, where it has set them.
    """
    if isinstance(x, Batches):
        x = x.source
    if isinstance(x, Pipeline):
        reader = Reader(x, **loader_options)
    else:
        _check_indexable(x)
        pipeline = batches_of(x, _count, placer)
        reader = Reader(pipeline, **with_seed({"workers": _own_workers(x), **loader_options}))
    return _class_for(_loaded_packages())(x, reader, loader_options.get("seed") is not None)


def _check_indexable(x: Any) -> None:
    if isinstance(x, Iterator) and not hasattr(x, "__getitem__"):  # those of `ImageDataGenerator` are both
        remedy = "For a generator, pass fl.stream(generator_function)."
    elif hasattr(x, "__array__") or isinstance(x, (tuple, dict)):
        remedy = "For arrays, pass fl.arrays(x, y).batch(n)."
    elif isinstance(x, (str, bytes)) or not hasattr(x, "__getitem__"):
        remedy = "For a Loader, pass its pipeline and its options."
    else:
        return
    raise TypeError(f"dataset takes a pipeline, a PyDataset or a Sequence, not a {type(x).__name__}. {remedy}")


def _count(x: Any) -> int | None:
    """None for an infinite dataset. A `Sequence` may use the name `num_batches` for anything."""
    is_py_dataset = isinstance(x, stand_in.loaded_base("keras") or ())
    count = x.num_batches if is_py_dataset else len(x)
    return None if count is None else whole_number("the number of batches", count)


def _own_workers(x: Any) -> Any:
    """One thread is what a `PyDataset` has when nothing was asked for."""
    workers = getattr(x, "workers", None)
    if not isinstance(workers, int) or (workers == 1 and not getattr(x, "use_multiprocessing", False)):
        return "auto"
    return workers


def _loaded_packages() -> tuple[str, ...]:
    if not sys.modules.keys() & stand_in.BASES:
        require("keras", "keras")
    return tuple(package for package in stand_in.BASES if stand_in.loaded_base(package))


def follow_fit() -> None:
    """Have each Keras that is loaded tell our datasets which epoch it is in."""
    for package in filter(stand_in.loaded_base, stand_in.BASES):
        importlib.import_module(_ADAPTERS[package]).install()


@functools.cache
def _class_for(packages: tuple[str, ...]) -> type[Batches]:
    """Each Keras takes only subclasses of its own base, and a program may have loaded both."""
    follow_fit()
    bases = filter(None, map(stand_in.loaded_base, packages))
    return type("Dataset", (Batches, *bases), {"__module__": "feedline.keras", "__doc__": Batches.__doc__})
