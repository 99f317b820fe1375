"""The workers that a DataLoader's passes take turns on."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.utils import data

from feedline.engine.engine import Engine, Prepared
from feedline.engine.loader import Loader
from feedline.engine.stats import Stats
from feedline.errors import UsageError
from feedline.pipeline.description import Pipeline
from feedline.torch import plans, stock
from feedline.torch.indexed import Turns


class _User(Protocol):
    exhausted: bool


class Station:
    """Workers for one pass at a time."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.settings = workers, timeout
        self.engine = Engine(workers, timeout)
        self.loader: Loader | None = None  # for a pipeline
        self.prepared: Prepared | None = None
        self.prepared_for: stock.Draws | None = None  # persistent workers keep their snapshot as long as their draws
        self.user: Callable[[], _User | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return (user := self.user()) is None or user.exhausted

    def prepare(self, loader: data.DataLoader[Any], draws: stock.Draws) -> Prepared:
        """End the last pass, and take a snapshot of the dataset unless persistent workers have one."""
        prepared = self.prepared
        if prepared is None or self.prepared_for is not draws or not self.engine.is_current(prepared):
            prepared = self.engine.prepare(plans.plan_for(loader, draws))
        frozen = loader.persistent_workers and not plans.hears_of_epochs(loader.dataset)
        self.prepared, self.prepared_for = (prepared, draws) if frozen else (None, None)
        self.engine.end_passes()
        return prepared

    def loader_for(self, pipeline: Pipeline, seed: int, frozen: bool) -> Loader:
        if self.loader is None or self.loader.seed != seed:
            workers, timeout = self.settings
            self.loader = Loader(pipeline, workers=workers, seed=seed, timeout=timeout, frozen=frozen)
        self.loader.pipeline = pipeline
        return self.loader

    def close(self) -> None:
        self.engine.close()
        if self.loader is not None:
            self.loader.close()
        self.prepared = None


class Stations:
    """torch lets a script read several passes of a loader at once. Each then has workers of its own."""

    def __init__(self) -> None:
        self.turns = Turns()
        self._all: list[Station] = []
        self._closed = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stations, ()

    def take(self, user: _User, workers: int, timeout: float) -> Station:
        with self._lock:
            if self._closed:
                raise UsageError("this loader is closed: make a new one")
            free = [station for station in self._all if station.is_free]
            chosen = next((station for station in free if station.settings == (workers, timeout)), None)
            chosen = chosen or Station(workers, timeout)
            chosen.user = weakref.ref(user)
            self._all = [chosen, *(station for station in self._all if station not in free)]  # the rest are dropped
            return chosen

    def stats(self) -> Stats:
        """Of the workers of the latest pass."""
        station = self._all[0] if self._all else Station(0, 1)
        return (station.engine if station.loader is None else station.loader).stats()

    def drop_idle(self) -> None:
        with self._lock:
            self._all = [station for station in self._all if not station.is_free]

    def close(self) -> None:
        self._closed = True
        for station in list(self._all):
            station.close()
