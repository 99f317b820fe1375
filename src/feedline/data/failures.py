"""A sample that fails keeps its place in the order, so that its error surfaces there, or is skipped there.

An exception is caught right at the call of the user's code, and becomes a `Failure`, which knows the stage and the
sample. A `Failed` then travels in the element's place, through workers, sequential nodes and caches like any other
value. Later stages don't call their function on it. A batch takes in the failures of its samples, and is itself a
`Failed`, with the batch of the sound ones as its value. Only the consumer decides, by `max_errors`, to raise or to go
on.
"""

import enum
import reprlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.data.copying import copy_value
from feedline.errors import DataError
from feedline.shortages import explain

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxstring, _brief.maxother = 1024, 300, 300
brief = _brief.repr

# Each gives what to say after an error's traceback, or "". A clean worker adds one about state that it may lack.
EXPLAINERS: list[Callable[[BaseException], str]] = []


def place(stage: str, sample: Any) -> str:
    """Words for where something happened. A batch is known by the list of its samples."""
    if sample is NOTHING:
        return stage
    sample = _as_list(sample)
    return f"{stage}, on {'the batch of samples' if type(sample) is list else 'sample'} {brief(sample)}"


def _as_list(sample: Any) -> Any:
    return sample.tolist() if isinstance(sample, np.ndarray) else sample


@dataclass
class Failure:
    """One failed sample, as `Loader.errors` lists it."""

    stage: str
    sample: Any
    error: BaseException
    traceback: str = field(repr=False)
    skippable: bool = field(default=True, repr=False)

    @classmethod
    def of(cls, error: BaseException, stage: str, sample: Any, skippable: bool = True) -> "Failure":
        """The traceback is kept as text, since frames can't leave a worker."""
        text = "".join(traceback.format_exception(error)).rstrip()
        text += "".join(explainer(error) for explainer in EXPLAINERS)
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            # Raised as they are, these would pass for the end of the data or of the program.
            cause, error = error, RuntimeError(f"your code raised {error!r} in {place(stage, sample)}")
            error.__cause__ = cause
        return cls(stage, _as_list(sample), error, text, skippable)

    def surrender(self, *remarks: str) -> BaseException:
        """The error to raise. It will hold the catcher's frames, so it can't stay here, where the loader holds it."""
        for note in (f"raised in {place(self.stage, self.sample)}\n{self.traceback}", *remarks):
            if f"feedline: {note}" not in getattr(self.error, "__notes__", ()):  # as it is if Ctrl-C came just here
                self.error.add_note(f"feedline: {note}")
        explain(self.error)
        error, self.error = self.error, RuntimeError(f"{type(self.error).__qualname__} was raised already")
        return error


class Absent(enum.Enum):
    NOTHING = enum.auto()


NOTHING = Absent.NOTHING


@dataclass(slots=True)
class Failed:
    """Stands for a failed sample (`value` is NOTHING), or for a batch that lost some."""

    value: Any
    failures: list[Failure]

    def holding(self, result: Any) -> "Failed":
        """These failures, attached to what the next stage made of the value."""
        if type(result) is Failed:
            return Failed(result.value, self.failures + result.failures)
        return Failed(result, self.failures)

    def __deepcopy__(self, memo: object) -> "Failed":
        """The failures stay shared: an error may not survive a copy, and the user's code can't change it."""
        return Failed(copy_value(self.value), self.failures)


class Incomplete(DataError):
    """Raised by a source for an element that lacks a part. If the failure is skipped, `rest` takes its place."""

    rest: Any = NOTHING
