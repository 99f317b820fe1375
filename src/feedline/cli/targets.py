"""Finds the object that the command line names, and sees it as a pipeline with a loader's options."""

import importlib
import inspect
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.engine.engine import Workers
from feedline.engine.loader import Loader
from feedline.errors import UsageError
from feedline.order import ranks
from feedline.plan.pipeline import Pipeline
from feedline.sources.objects import source, stream
from feedline.workers.threads import Threads

_SCRIPT = "__feedline_script__"  # neither "__main__", nor the name of anything that a worker could import
_AS_PIPELINE = "The DataLoader ran as this pipeline, on feedline's workers, with its num_workers as `workers`."


@dataclass(frozen=True)
class Target:
    pipeline: Pipeline
    workers: Workers = "auto"
    seed: int = 0
    timeout: float = 300
    options: dict[str, Any] = field(default_factory=dict)  # the others of `Loader`
    gives_batches: bool = False  # its source does
    remark: str = ""  # on how it is run


def is_in_process(workers: Workers) -> bool:
    return workers == 0 or isinstance(workers, Threads)


def load(name: str, arguments: list[str]) -> Target:
    place, _, attribute = name.rpartition(":")
    if not place or not all(map(str.isidentifier, attribute.split("."))):  # the colon may be a drive's
        place, attribute = name.removesuffix(":"), ""
    sys.argv, ranks.outside_a_job = [place, *arguments], ranks.ShardSpec()
    try:
        module = _run_file(Path(place)) if place.endswith(".py") or os.path.isfile(place) else _import(place)
        return _target_of(_find(module, place, attribute))
    except SystemExit as stop:
        raise UsageError(f"{place} called exit({stop.code!r}). If it needs arguments, give them after --.") from None


def _find(module: types.ModuleType, place: str, attribute: str) -> Any:
    try:
        found, problem = operator.attrgetter(attribute)(module), "is"
    except AttributeError:
        problem = f"{place} has no {attribute!r}." if attribute else f"say what to read, as in {place}:NAME."
        raise UsageError(f"{problem}\n{_offers(module, place)}") from None
    if not _kind(found) and _needs_no_arguments(found):
        found, problem = stream(found) if inspect.isgeneratorfunction(found) else found(), "returns a value"
    if _kind(found):
        return found
    problem = "needs arguments" if problem == "is" and callable(found) else f"{problem} of type {type(found).__name__}"
    raise UsageError(
        f"`{attribute}` {problem}. Name a pipeline, a loader, a dataset, or a function of no arguments that returns "
        f"one.\n{_offers(module, place)}"
    )


def _run_file(path: Path) -> types.ModuleType:
    """With no spec it can't be imported, so its code travels to the workers by value, as a script's does."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    module = sys.modules[_SCRIPT] = types.ModuleType(_SCRIPT)
    module.__file__ = str(path.absolute())
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def _import(name: str) -> types.ModuleType:
    missing = UsageError(f"there is no file or module {name!r}. Give train.py:NAME or package.module:NAME.")
    if not all(name.split(".")):
        raise missing
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _needs_no_arguments(value: Any) -> bool:
    try:
        inspect.signature(value).bind()
    except (TypeError, ValueError):
        return False
    return True


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing a framework that the user hasn't."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _kind(value: Any) -> str | None:
    kind = type(value)
    if isinstance(value, (Pipeline, Loader)):
        return "pipeline" if isinstance(value, Pipeline) else "loader"
    if _is_a(value, "torch.utils.data", "DataLoader"):
        return "DataLoader"
    if _is_a(value, "keras.utils", "PyDataset") or _is_a(value, "tf_keras.utils", "Sequence"):
        return "Keras dataset"
    if isinstance(value, (str, bytes, Mapping, Iterator, type)):
        return None
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
        return "iterable dataset" if _is_a(value, "torch.utils.data", "IterableDataset") else "dataset"
    return "iterable dataset" if hasattr(kind, "__iter__") else None


def _offers(module: types.ModuleType, place: str) -> str:
    rows = []
    for name, value in list(vars(module).items()):
        own_function = inspect.isfunction(value) and value.__module__ == module.__name__
        kind = "function" if own_function and _needs_no_arguments(value) else _kind(value)
        # Settings, weights and models can be indexed too, but are hardly what was meant.
        unlikely = type(value).__module__ in ("builtins", "numpy", "torch") or callable(value)
        if kind and (own_function or not unlikely) and not name.startswith("_") and name != "main":
            rows.append(f"\n  {place}:{name}  ({kind})")
    hint = "For one that main() or the __main__ block builds, add a function of no arguments that returns it."
    return f"{place} offers{':' + ''.join(rows) if rows else ' no pipeline, loader or dataset.'}\n{hint}"


def _target_of(value: Any) -> Target:
    match _kind(value):
        case "pipeline":
            return Target(value)
        case "loader":
            return _of_loader(value)
        case "DataLoader":
            from feedline.cli.torch_loaders import pipeline_of

            pipeline = pipeline_of(value, _iterated(value.dataset))
            return Target(pipeline, value.num_workers, timeout=value.timeout or Target.timeout, remark=_AS_PIPELINE)
        case "Keras dataset":
            from feedline.keras import batches, dataset

            wrapped = value if isinstance(value, batches.Batches) else dataset(value, seed=0)
            return _of_loader(wrapped.reader, gives_batches=True)
        case "dataset":
            return Target(source(value))
    return Target(_iterated(value))


def _iterated(dataset: Any) -> Pipeline:
    def read() -> Any:
        return iter(dataset)

    read.__name__ = type(dataset).__name__  # by which the report names the stage
    return stream(read)


def _of_loader(loader: Loader, gives_batches: bool = False) -> Target:
    engine = loader._engine
    options: dict[str, Any] = {
        "max_errors": loader._max_errors,
        "frozen": loader._frozen,
        "prefetch_bytes": engine._budget,
    }
    options["setup"] = loader._setup
    return Target(loader.pipeline, engine._workers, loader.seed, engine._timeout, options, gives_batches)
