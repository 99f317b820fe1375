"""Everything that the user's process takes from the private parts of torch's DataLoader."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import dataloader
from torch.utils.data._utils import collate


class Draws(dataloader._BaseDataLoaderIter):
    """Opens the sampler and draws the base seed, by torch's own code. Persistent workers keep one for every pass."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self.base_seed, self.rank, self.world = int(self._base_seed), int(self._rank), int(self._world_size)
        self.sampler: Any = self._index_sampler
        self.pins = bool(self._pin_memory)
        self.since: int | None = None  # the number of the first pass that began with it

    def open_sampler(self, loader: data.DataLoader[Any], has_workers: bool) -> Iterator[Any]:
        if has_workers:  # torch then opens it a second time, which a sampler that isn't lazy can tell
            first_seed = self._shared_seed if self.since is None else None
            self._reset(loader)
            if first_seed is not None:  # a DataPipe's, with which torch's workers have started by then
                pipe: Any = loader.dataset
                data.graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(first_seed))
        keys: Iterator[Any] = self._sampler_iter
        return keys

    def dataset_and_init(self, loader: data.DataLoader[Any]) -> tuple[Any, Any]:
        """The loader's, but a DataPipe is unwrapped and told its shard."""
        if not isinstance(loader.dataset, (data.IterDataPipe, data.MapDataPipe)):
            return loader.dataset, loader.worker_init_fn
        pipe = loader.dataset._datapipe
        if not loader.num_workers:
            data.graph_settings.apply_sharding(pipe, self.world, self.rank)
        return pipe, functools.partial(
            dataloader._sharding_worker_init_fn, loader.worker_init_fn, self.world, self.rank
        )


def kept_draws(loader: data.DataLoader[Any]) -> Draws | None:
    return loader._iterator if isinstance(loader._iterator, Draws) else None


def keep_draws(loader: data.DataLoader[Any], draws: Draws | None) -> None:
    loader._iterator = draws  # where frameworks clear it, to have the next pass start afresh


def rank_and_world() -> tuple[int, int]:
    world, rank = dataloader._get_distributed_settings()  # type: ignore[no-untyped-call]
    return rank, world


def job_store() -> Any:
    """The keys and values that the processes of a torch.distributed job share, or None."""
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.distributed_c10d._get_default_store() if in_a_job else None


def added_collators() -> dict[Any, Any]:
    """The user's own entries in `default_collate_fn_map`."""
    entries = collate.default_collate_fn_map.items()
    return {kind: function for kind, function in entries if getattr(function, "__module__", "") != collate.__name__}
