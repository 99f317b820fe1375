"""The options that feedline adds to those of torch's DataLoader."""

import os
from typing import Any, NamedTuple

from feedline.engine import Observer, cpu_share


class Options(NamedTuple):
    """As the arguments of `DataLoader` and `install` that have these names."""

    max_errors: int = 0
    progress: bool = False
    trace: str | os.PathLike[str] | None = None
    observer: Observer[Any] | None = None  # only the commands give one


def worker_count(num_workers: int | str) -> Any:
    """For "auto", a worker for each of this process's cores. It stays fixed, since torch's draws depend on it."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    return cpu_share()
