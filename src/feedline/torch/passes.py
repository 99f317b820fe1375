"""One pass over a DataLoader, and the workers that its passes take turns on."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch.utils import data

from feedline.engine.consumer import Consumer
from feedline.engine.engine import Engine, Prepared
from feedline.engine.loader import Loader
from feedline.errors import UsageError
from feedline.lookahead import Lookahead
from feedline.pipeline.seeds import derive
from feedline.torch import devices, pipelines, plans, stock
from feedline.torch.conversion import as_tensors
from feedline.torch.indexed import Turns
from feedline.torch.iterable import without_duplicates
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.sampling import Keys
from feedline.torch.worker import unchanged

_DEFAULT_TIMEOUT = 300


class Station:
    """Workers for one pass at a time."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.settings = workers, timeout
        self.engine = Engine(workers, timeout)
        self.loader: Loader | None = None  # for a pipeline
        self.prepared: Prepared | None = None
        self.prepared_for: stock.Draws | None = None  # persistent workers keep their snapshot as long as their draws
        self.user: Callable[[], Batches | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return (user := self.user()) is None or user.exhausted

    def close(self) -> None:
        self.engine.close()
        if self.loader is not None:
            self.loader.close()
        self.prepared = None


class Stations:
    """torch lets a script read several passes of a loader at once. Each then has workers of its own."""

    def __init__(self) -> None:
        self.passes, self.turns = 0, Turns()
        self._all: list[Station] = []
        self._closed = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stations, ()

    def take(self, user: "Batches", workers: int, timeout: float) -> Station:
        with self._lock:
            if self._closed:
                raise UsageError("this loader is closed: make a new one")
            free = [station for station in self._all if station.is_free]
            chosen = next((station for station in free if station.settings == (workers, timeout)), None)
            chosen = chosen or Station(workers, timeout)
            chosen.user = weakref.ref(user)
            self._all = [chosen, *(station for station in self._all if station not in free)]  # the rest are dropped
            return chosen

    def drop_idle(self) -> None:
        with self._lock:
            self._all = [station for station in self._all if not station.is_free]

    def close(self) -> None:
        self._closed = True
        for station in list(self._all):
            station.close()


class Batches:
    """Meets the sampler and the random generators when it is made, as torch's does, and the dataset at `next`."""

    def __init__(self, loader: data.DataLoader[Any], draws: stock.Draws, stations: Stations) -> None:
        self._loader, self._draws, self._stations = loader, draws, stations
        keys, lead = draws.open_sampler(loader), loader.num_workers * max(1, loader.prefetch_factor or 0)
        self._keys = None if isinstance(loader.dataset, data.IterableDataset) else Keys(draws.sampler, keys, lead)
        self._batches: Iterator[Any] | None = None
        self._nudge: Callable[[], None] = lambda: None
        self.exhausted = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        if self._keys is not None and self._keys.advance():
            self._nudge()
        try:
            return next(self._batches)
        except StopIteration:
            self.exhausted, self._batches = True, iter(())
            raise

    def _begin(self) -> Iterator[Any]:
        loader = self._loader
        station = self._stations.take(self, loader.num_workers, loader.timeout or _DEFAULT_TIMEOUT)
        if isinstance(loader.dataset, PipelineDataset):
            batches = self._begin_pipeline(station, loader.dataset)
        else:
            batches = self._begin_dataset(station)
        if not self._draws.pins:
            return batches
        return Lookahead(batches, devices.pinner(), 1) if loader.num_workers else map(devices.pin, batches)

    def _begin_dataset(self, station: Station) -> Iterator[Any]:
        loader, draws, engine = self._loader, self._draws, station.engine
        prepared = station.prepared
        if prepared is None or station.prepared_for is not draws or not engine.is_current(prepared):
            prepared = engine.prepare(plans.plan_for(loader, draws))
        frozen = loader.persistent_workers and not plans.hears_of_epochs(loader.dataset)
        station.prepared, station.prepared_for = (prepared, draws) if frozen else (None, None)
        engine.end_passes()
        # The rank, because a script often gives every process of its job the same seed.
        key = derive(draws.base_seed, draws.rank, draws.count_pass())
        current = engine.begin(prepared, key, self._stations.passes)
        self._stations.passes += 1
        results: Iterator[Any] = Consumer(prepared.host, current, 0)
        if self._keys is None:
            results = without_duplicates(results)
        else:
            step: Any = prepared.plan.program.segments[0].step
            results = self._stations.turns.watch(step, results, loader.in_order)
            self._keys.attach(current.feed)
            self._nudge = prepared.host.nudge
            self._nudge()
        return map(plans.collation_of(loader)[1], results)

    def _begin_pipeline(self, station: Station, dataset: PipelineDataset) -> Iterator[Any]:
        loader, draws = self._loader, self._draws
        pipelines.warn_if_unsharded(dataset, draws.world)
        if dataset.seed is None:
            dataset.seed = draws.base_seed
        pipeline = pipelines.pipeline_of(loader, dataset, draws)
        if station.loader is None:
            workers, timeout = station.settings
            frozen = loader.persistent_workers
            station.loader = Loader(pipeline, workers=workers, seed=dataset.seed, timeout=timeout, frozen=frozen)
        station.loader.pipeline = pipeline
        station.loader.set_epoch(dataset.epoch)
        dataset.epoch += 1
        return map(as_tensors if pipelines.is_collated_by_default(loader) else unchanged, station.loader)
