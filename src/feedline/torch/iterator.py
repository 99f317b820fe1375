"""What `iter(loader)` gives. As in torch, a loader with persistent workers has one, which each `iter()` resets.

A pass has two steps. *Opening* it, in `iter()`, does all that torch does there: it draws the seed, opens the sampler
and gives the dataset to the workers. *Beginning* it, at the first `next()`, uses up the epoch or the loaded state. The
batches then come from a `Pass` over a dataset, or from the `fl.Loader` over a pipeline, and are pinned if need be.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from torch.utils import data

from feedline.errors import UsageError
from feedline.lookahead import Lookahead
from feedline.torch import advice, devices, fit_loop, format_1, pipelines, resuming, stock
from feedline.torch.checkpoint import BETWEEN, PassRecord, SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.conversion import as_tensors
from feedline.torch.fetching import FetchSpec
from feedline.torch.inline import InlineBatches
from feedline.torch.messages import PassStart
from feedline.torch.parallel import NOTICE, ParallelBatches
from feedline.torch.passes import BatchSource, Pass
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import WorkerRecord
from feedline.torch.runtime import Runtime, WorkerLease
from feedline.torch.worker import WorkerSetup


class _Source(NamedTuple):
    batches: Iterator[Any]
    reached: Callable[[], SavePoint]  # the place after the latest of them. The loader keeps it, so it holds no workers.


class LoaderIterator:
    """Meets the sampler, the random generators and the dataset when it is made, as torch's does.

    Frameworks make iterators that they never use, so only the first `next` uses up an epoch or a loaded state.
    """

    def __init__(self, loader: data.DataLoader[object], runtime: Runtime) -> None:
        self.torch_iterator: stock.TorchIterator | None = None  # kept from pass to pass by persistent workers
        self._runtime, self._checkpointer = runtime, runtime.checkpointer
        self._persists = loader.persistent_workers and loader.num_workers > 0
        self._weak_loader = weakref.ref(loader)
        self._lease: WorkerLease | None = None
        self._parallel: ParallelBatches | None = None
        self._opening: Opening | None = None
        self._pass: Pass | None = None  # over a dataset
        self._source: _Source | None = None
        self._pinned: Callable[[], SavePoint] | None = None  # the user's place, which is behind that of the pinning
        self._dismiss_pipeline: Callable[[], object] = tuple
        self._reset(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of what holds it, such as a trainer that a `collate_fn` leads to, has no pass under way."""
        return type(None), ()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        loader = self._weak_loader()
        return len(self.torch_iterator.sampler if loader is None and self.torch_iterator else loader)  # type: ignore[arg-type]

    def _reset(self, loader: data.DataLoader[object], first_iter: bool = False) -> None:
        """Open a pass. torch calls this, by this name, for each later pass of persistent workers."""
        self._loader: data.DataLoader[object] | None = loader
        self._has_begun = self._is_held_back = False
        try:
            self._open(loader)
        except Exception as error:
            advice.reword(error)
            raise

    def _open(self, loader: data.DataLoader[object]) -> None:
        checkpointer = self._checkpointer
        self._runtime.expect_open()
        self._source = self._opening = self._pass = None
        fit_loop.load_forgotten_states(loader, checkpointer)
        self._loads = checkpointer.loads
        if not fit_loop.wants_batches(loader, checkpointer):
            return
        take = functools.partial(self._take_dataset, loader)
        if (left := checkpointer.reopen_left_pass(loader, take)) is not None:
            # The saved run's persistent workers were some batches ahead when its pass was broken off. So must these be.
            self._start(loader, left, None)
            self._pinned = None
            checkpointer.rest_at(left.torch_iterator, self.workers_at_rest())
        rested = None if checkpointer.just_loaded else self.workers_at_rest()
        opening = self._opening = checkpointer.open(loader, self.torch_iterator, take)
        self.torch_iterator, self._pinned = opening.torch_iterator, None
        if rested:  # a state from before the first `next` must hold where the last pass has left the workers
            checkpointer.stand_at(checkpointer.reached()._replace(workers=rested))
        if not isinstance(loader.dataset, PipelineDataset):
            batches = self._start(loader, opening, rested)
            assert self._lease is not None
            lag = int(opening.torch_iterator.pins and self._parallel is not None)
            self._pass = Pass(batches, opening, self._lease.engine, self._runtime.options(loader), lag)

    def workers_at_rest(self) -> list[WorkerRecord] | None:
        """Persistent workers, as they will be when the next pass opens."""
        if self._parallel is None or not (self._parallel.is_open and self._persists):
            return None
        return self._parallel.rest(self._pinned() if self._pinned else BETWEEN)

    def _take_dataset(
        self,
        loader: data.DataLoader[object],
        torch_iterator: stock.TorchIterator,
        pass_record: PassRecord,
        start: SavePoint,
    ) -> None:
        """Give the dataset, as it is now, to new workers, unless persistent ones have it."""
        has_workers = self._parallel is not None and self._parallel.can_go_on and not self._checkpointer.just_loaded
        if has_workers or isinstance(loader.dataset, PipelineDataset):
            return
        self._shutdown_workers()
        workers = resuming.workers_for(loader, start)
        lease = self._lease = self._runtime.take_lease(self, loader, workers)
        if workers:
            dataset, init = torch_iterator.dataset_and_init(loader, has_workers=True)
            setup = WorkerSetup(dataset, workers, torch_iterator.base_seed, init, stock.added_collators())
            if pass_record.is_of_format_1:
                setup = format_1.setup_for(setup, pass_record, torch_iterator)
            persists = self._persists and workers == loader.num_workers and not pass_record.is_of_format_1
            self._parallel = ParallelBatches(
                lease.engine, self._spec(loader, dataset), setup, persists, self._runtime.sizer
            )

    def _spec(self, loader: data.DataLoader[object], dataset: Any) -> FetchSpec:
        return FetchSpec.of(loader, dataset, self._runtime.options(loader))

    def _start(
        self, loader: data.DataLoader[object], opening: Opening, rested: list[WorkerRecord] | None
    ) -> BatchSource:
        """`rested` is where the last pass has left persistent workers."""
        checkpointer, lease = self._checkpointer, self._lease
        assert lease is not None
        if self._parallel is not None:
            start, depth = PassStart(opening.torch_iterator.pipe_seed), loader.prefetch_factor or 2
            beginning = resuming.beginning_of(opening, lease.workers, rested, self._runtime.duplicates)
            self._parallel.open(beginning, opening.keys, start, depth)
            return self._parallel
        spec = self._spec(loader, opening.torch_iterator.dataset_and_init(loader, has_workers=False)[0])
        inline = InlineBatches(lease.engine, spec, opening, checkpointer.local_state(loader), checkpointer.saves)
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
        checkpointer = self._checkpointer
        if not self._has_begun:
            self._begin()
        if self._source is None:
            raise StopIteration
        if self._loads != checkpointer.loads:
            raise UsageError("a state was loaded during this pass: iterate over the loader anew")
        if self._is_held_back:
            checkpointer.earlier = checkpointer.reached_by_reading_ahead()
        batches, checkpointer.reached = self._source
        return next(batches)

    def _begin(self) -> None:
        loader, checkpointer = self._loader, self._checkpointer
        assert loader is not None
        fit_loop.load_forgotten_states(loader, checkpointer)
        if self._loads != checkpointer.loads:
            self._open(loader)
            loader._iterator = self if self._persists else None  # type: ignore[assignment]
        if self._opening is not None:
            self._source = self._first_source(loader, self._opening)
        self._is_held_back = checkpointer.saves and fit_loop.training_on(loader) is not None
        self._has_begun = True
        if self._persists:  # the loader holds this, and dropping the loader must end the workers at once
            self._loader = None

    def _first_source(self, loader: data.DataLoader[object], opening: Opening) -> _Source:
        self._checkpointer.begin(loader, opening)
        if self._pass is None:
            source = self._read_pipeline(loader, opening)
        else:
            self._pass.counter.begin(opening.pass_record.number, self._runtime.length_for_bar(loader))
            self._runtime.errors = self._pass.counter.errors.copy
            source = _Source(self._pass, self._pass.reached)
        if not opening.torch_iterator.pins:
            return source
        if self._lease is None or not self._lease.workers:
            return source._replace(batches=map(devices.pin, source.batches))
        pinned = Lookahead(source.batches, devices.pinner(), 1, source.reached)
        self._pinned = pinned.received
        return _Source(pinned, pinned.received)

    def _read_pipeline(self, loader: data.DataLoader[object], opening: Opening) -> _Source:
        lease = self._lease = self._runtime.take_lease(self, loader, loader.num_workers)
        dataset: Any = loader.dataset
        pass_record, epoch = opening.pass_record, dataset.epoch
        inner = pipelines.set_up(loader, dataset, opening.torch_iterator, opening.start.pipeline, lease.loader_for)
        batches = iter(inner)
        if pipelines.own_collate_fn(loader) is None and self._runtime.options(loader).observer is None:
            batches = map(as_tensors, batches)
        self._runtime.errors = lambda: inner.errors
        if lease.workers and not self._persists:
            self._dismiss_pipeline = weakref.finalize(self, inner.engine.dismiss_workers, NOTICE)

        def reached() -> SavePoint:
            state = inner.state_dict()
            return SavePoint(pass_record, state["position"], state) if state["epoch"] == epoch else BETWEEN

        return _Source(batches, reached)

    def _shutdown_workers(self) -> None:
        """By torch's name for it, which scripts call."""
        if self._parallel is not None:
            self._parallel.close()
        self._dismiss_pipeline()
        if self._lease is not None:
            self._lease.release(self)
        self._parallel = self._lease = None
