"""A case is a loader, and what it must give. Each kind of round generates cases of its own."""

import abc
import functools
import hashlib
import json
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import feedline as fl
from soak import stages
from tests.support import fingerprint

SHORT_TIMEOUT, LONG_TIMEOUT = 3, 300

State = dict[str, Any]


class Step(NamedTuple):
    digest: bytes | None  # None if a sample's error is raised here
    state: State | None  # afterwards, if the oracle can tell


class Epoch(NamedTuple):
    number: int
    state: State | None  # before
    steps: list[Step]


class Setting(NamedTuple):
    """What a round gives to each of its cases."""

    folder: Path
    is_alone: bool  # or other threads share the global generators with it
    timeout: float
    url: str  # at which the failing store serves the folder


@dataclass
class Case(abc.ABC):
    folder: Path = field(repr=False)
    options: dict[str, Any]  # of its loader
    epochs: int

    is_stream = False  # one that can't be replayed, so that the death of its reader ends the pass
    is_tuned = False  # it makes "auto" add and retire workers
    is_remote = False
    epochs_are_independent = True  # one comes out the same however far the last was read
    goes_on_after_ctrl_c = True  # with the same iterator. If not, the state from before it is loaded.

    @property
    def readers(self) -> Path:
        return self.folder / "readers"

    def write_files(self) -> None:  # noqa: B027
        """Those that it reads, if any."""

    @abc.abstractmethod
    def loader(self) -> Any:
        """A new one, at the start of the first epoch."""

    @abc.abstractmethod
    def expected(self) -> list[Epoch]:
        """It is called before any fault strikes."""


def loader_options(rng: random.Random, setting: Setting, workers: Any) -> dict[str, Any]:
    return {
        "workers": workers,
        "seed": rng.randrange(1000),
        "timeout": setting.timeout,
        "max_errors": rng.choice([0, 10**6]),
        "frozen": rng.random() < 0.3,
        "prefetch_bytes": rng.choice([None, None, 1, 1 << 12, 1 << 19]),
        "trace": setting.folder / "trace.json" if rng.random() < 0.15 else None,
        "setup": start_hook(setting),
    }


def start_hook(setting: Setting) -> Callable[..., None] | None:
    """Only under a short timeout are workers left stopped, and only those that have called this."""
    return functools.partial(stages.show_start, os.getpid()) if setting.timeout == SHORT_TIMEOUT else None


def any_workers(rng: random.Random) -> Any:
    return rng.choice([2, 2, 3, fl.Forked(2), fl.Forked(3), "auto", fl.Threads(2), 0])


def digest(batch: Any) -> bytes:
    hasher = hashlib.sha1(usedforsecurity=False)
    parts = [fingerprint(batch)]
    while parts:
        part = parts.pop()
        if isinstance(part, list | tuple):
            parts += [len(part), *part]
        elif hasattr(part, "numpy") and not isinstance(part, type):  # a tensor
            parts.append(fingerprint(part.numpy()))
        else:
            hasher.update(part if isinstance(part, bytes) else repr(part).encode())
    return hasher.digest()


def saved(loader: Any) -> State:
    state: State = json.loads(json.dumps(loader.state_dict()))
    return state


def epochs_of(loader: fl.Loader, count: int, check: Callable[[list[Any]], None] | None = None) -> list[Epoch]:
    """What this loader gives when nothing disturbs it. `check` is shown the batches of each epoch."""
    epochs = []
    for number in range(count):
        if number:  # or, after a pass that ended in an error, the state would be of that pass
            loader.set_epoch(number)
        batches: list[Any] = []
        epochs.append(Epoch(number, saved(loader), list(_steps(loader, batches))))
        if check is not None:
            check(batches)
    return epochs


def _steps(loader: fl.Loader, kept: list[Any]) -> Iterator[Step]:
    batches = iter(loader)
    while True:
        try:
            kept.append(next(batches))
            yield Step(digest(kept[-1]), saved(loader))
        except ZeroDivisionError:
            yield Step(None, saved(loader))
        except StopIteration:
            return
