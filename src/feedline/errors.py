"""The errors that feedline raises itself. An exception from the user's code keeps its own type."""

import importlib
import sys
from types import ModuleType
from typing import Any


class FeedlineError(RuntimeError):
    """Base of the library's own errors. A script written for torch catches a loader's failures as `RuntimeError`."""


class ShippingError(FeedlineError):
    """An object can't travel to a worker, or a result can't travel back."""


class _LostWorkerError(FeedlineError):
    stage: str | None = None  # with `sample`, where the worker was, if that is known
    sample: object = None
    how = stack = ""  # what became of the worker, and where in the user's code


class WorkerCrashError(_LostWorkerError):
    """A sample keeps killing its worker, or the reader of a stream died.

    Attributes:
        stage, sample: Where the worker was, or None if that is not known.
        how: What became of the worker.
        stack: Where it was in your code.
    """


class StallError(_LostWorkerError):
    """A sample made no progress for `timeout` seconds. It has the attributes of `WorkerCrashError`."""


class StructureError(FeedlineError):
    """Elements differ in structure or shape, from each other or from a spec."""


class DataError(FeedlineError):
    """The data is truncated, corrupt, empty, or not what was declared."""


class StoreError(FeedlineError, ConnectionError):
    """A remote store stayed out of reach, or refused a file in the middle of a pass. It is never a bad sample."""


class CheckpointError(FeedlineError):
    """A saved state doesn't belong to this loader."""


class UsageError(FeedlineError):
    """A loader was used after `close()`, or an iterator after a newer pass began."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install it with: pip install 'feedline[{extra}]'", name=error.name
        ) from error


def private(owner: object, name: str, package: str) -> Any:
    """An attribute that `package` doesn't promise. If a release lacks it, the error names that release."""
    try:
        return getattr(owner, name)
    except AttributeError:
        version = getattr(sys.modules.get(package), "__version__", "in this version")
        raise FeedlineError(
            f"feedline needs {package}'s `{name}`, which {package} {version} lacks. Upgrade feedline, or install a "
            f"release of {package} that its README lists as supported."
        ) from None
