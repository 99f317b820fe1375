"""One pass over a DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from torch.utils import data

from feedline.engine.ledger import Receipt
from feedline.errors import CheckpointError, UsageError
from feedline.lookahead import Lookahead
from feedline.pipeline.bookmarks import Bookmark
from feedline.pipeline.seeds import derive
from feedline.torch import devices, fit_loop, pipelines, plans
from feedline.torch.checkpoint import BETWEEN, Mark
from feedline.torch.conversion import as_tensors
from feedline.torch.iterable import Distinct, Made
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.progress import Opening, Progress
from feedline.torch.stations import Station, Stations
from feedline.torch.worker import unchanged

# Batches, and what gives the place after the latest of them. The loader keeps that, so it must not keep the pass alive.
Source = tuple[Iterator[Any], Callable[[], Mark]]

_DEFAULT_TIMEOUT = 300


class Batches:
    """Meets the sampler and the random generators when it is made, as torch's does, and the dataset at `next`."""

    def __init__(self, loader: data.DataLoader[Any], stations: Stations, progress: Progress) -> None:
        self._loader, self._stations, self._progress = loader, stations, progress
        self._source: Source | None = None
        self.exhausted = self._held_back = False
        self._open()

    def _open(self) -> None:
        loader, progress = self._loader, self._progress
        fit_loop.load_forgotten_states(loader)
        self._opening = progress.open(loader) if fit_loop.wants_batches(loader, progress) else None
        self._loads = progress.loads

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress = self._progress
        if self._source is None and not self.exhausted:
            fit_loop.load_forgotten_states(self._loader)
            if self._loads != progress.loads:
                self._open()
            self._source = self._opening and self._begin(self._opening)
            self._held_back = fit_loop.training_on(self._loader) is not None
        if self._source is None or self._opening is None:
            raise StopIteration
        if self._loads != progress.loads:
            raise UsageError("a state was loaded during this pass: iterate over the loader anew")
        if self._opening.keys is not None:
            self._opening.keys.advance()
        if self._held_back:
            progress.earlier = progress.reached()
        batches, progress.reached = self._source
        try:
            return next(batches)
        except StopIteration:
            self.exhausted, self._source, self._opening = True, None, None
            raise

    def _begin(self, opening: Opening) -> Source:
        loader = self._loader
        station = self._stations.take(self, loader.num_workers, loader.timeout or _DEFAULT_TIMEOUT)
        number = self._progress.begin(loader, opening)
        if isinstance(loader.dataset, PipelineDataset):
            batches, reached = _read_pipeline(loader, loader.dataset, station, opening)
        else:
            batches, reached = self._read_dataset(station, opening, number)
        if not opening.draws.pins:
            return batches, reached
        if not loader.num_workers:
            return map(devices.pin, batches), reached
        pinned = Lookahead(batches, devices.pinner(), 1, reached)
        return pinned, pinned.received

    def _read_dataset(self, station: Station, opening: Opening, number: int) -> Source:
        loader, (draws, keys, course, start) = self._loader, opening
        prepared = station.prepare(loader, draws)
        # The rank, because a script often gives every process of its job the same seed.
        key = derive(draws.base_seed, draws.rank, number - (draws.since or 0) + 1)
        consumer = station.engine.begin(prepared, key, number, start=Bookmark(0 if keys is None else start.position))
        results: Iterator[Any] = consumer
        receipt = counted = consumer.receipt
        if keys is None:
            counted = Receipt(start.position)
            results = Distinct(results, counted, _watch_split(opening, loader.num_workers))
        else:
            if loader.num_workers:
                step: Any = prepared.plan.program.segments[0].step
                results = self._stations.turns.watch(step, results, loader.in_order)
            keys.attach(consumer.feed, prepared.host.nudge)
        batches = map(plans.collation_of(loader)[1], results)
        return batches, lambda: BETWEEN if receipt.ended else Mark(course, counted.position)


def _watch_split(opening: Opening, workers: int) -> Callable[[Made], None]:
    """An iterable dataset that is split among the workers can be resumed only on as many."""
    course, (old, position, _) = opening.course, opening.start
    course.split = old is not None and old.split
    changed = position and max(1, course.workers) != max(1, workers)

    def hear(made: Made) -> None:
        course.split |= made.told
        if course.split and changed:
            raise CheckpointError(
                f"the state is from the middle of an epoch with num_workers={course.workers}, and this iterable "
                "dataset's order may depend on that number. Resume with the same, or from the end of an epoch."
            )

    return hear


def _read_pipeline(
    loader: data.DataLoader[Any], dataset: PipelineDataset, station: Station, opening: Opening
) -> Source:
    draws, _, course, start = opening
    pipelines.warn_if_unsharded(dataset, draws.world)
    if dataset.seed is None:
        dataset.seed = pipelines.choose_seed(loader, dataset, draws)
    pipeline = pipelines.pipeline_of(loader, dataset, draws.base_seed)
    inner = station.loader_for(pipeline, dataset.seed, loader.persistent_workers)
    if start.pipeline is not None:
        inner.load_state_dict(start.pipeline)
    epoch = dataset.epoch
    inner.set_epoch(epoch)
    dataset.epoch += 1

    def reached() -> Mark:
        state = inner.state_dict()
        return Mark(course, state["position"], state) if state["epoch"] == epoch else BETWEEN

    return map(as_tensors if pipelines.own_collate_fn(loader) is None else unchanged, inner), reached
