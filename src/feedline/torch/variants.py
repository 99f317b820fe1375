"""Any DataLoader, stock or feedline's, as the commands run it: on feedline's own iterator, with other workers.

The user's loader is not changed. A `Variant` shares its dataset, samplers and `collate_fn`.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from feedline.engine import Engine, InnerLoader, Observer, PlanFacts
from feedline.torch import pipelines, sampler_states, stock
from feedline.torch.loader import DataLoader
from feedline.torch.options import Options, worker_count
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.runtime import Runtime

_SHUFFLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler  # they may draw any index


def what_travels(loader: data.DataLoader[object]) -> object | None:
    """The user's objects that its workers get as a pickle. None if they are forks, which see everything."""
    return None if stock.would_fork(loader) else (loader.dataset, loader.collate_fn, loader.worker_init_fn)


class Variant(DataLoader[Any]):
    """A copy of a loader.

    Args:
        loader: The user's.
        workers: In the place of its `num_workers`.
        timeout: In the place of its own.
        trace: A file for a timeline.
        observer: With one, a pass goes over all of the dataset once, and gives an `Observed` for each batch.
    """

    _options: Options

    def __init__(
        self,
        loader: data.DataLoader[object],
        workers: int | str,
        timeout: float,
        trace: str | None,
        observer: Observer[Any] | None,
    ) -> None:
        options = Options(getattr(loader, "max_errors", 0), False, trace, observer)
        # torch refuses to set most of these on a loader that has been made.
        vars(self).update(vars(loader), _options=options, num_workers=worker_count(workers), timeout=timeout)
        vars(self).update(_iterator=None, _state_source=None, _runtime=Runtime(lambda _: options, saves=False))
        if isinstance(loader.dataset, PipelineDataset):
            dataset = vars(self)["dataset"] = copy.copy(loader.dataset)
            dataset.seed = dataset.seed or 0
        if observer is not None:
            vars(self).update(_for_observing(loader), persistent_workers=False, pin_memory=False)
        self._first = sampler_states.capture(self)

    @property
    def engine(self) -> Engine:
        """That of the latest pass."""
        return self._runtime.engine

    def facts(self) -> PlanFacts:
        if isinstance(self.dataset, PipelineDataset):
            pipeline = pipelines.pipeline_of(self, self.dataset)
            return InnerLoader(pipeline, observer=self._options.observer, workers=0, seed=0).facts()
        try:
            length = None if isinstance(self.dataset, data.IterableDataset) else len(self)
        except TypeError:  # the sampler has none
            length = None
        is_known = length is not None
        return PlanFacts(length, False, not is_known, is_seekable=is_known, runs_user_code=True, overlaps_calls=False)

    def first_epoch(self) -> Iterator[Any]:
        """Begins a pass with the order and the seeds that the first one had."""
        sampler_states.restore(self, self._first)
        return iter(self)


def _for_observing(loader: data.DataLoader[object]) -> dict[str, Any]:
    """The attributes that make one pass read every sample that any epoch or rank might."""
    dataset: Any = loader.dataset
    changes: dict[str, Any] = {}
    if not loader.num_workers:  # it gets workers only so that a crash can be survived
        changes["worker_init_fn"] = None
    if type(loader.sampler) in _SHUFFLERS:
        changes["sampler"] = data.RandomSampler(dataset)
    if loader.batch_size is not None:  # the fetcher drops a short batch, after it has been observed
        changes["batch_sampler"] = data.BatchSampler(changes.get("sampler", loader.sampler), loader.batch_size, False)
    return changes
