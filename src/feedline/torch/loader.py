"""torch's `DataLoader`, run by feedline's engine."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch.utils import data

from feedline.engine.stats import Stats
from feedline.pipeline.description import Pipeline
from feedline.torch import fit_loop, stand_ins
from feedline.torch.checkpoint import BETWEEN, Checkpoint, Mark
from feedline.torch.passes import Batches
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.progress import Progress
from feedline.torch.stations import Stations
from feedline.transport.pickling import RULES

_T_co = TypeVar("_T_co", covariant=True)

RULES.append(stand_ins.reduce_base)


class _Default(int):
    """Tells a `batch_size` that was left out from one that is 1."""


_ONE = _Default(1)

_SWAPPERS = {
    "prepare_data_loader": "Use feedline.torch.prepare(accelerator, ...) in place of accelerator.prepare(...).",
    "skip_first_batches": "Pass what skip_first_batches returns to feedline.torch.prepare(accelerator, ...).",
}


class DataLoader(data.DataLoader[_T_co]):
    """Takes the arguments of `torch.utils.data.DataLoader`, and for the same seed gives the same batches.

    dataset: a map-style or iterable dataset, or a feedline pipeline, which is batched only if `batch_size` is given.
    timeout: the seconds that one call of your code may take; 0 stands for 300.
    persistent_workers: says that the dataset doesn't change between passes. The processes persist either way.
    multiprocessing_context: has no effect, as workers are always clean processes.
    """

    def __init__(
        self,
        dataset: data.Dataset[_T_co] | Pipeline,
        batch_size: int | None = _ONE,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if isinstance(dataset, Pipeline):
            if sampler is not None or batch_sampler is not None:
                raise ValueError("a pipeline takes no sampler: give its source an order, as in fl.source(data, order=)")
            dataset, shuffle = PipelineDataset(dataset.shuffle() if shuffle else dataset), None
        if batch_size is _ONE:
            batch_size = None if isinstance(dataset, PipelineDataset) else 1
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        # Past `__setattr__`, where Lightning records what to set on its copies of this loader.
        vars(self).update(_stations=Stations(), _progress=Progress())

    _stations: Stations
    _progress: Progress
    _state_source: Callable[[], Mark] | None = None  # set by what reads ahead: gives the user's `_own_state()`

    def __iter__(self) -> Batches:  # type: ignore[override]
        self._state_source = None
        return Batches(self, self._stations, self._progress)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has workers of its own, and is at the start of a pass."""
        own = {"_iterator": None, "_state_source": None, "_stations": Stations(), "_progress": Progress()}
        return vars(self) | own

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the pipeline, or to whichever of the dataset and the samplers take one."""
        parts: Any = self.dataset, self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        for part in {id(part): part for part in parts if hasattr(part, "set_epoch")}.values():
            part.set_epoch(epoch)
        self._state_source = None
        self._progress.stand_at(BETWEEN)

    def state_dict(self) -> dict[str, Any]:
        """How far the consumer has got, and the generators that the order comes from, as plain JSON data."""
        if self._state_source is not None:
            mark = self._state_source()
        else:
            mark = self._progress.earlier if fit_loop.holds_a_batch(self) else self._own_state()
        return self._progress.save(self, mark).to_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that the state is of, and set the generators as they were."""
        self._progress.load(self, Checkpoint.from_json(state))
        self._state_source = None

    def _own_state(self) -> Mark:
        return self._progress.reached()

    def _drop_idle_workers(self) -> None:
        self._progress.stand_at(self._own_state())  # or it would keep a pipeline's workers, to ask them later
        self._stations.drop_idle()

    def stats(self) -> Stats:
        """Where the time of the latest pass's workers has gone, over all their passes. Print it for a table."""
        return self._stations.stats()

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid."""
        self._stations.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def multiprocessing_context(self) -> Any:
        """Accelerate reads this as it builds a stock loader to take this one's place, and gives no other sign."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") == "accelerate.data_loader" and frame.f_code.co_name in _SWAPPERS:
                remedy = _SWAPPERS[frame.f_code.co_name]
                text = f"feedline: Accelerate is replacing this loader with torch's own. {remedy}"
                warnings.warn(text, RuntimeWarning, stacklevel=2)
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(data.DataLoader)["multiprocessing_context"].fset(self, context)
