"""Pins batches and copies them to a device, on a thread of its own so that the training step goes on meanwhile."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils import data

from feedline.data.structure import child, fields, rebuild
from feedline.lookahead import Prefetched, Start, prefetched
from feedline.torch import stock
from feedline.torch.advice import warn
from feedline.torch.conversion import as_tensor

_WHOLE = (data.SequentialSampler, data.RandomSampler)
_PLAIN = (data.BatchSampler, type(None))


def prefetch(loader: Iterable[Any], device: torch.device | str | int, *, depth: int = 2) -> Prefetched:
    """The loader's batches with their tensors and arrays on a device, copied while the training step runs.

    Args:
        loader: Any iterable of batches. Its length, its state and its other attributes show through.
        device: Where the batches are to be.
        depth: How many are copied ahead.
    """
    target = torch.device(device)

    def starter() -> Start:
        _warn_if_unsharded(loader)
        return _copier(target)

    return prefetched(loader, starter, depth)


def _warn_if_unsharded(loader: Any) -> None:
    """Lightning and Accelerate shard a DataLoader, but not one that is inside another object."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(batches, "sampler", None) if batches is not None else getattr(loader, "sampler", None)
    if stock.rank_and_world()[1] > 1 and type(sampler) in _WHOLE and type(batches) in _PLAIN:
        warn(
            "every process of this job reads the whole dataset, as no framework can shard a loader inside "
            "prefetch(). Give the loader a DistributedSampler, or give the framework the loader itself."
        )


def pin(batch: Any) -> Any:
    """As torch pins, and inside dataclasses too."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    return _map_parts(pin, batch)


def pinner() -> Start:
    if hasattr(torch, "accelerator"):
        select, device = torch.accelerator.set_device_index, torch.accelerator.current_device_index()
    else:  # before torch 2.6
        select, device = torch.cuda.set_device, torch.cuda.current_device()

    def set_up() -> None:
        torch.set_num_threads(1)  # of this thread alone, whose copies would otherwise take every core
        select(device)  # a new thread is on device 0, and would open a context there for every rank

    return functools.partial(_start, ThreadPoolExecutor(1, "feedline-pin", set_up), pin)


def _start(thread: ThreadPoolExecutor, work: Callable[[Any], Any], batch: Any) -> Callable[[], Any]:
    try:
        return thread.submit(work, batch).result
    except RuntimeError:  # it refuses work once the main thread has ended, while another may still be training
        return functools.partial(work, batch)


def _map_parts(function: Callable[[Any], Any], batch: Any) -> Any:
    names = fields(batch)
    if names is None or type(batch) is torch.Size:
        return batch
    return rebuild(batch, names, [function(child(batch, name)) for name in names])


def _map_tensors(function: Callable[[torch.Tensor], Any], other: Callable[[Any], Any], batch: Any) -> Any:
    """`other` gets the objects that move themselves, such as a PackedSequence, part of which must stay on the CPU."""
    batch = as_tensor(batch)
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if callable(getattr(batch, "to", None)):
        return other(batch)
    return _map_parts(functools.partial(_map_tensors, function, other), batch)


def _copier(device: torch.device) -> Start:
    if device.type == "cuda":
        return _CudaCopier(device).start

    def move(part: Any) -> Any:
        return part.to(device)

    thread = ThreadPoolExecutor(1, "feedline-copy")  # it ends when the pass is dropped
    return functools.partial(_start, thread, functools.partial(_map_tensors, move, move))


class _CudaCopier:
    """Copies on a stream of its own, from pinned memory: both are needed for a copy to overlap with kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
        self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(1, "feedline-copy", torch.cuda.set_device, (self._device,))

    def start(self, batch: Any) -> Callable[[], Any]:
        copied = _start(self._thread, self._copy, batch)
        return lambda: _map_tensors(self._hand_over, lambda part: part.to(self._device), copied())

    def _copy(self, batch: Any) -> Any:
        with torch.cuda.stream(self._stream):
            copied = _map_tensors(self._copy_tensor, lambda part: part, batch)
        self._stream.synchronize()  # `batch` is held until here, so its memory can't be reused under the copy
        return copied

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _hand_over(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self._device or tensor.layout is not torch.strided:
            return tensor.to(self._device)
        # Otherwise the allocator could give its memory to the next copy while the step's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
