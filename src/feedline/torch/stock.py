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

    _passes = 0

    def count_pass(self) -> int:
        self._passes += 1
        return self._passes

    def open_sampler(self, loader: data.DataLoader[Any]) -> Iterator[Any]:
        if loader.num_workers:  # torch then opens it a second time, which a sampler that isn't lazy can tell
            first_seed = None if self._passes else self._shared_seed
            self._reset(loader)
            if first_seed is not None:  # a DataPipe's, with which torch's workers have started by then
                pipe: Any = loader.dataset
                data.graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(first_seed))
        keys: Iterator[Any] = self._sampler_iter
        return keys

    @property
    def sampler(self) -> Any:
        return self._index_sampler

    @property
    def base_seed(self) -> int:
        return int(self._base_seed)

    @property
    def pins(self) -> bool:
        return bool(self._pin_memory)

    @property
    def rank(self) -> int:
        return int(self._rank)

    @property
    def world(self) -> int:
        return int(self._world_size)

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


def added_collators() -> dict[Any, Any]:
    """The user's own entries in `default_collate_fn_map`."""
    entries = collate.default_collate_fn_map.items()
    return {kind: function for kind, function in entries if getattr(function, "__module__", "") != collate.__name__}
