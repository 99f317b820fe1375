"""Everything that is taken from the private parts of torch's DataLoader."""

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from multiprocessing import process
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, worker

from feedline.errors import private

InitFunction = Callable[[int], None]

collate_by_map = private(collate, "collate", "torch")
collators: dict[Any, Any] = private(collate, "default_collate_fn_map", "torch")
collate_tensors = private(collate, "collate_tensor_fn", "torch")
collate_arrays = private(collate, "collate_numpy_array_fn", "torch")


class TorchIterator(dataloader._BaseDataLoaderIter):
    """Opens the sampler and draws the base seed, by torch's own code. Persistent workers keep one for every pass."""

    def __init__(self, loader: data.DataLoader[object]) -> None:
        super().__init__(loader)
        self.base_seed, self.rank, self.world = (
            int(private(self, name, "torch")) for name in ("_base_seed", "_rank", "_world_size")
        )
        self.sampler: Any = private(self, "_index_sampler", "torch")
        self.pins = bool(private(self, "_pin_memory", "torch"))
        self.pipe_seed: int | None = private(self, "_shared_seed", "torch")  # of a DataPipe, for this pass
        self.since: int | None = None  # the number of the first pass that began with it
        self.is_used = False

    def __bool__(self) -> bool:
        """Or Python would ask for the sampler's length, which it may not have."""
        return True

    def open_sampler(self, loader: data.DataLoader[object], has_workers: bool) -> Iterator[Any]:
        if has_workers:  # torch then opens it a second time, which a sampler that isn't lazy can tell
            self._reset(loader)
            if self.is_used:  # new workers have started with the earlier seed by then
                self.pipe_seed = self._shared_seed
        self.is_used = True
        keys: Iterator[Any] = private(self, "_sampler_iter", "torch")
        return keys

    def dataset_and_init(self, loader: data.DataLoader[object], has_workers: bool) -> tuple[Any, InitFunction | None]:
        """The loader's, but a DataPipe is unwrapped and told its shard."""
        if not isinstance(loader.dataset, (data.IterDataPipe, data.MapDataPipe)):
            return loader.dataset, loader.worker_init_fn
        pipe = private(loader.dataset, "_datapipe", "torch")
        if not has_workers:
            data.graph_settings.apply_sharding(pipe, self.world, self.rank)
        shard = private(dataloader, "_sharding_worker_init_fn", "torch")
        return pipe, functools.partial(shard, loader.worker_init_fn, self.world, self.rank)


def would_fork(loader: data.DataLoader[object]) -> bool:
    """Whether torch would start this loader's workers by a fork."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return bool((method or multiprocessing.get_all_start_methods()[0]) == "fork")


def would_use_threads(loader: data.DataLoader[object]) -> bool:
    """Whether its context makes threads in the place of processes, as MONAI's `use_thread_workers` has it."""
    kind = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(kind, type) and issubclass(kind, threading.Thread)


def set_worker_info(number: int, workers: int, seed: int, dataset: Any) -> None:
    private(worker, "_worker_info", "torch")
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


def pass_for_a_child(number: int) -> None:
    """Have `multiprocessing` say that a clean worker is no main process. Transformers' collators seed by that."""
    if multiprocessing.parent_process() is None:
        vars(multiprocessing.current_process()).update(_name=f"SpawnProcess-{number + 1}", _identity=(number + 1,))
        parent = private(process, "_ParentProcess", "multiprocessing")("MainProcess", os.getppid(), None)
        vars(process)["_parent_process"] = parent


def rank_and_world() -> tuple[int, int]:
    world, rank = private(dataloader, "_get_distributed_settings", "torch")()
    return rank, world


def job_store() -> Any:
    """The keys and values that the processes of a torch.distributed job share, or None."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return private(torch.distributed.distributed_c10d, "_get_default_store", "torch")()
    return None


def added_collators() -> dict[Any, Any]:
    """The user's own entries in `default_collate_fn_map`."""
    entries = collators.items()
    return {kind: function for kind, function in entries if getattr(function, "__module__", "") != collate.__name__}
