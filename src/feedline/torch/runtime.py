"""What feedline keeps for one DataLoader: its checkpointer, its workers, and what it has learnt of the dataset.

It lives apart from the loader, since `install()` must attach it to torch's own class, and a copy of a loader must not
share it. torch lets a script read several passes at once, so each iterator takes a `WorkerLease` of its own.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils import data

from feedline.data.failures import Failure
from feedline.engine import Engine, FreshWorkers, InnerLoader, Pipeline, Workers
from feedline.errors import UsageError
from feedline.torch import stock
from feedline.torch.advice import WORDING
from feedline.torch.checkpointer import Checkpointer
from feedline.torch.duplicates import DuplicateWatch
from feedline.torch.options import Options
from feedline.torch.parallel import TaskSizer

DEFAULT_TIMEOUT = 300


class _Settings(NamedTuple):
    workers: int
    forks: bool
    timeout: float
    options: Options


class WorkerLease:
    """Runs one pass at a time, and adds up their statistics."""

    def __init__(self, settings: _Settings) -> None:
        self.settings, self.workers = settings, settings.workers
        self.user: Callable[[], object | None] = lambda: None
        self._workers: Workers = FreshWorkers(self.workers, settings.forks, sees_gpus=True) if self.workers else 0
        self._engine: Engine | None = None
        self._loader: InnerLoader | None = None

    @property
    def engine(self) -> Engine:
        """That of the pipeline's loader, or else one for a dataset."""
        if self._loader is not None:
            return self._loader.engine
        if self._engine is None:
            options = self.settings.options
            self._engine = Engine(self._workers, self.settings.timeout, progress=options.progress, wording=WORDING)
            if options.trace is not None:
                self._engine.trace(options.trace)
        return self._engine

    def loader_for(self, pipeline: Pipeline, seed: int, frozen: bool) -> InnerLoader:
        if self._loader is None or self._loader.seed != seed:
            options: dict[str, Any] = self.settings.options._asdict()
            options |= {"timeout": self.settings.timeout, "frozen": frozen}
            self._loader = InnerLoader(pipeline, workers=self._workers, seed=seed, wording=WORDING, **options)
        self._loader.pipeline = pipeline
        return self._loader

    def release(self, user: object) -> None:
        if self.user() is user:
            self.user = lambda: None

    def close(self) -> None:
        for part in (self._engine, self._loader):
            if part is not None:
                part.close()


class Runtime:
    """`options` gives a loader's. Only one that `saves` can be asked for a state, so the others don't track it."""

    def __init__(self, options: Callable[[Any], Options], saves: bool) -> None:
        self.options = options
        self.checkpointer, self.sizer, self.duplicates = Checkpointer(saves), TaskSizer(), DuplicateWatch()
        self.errors: Callable[[], list[Failure]] = list  # the samples that the latest pass has skipped
        self._leases: list[WorkerLease] = []
        self._is_closed = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader has workers of its own, and is at the start of a pass."""
        return type(None), ()

    def expect_open(self) -> None:
        if self._is_closed:
            raise UsageError("this loader is closed: make a new one")

    def take_lease(self, user: object, loader: data.DataLoader[object], workers: int) -> WorkerLease:
        """torch lets a script read several passes of a loader at once. Each then has workers of its own."""
        settings = _Settings(workers, stock.would_fork(loader), loader.timeout or DEFAULT_TIMEOUT, self.options(loader))
        with self._lock:
            self.expect_open()
            free = [lease for lease in self._leases if lease.user() in (None, user)]
            chosen = next((lease for lease in free if lease.settings == settings), None) or WorkerLease(settings)
            chosen.user = weakref.ref(user)
            self._leases = [chosen, *(lease for lease in self._leases if lease not in free)]
            return chosen

    def length_for_bar(self, loader: data.DataLoader[object]) -> int | None:
        try:
            return len(loader) if self.options(loader).progress else None
        except TypeError:
            return None

    @property
    def engine(self) -> Engine:
        """Of the latest pass, and the earlier ones that had its settings."""
        return self._leases[0].engine if self._leases else Engine(0)

    def close(self) -> None:
        self._is_closed = True
        for lease in list(self._leases):
            lease.close()
