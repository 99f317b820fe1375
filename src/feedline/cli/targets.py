"""Finds the object that the command line names, and makes loaders for it.

A `Target` hides from the commands what kind of object that was. A torch `DataLoader` runs as a copy of itself on
`feedline.torch`'s iterator. Everything else is, or becomes, a pipeline with the options of an `fl.Loader`.
"""

import importlib
import inspect
import math
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import feedline as fl
from feedline.engine import Engine, InnerLoader, Loader, Observer, Pipeline, PlanFacts, Workers, options_of
from feedline.errors import UsageError
from feedline.order import ranks

_SCRIPT = "__feedline_script__"  # neither "__main__", nor the name of anything that a worker could import
_TIMEOUT = 300


class TargetLoader(Protocol):
    """A loader over a target."""

    @property
    def engine(self) -> Engine: ...

    def __iter__(self) -> Iterator[Any]: ...

    def first_epoch(self) -> Iterator[Any]: ...

    def facts(self) -> PlanFacts: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Target:
    """A pipeline, and how its owner runs it."""

    source: Any
    workers: Workers = "auto"
    timeout: float = _TIMEOUT
    options: dict[str, Any] = field(default_factory=dict)  # the others of `Loader`
    gives_batches: bool = False  # its source does

    def __str__(self) -> str:
        return repr(self.source)

    @property
    def processes(self) -> Workers:
        """Its own workers if they are processes, which alone survive a crash."""
        return "auto" if is_in_process(self.workers) else self.workers

    def what_travels(self) -> object | None:
        """The user's objects, if its own workers get them as a pickle."""
        return None if is_in_process(self.workers) or isinstance(self.workers, fl.Forked) else self.source

    def loader(
        self, workers: Workers, timeout: float, trace: str | None = None, observer: Observer[Any] | None = None
    ) -> TargetLoader:
        options = {"seed": 0, **self.options, "workers": workers, "timeout": timeout, "trace": trace}
        if observer is not None:
            options["frozen"] = False  # a second pass takes a new snapshot, as the next run of the program would
        return InnerLoader(self.source, observer=observer, **options)


class _TorchTarget(Target):
    """A DataLoader."""

    def __str__(self) -> str:
        dataset = self.source.dataset
        return f"DataLoader({repr(dataset.pipeline) if _is_pipelines(dataset) else type(dataset).__name__})"

    @property
    def processes(self) -> Workers:
        dataset = self.source.dataset
        is_read_by_each = _kind(dataset) == "iterable dataset" and not _is_pipelines(dataset)
        return self.workers or (1 if is_read_by_each else "auto")

    def what_travels(self) -> object | None:
        from feedline.torch.variants import what_travels

        return what_travels(self.source) if self.workers else None

    def loader(
        self, workers: Workers, timeout: float, trace: str | None = None, observer: Observer[Any] | None = None
    ) -> TargetLoader:
        from feedline.torch.variants import Variant

        assert isinstance(workers, int | str)
        return Variant(self.source, workers, timeout, trace, observer)


def _is_pipelines(dataset: object) -> bool:
    return _is_a(dataset, "feedline.torch.pipelines", "PipelineDataset")


def is_in_process(workers: Workers) -> bool:
    return workers == 0 or isinstance(workers, fl.Threads)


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
        found, problem = fl.stream(found) if inspect.isgeneratorfunction(found) else found(), "returns a value"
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
            return _TorchTarget(value, value.num_workers, value.timeout or _TIMEOUT)
        case "Keras dataset":
            from feedline.keras import batches, dataset

            wrapped = value if isinstance(value, batches.Batches) else dataset(value, seed=0)
            return _of_loader(wrapped.reader, gives_batches=True)
        case "dataset":
            return Target(fl.source(value))
    return Target(_iterated(value))


def _iterated(dataset: Any) -> Pipeline:
    def read() -> Any:
        return iter(dataset)

    read.__name__ = type(dataset).__name__  # by which the report names the stage
    return fl.stream(read)


def _of_loader(loader: Loader, gives_batches: bool = False) -> Target:
    options = options_of(loader)
    return Target(loader.pipeline, options["workers"], options["timeout"] or math.inf, options, gives_batches)
