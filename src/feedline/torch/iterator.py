"""What `iter(loader)` gives. As in torch, a loader with persistent workers has one, which each `iter()` resets."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from torch.utils import data

from feedline.errors import UsageError
from feedline.lookahead import Lookahead
from feedline.torch import advice, devices, fit_loop, format_1, pipelines, resuming, stock
from feedline.torch.checkpoint import BETWEEN, Course, Mark
from feedline.torch.dealing import NOTICE, Dealer
from feedline.torch.fetching import Recipe
from feedline.torch.inline import Inline
from feedline.torch.orders import Start
from feedline.torch.passes import Maker, Pass
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.progress import Opening
from feedline.torch.replay import Record
from feedline.torch.runtime import Runtime, Station
from feedline.torch.worker import Identity


class _Source(NamedTuple):
    batches: Iterator[Any]
    reached: Callable[[], Mark]  # the place after the latest of them. The loader keeps it, so it holds no workers.


class Batches:
    """Meets the sampler, the random generators and the dataset when it is made, as torch's does.

    Frameworks make iterators that they never use, so only the first `next` uses up an epoch or a loaded state.
    """

    def __init__(self, loader: data.DataLoader[Any], runtime: Runtime) -> None:
        self.draws: stock.Draws | None = None  # kept from pass to pass by persistent workers
        self._runtime, self._progress = runtime, runtime.progress
        self._persists = loader.persistent_workers and loader.num_workers > 0
        self._weak_loader = weakref.ref(loader)
        self._station: Station | None = None
        self._dealer: Dealer | None = None
        self._opening: Opening | None = None
        self._pass: Pass | None = None  # over a dataset
        self._source: _Source | None = None
        self._pinned: Callable[[], Mark] | None = None  # the user's place, which is behind that of the pinning
        self._dismiss_pipeline: Callable[[], object] = tuple
        self._reset(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of what holds it, such as a trainer that a `collate_fn` leads to, has no pass under way."""
        return type(None), ()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        loader = self._weak_loader()
        return len(self.draws.sampler if loader is None and self.draws else loader)  # type: ignore[arg-type]

    def _reset(self, loader: data.DataLoader[Any], first_iter: bool = False) -> None:
        """Open a pass. torch calls this, by this name, for each later pass of persistent workers."""
        self._loader: data.DataLoader[Any] | None = loader
        self._has_begun = self._is_held_back = False
        try:
            self._open(loader)
        except Exception as error:
            advice.reword(error)
            raise

    def _open(self, loader: data.DataLoader[Any]) -> None:
        progress = self._progress
        self._runtime.expect_open()
        self._source = self._opening = self._pass = None
        fit_loop.load_forgotten_states(loader, progress)
        self._loads = progress.loads
        if not fit_loop.wants_batches(loader, progress):
            return
        take = functools.partial(self._take_dataset, loader)
        if (left := progress.reopen_left_pass(loader, take)) is not None:
            # The saved run's persistent workers were some batches ahead when its pass was broken off. So must these be.
            self._start(loader, left, None)
            self._pinned = None
            progress.rest_at(left.draws, self.workers_at_rest())
        rested = None if progress.just_loaded else self.workers_at_rest()
        opening = self._opening = progress.open(loader, self.draws, take)
        self.draws, self._pinned = opening.draws, None
        if not isinstance(loader.dataset, PipelineDataset):
            maker = self._start(loader, opening, rested)
            assert self._station is not None
            lag = int(opening.draws.pins and self._dealer is not None)
            self._pass = Pass(maker, opening, self._station.engine, self._runtime.options(loader).max_errors, lag)

    def workers_at_rest(self) -> list[Record] | None:
        """Persistent workers, as they will be when the next pass opens."""
        if self._dealer is None or not (self._dealer.is_open and self._persists):
            return None
        return self._dealer.rest(self._pinned() if self._pinned else BETWEEN)

    def _take_dataset(self, loader: data.DataLoader[Any], draws: stock.Draws, course: Course, start: Mark) -> None:
        """Give the dataset, as it is now, to new workers, unless persistent ones have it."""
        has_workers = self._dealer is not None and self._dealer.can_go_on and not self._progress.just_loaded
        if has_workers or isinstance(loader.dataset, PipelineDataset):
            return
        self._shutdown_workers()
        workers = resuming.workers_for(loader, start)
        station = self._station = self._runtime.take_station(self, loader, workers)
        if workers:
            dataset, init = draws.dataset_and_init(loader, has_workers=True)
            identity = Identity(dataset, workers, draws.base_seed, init, stock.added_collators())
            if course.is_of_format_1:
                identity = format_1.identity_for(identity, course, draws)
            persists = self._persists and workers == loader.num_workers and not course.is_of_format_1
            self._dealer = Dealer(station.engine, self._recipe(loader, dataset), identity, persists, self._runtime.pace)

    def _recipe(self, loader: data.DataLoader[Any], dataset: Any) -> Recipe:
        return Recipe.of(loader, dataset, skips=self._runtime.options(loader).max_errors > 0)

    def _start(self, loader: data.DataLoader[Any], opening: Opening, rested: list[Record] | None) -> Maker:
        """`rested` is where the last pass has left persistent workers."""
        progress, station = self._progress, self._station
        assert station is not None
        if self._dealer is not None:
            start, depth = Start(opening.draws.pipe_seed), loader.prefetch_factor or 2
            beginning = resuming.beginning_of(opening, station.workers, rested, self._runtime.repeats)
            self._dealer.open(beginning, opening.keys, start, depth)
            return self._dealer
        recipe = self._recipe(loader, opening.draws.dataset_and_init(loader, has_workers=False)[0])
        inline = Inline(
            station.engine, recipe, progress.own_state(loader), opening, progress.generators_of_batches(loader)
        )
        inline.open(opening.start)
        return inline

    def __next__(self) -> Any:
        try:
            return self._next()
        except StopIteration:
            self._source = self._opening = self._pass = None
            if not self._persists:
                self._shutdown_workers()
            raise
        except Exception as error:
            advice.reword(error)
            raise

    def _next(self) -> Any:
        progress = self._progress
        if not self._has_begun:
            self._begin()
        if self._source is None:
            raise StopIteration
        if self._loads != progress.loads:
            raise UsageError("a state was loaded during this pass: iterate over the loader anew")
        if self._is_held_back:
            progress.earlier = progress.reached_by_reading_ahead()
        batches, progress.reached = self._source
        return next(batches)

    def _begin(self) -> None:
        loader, progress = self._loader, self._progress
        assert loader is not None
        fit_loop.load_forgotten_states(loader, progress)
        if self._loads != progress.loads:
            self._open(loader)
            loader._iterator = self if self._persists else None  # type: ignore[assignment]
        if self._opening is not None:
            self._source = self._first_source(loader, self._opening)
        self._is_held_back = progress.saves and fit_loop.training_on(loader) is not None
        self._has_begun = True
        if self._persists:  # the loader holds this, and dropping the loader must end the workers at once
            self._loader = None

    def _first_source(self, loader: data.DataLoader[Any], opening: Opening) -> _Source:
        self._progress.begin(loader, opening)
        if self._pass is None:
            source = self._read_pipeline(loader, opening)
        else:
            self._pass.begin(opening.course.number or 0, self._runtime.length_for_bar(loader))
            self._runtime.errors = self._pass.errors.copy
            source = _Source(self._pass, self._pass.reached)
        if not opening.draws.pins:
            return source
        if self._station is None or not self._station.workers:
            return source._replace(batches=map(devices.pin, source.batches))
        pinned = Lookahead(source.batches, devices.pinner(), 1, source.reached)
        self._pinned = pinned.received
        return _Source(pinned, pinned.received)

    def _read_pipeline(self, loader: data.DataLoader[Any], opening: Opening) -> _Source:
        station = self._station = self._runtime.take_station(self, loader, loader.num_workers)
        dataset: Any = loader.dataset
        course, epoch = opening.course, dataset.epoch
        inner, batches = pipelines.begin(loader, dataset, opening.draws, opening.start.pipeline, station.loader_for)
        self._runtime.errors = lambda: inner.errors
        if station.workers and not self._persists:
            self._dismiss_pipeline = weakref.finalize(self, inner.dismiss_workers, NOTICE)

        def reached() -> Mark:
            state = inner.state_dict()
            return Mark(course, state["position"], state) if state["epoch"] == epoch else BETWEEN

        return _Source(batches, reached)

    def _shutdown_workers(self) -> None:
        """By torch's name for it, which scripts call."""
        if self._dealer is not None:
            self._dealer.close()
        self._dismiss_pipeline()
        if self._station is not None:
            self._station.release(self)
        self._dealer = self._station = None
