"""torch's DataLoader, with persistent workers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert, get_worker_info

from benchmarks.harness import Epochs
from benchmarks.support.batching import Batches


def unchanged(batch: Any) -> Any:
    return batch


# Arrays come back through a pipe, and tensors through shared memory.
CONVERSIONS = {"numpy": unchanged, "to tensors": default_convert}


def build(batches: Batches, *, collate: str, workers: int) -> DataLoader:
    torch.set_num_threads(1)
    pool = {"num_workers": workers, "persistent_workers": True}
    if collate == "default":
        sampler = Epochs(lambda: map(np.ndarray.tolist, map(batches.indices, batches.next_epoch())))
        return DataLoader(batches.data, batch_sampler=sampler, **pool)
    steps = Epochs(batches.next_epoch)
    return DataLoader(batches, batch_size=None, sampler=steps, collate_fn=CONVERSIONS[collate], **pool)


def stream(share: Callable[[int, int], Iterator[Any]], workers: int) -> DataLoader:
    """`share(worker, workers)` gives one worker's batches."""

    class Stream(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return share(get_worker_info().id, workers)

    return DataLoader(Stream(), batch_size=None, collate_fn=unchanged, num_workers=workers, persistent_workers=True)
