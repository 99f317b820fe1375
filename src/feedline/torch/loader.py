"""torch's `DataLoader`, run by feedline's engine."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from feedline.arguments import whole_number
from feedline.data.failures import Failure
from feedline.engine import Pipeline, Stats
from feedline.torch import fit_loop, state_format
from feedline.torch.checkpoint import BETWEEN, SavePoint
from feedline.torch.iterator import LoaderIterator
from feedline.torch.options import Options, worker_count
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.runtime import Runtime

_T_co = TypeVar("_T_co", covariant=True)


class _Default(int):
    """Tells a `batch_size` that was left out from one that is 1."""


_ONE = _Default(1)


class DataLoader(data.DataLoader[_T_co]):
    """Takes the arguments of `torch.utils.data.DataLoader`, and for the same seed gives the same batches.

    Args:
        dataset: A map-style or iterable dataset, or a pipeline, which is batched only if `batch_size` is given.
        batch_size, shuffle, drop_last, collate_fn: As in torch. They add those steps to a pipeline.
        sampler, batch_sampler: As in torch. A pipeline takes neither.
        num_workers: As in torch, or "auto" for one on each core that this process may use.
        worker_init_fn, multiprocessing_context, generator, persistent_workers, pin_memory_device: As in torch.
        pin_memory: As in torch. With workers, a thread pins the next batch during the step, inside dataclasses too.
        prefetch_factor: As in torch. If both a batch and your step take under about 2 ms, several batches share a
            message, and up to 8 ms of them are made ahead for each of torch's.
        timeout: The seconds that one call of your code may take. 0 stands for 300.
        in_order: Has no effect, as batches always come in order.
        max_errors: How many failing samples a pass may skip.
        progress: Shows a bar for each pass.
        trace: A file to write a timeline of the workers and the training loop to, for Perfetto.
    """

    def __init__(
        self,
        dataset: data.Dataset[_T_co] | Pipeline,
        batch_size: int | None = _ONE,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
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
        max_errors: int = 0,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(dataset, Pipeline):
            if sampler is not None or batch_sampler is not None:
                raise ValueError("a pipeline takes no sampler: give its source an order, as in fl.source(data, order=)")
            dataset, shuffle = PipelineDataset(dataset.shuffle() if shuffle else dataset), None
        if batch_size is _ONE:
            batch_size = None if isinstance(dataset, PipelineDataset) else 1
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, worker_count(num_workers), collate_fn, pin_memory,
            drop_last, timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device,
        )  # fmt: skip
        # Lightning rebuilds a loader from the attributes that are named as its arguments.
        self.in_order = in_order  # which torch lacks before 2.6. Batches come in order either way.
        self.max_errors, self.progress, self.trace = whole_number("max_errors", max_errors), progress, trace

    _state_source: Callable[[], SavePoint] | None = None  # set by what reads ahead: gives the user's `_own_state()`

    @functools.cached_property
    def _runtime(self) -> Runtime:
        """Made on first use, and so past `__setattr__`, where Lightning records what to set on its copies."""
        return Runtime(lambda loader: Options(loader.max_errors, loader.progress, loader.trace), saves=True)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        self._state_source = None
        return super().__iter__()  # type: ignore[return-value]

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self, self._runtime)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has workers of its own, and is at the start of a pass."""
        state = vars(self) | {"_iterator": None, "_state_source": None}
        state.pop("_runtime", None)
        return state

    @property
    def errors(self) -> list[Failure]:
        """The samples that the latest pass has skipped, each with `stage`, `sample`, `error` and `traceback`."""
        return self._runtime.errors()

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the pipeline, or to whichever of the dataset and the samplers take one.

        Args:
            epoch: The number of the next pass, from 0.
        """
        parts: Any = self.dataset, self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        for part in {id(part): part for part in parts if hasattr(part, "set_epoch")}.values():
            part.set_epoch(epoch)
        self._state_source = None
        self._runtime.checkpointer.stand_at(BETWEEN)

    def state_dict(self) -> dict[str, Any]:
        """How far the training loop has got, with the generators that the order and the draws come from.

        It is plain JSON of 3 to 17 kB for each generator, but for what your own `state_dict`s give. After a `break` it
        stays in the middle of the pass, until `set_epoch` is called or the next pass begins.
        """
        checkpointer = self._runtime.checkpointer
        if self._state_source is not None:
            point = self._state_source()
        else:
            point = checkpointer.earlier if fit_loop.holds_a_batch(self) else checkpointer.reached()
        return state_format.to_json(checkpointer.save(self, point, self._iterator))  # type: ignore[arg-type]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that the state is of, and set the generators as they were.

        Setting another epoch afterwards drops the rest of that pass. An iterable dataset finishes it with the number of
        workers that it was saved with.

        Args:
            state: What `state_dict` gave, for a loader that was built alike.

        Raises:
            CheckpointError: It is damaged, or is of another loader.
        """
        self._runtime.checkpointer.load(self, state_format.from_json(state))
        self._state_source = self._iterator = None

    def _own_state(self) -> SavePoint:
        return self._runtime.checkpointer.reached_by_reading_ahead()

    def stats(self) -> Stats:
        """Where the time has gone, over all passes so far. Print it for a table."""
        return self._runtime.engine.stats()

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
