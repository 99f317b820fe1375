"""What any pipeline needs if its code uses torch. `frameworks.py` says how the core comes to ask.

A plain tensor travels as a NumPy array. `storages.py` is for those that must not be copied to a worker: the shared
ones, and those on a GPU.
"""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from feedline.data import stacking
from feedline.frameworks import Framework, FrameworkGenerator, Storage
from feedline.introspection.pickle_walk import Reducer
from feedline.pickling.pickler import Reduced
from feedline.snapshot import handles
from feedline.snapshot.settings import Setting, getter_and_setter
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor, is_tensor
from feedline.torch.special_cases import storages


class SpecialCases(Framework):
    def reduce(self, obj: object) -> Reduced:
        """Torch would pickle the whole storage behind a view, and slowly."""
        return _reduce_plain(obj) if is_plain_tensor(obj) else NotImplemented

    def handle_reducer(self, kind: type) -> Reducer | None:
        if kind.__module__ == "torch.storage" or issubclass(kind, self.module.Tensor):
            return storages.reduce_torch
        return None

    def is_shared(self, obj: object) -> bool:
        return storages.is_shared(obj) or (is_plain_tensor(obj) and handles.is_shared(as_array(obj)))

    def storage_of(self, obj: Any) -> Storage | None:
        storage: Storage | None = obj.untyped_storage() if is_tensor(obj) else None
        return storage

    def settings(self) -> list[Setting]:
        return [
            getter_and_setter("torch", "get_default_dtype", "set_default_dtype"),
            getter_and_setter("torch", "is_grad_enabled", "set_grad_enabled"),
            getter_and_setter("torch", "are_deterministic_algorithms_enabled", "_C._set_deterministic_algorithms"),
            Setting("torch.distributed", _read_ranks, _write_ranks),
            getter_and_setter("torchvision", "get_image_backend", "set_image_backend"),
        ]

    def global_generator(self) -> FrameworkGenerator:
        generator: FrameworkGenerator = self.module.default_generator
        return generator

    def is_generator(self, obj: object) -> bool:
        return issubclass(type(obj), self.module.Generator)

    def stack(self, column: Sequence[Any], path: str, pad: object) -> Any | None:
        return _stack(self.module, column, path, pad) if any(map(is_tensor, column)) else None

    def key_parts(self, value: Any) -> list[Any] | None:
        """A tensor counts by its numbers, wherever and however they are stored, and by a subclass's attributes."""
        if not is_tensor(value):
            return None
        dense = value.detach().cpu()
        dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
        return [type(value), dtype_name(value), as_array(dense), *vars(value).items()]

    def after_fork(self) -> None:
        self.module.set_num_threads(1)  # the threads of its OpenMP pool didn't survive the fork

    def rank(self) -> tuple[int, int] | None:
        distributed = sys.modules.get("torch.distributed")
        return None if distributed is None else _read_ranks(distributed)

    def ranks_on_this_machine(self) -> int:
        return int(self.module.cuda.device_count())


def _reduce_plain(tensor: Any) -> Reduced:
    """As an array whose axes are in memory order, so that `channels_last` survives."""
    details = dtype_name(tensor), tensor.requires_grad
    if tensor.is_contiguous() or 0 in tensor.stride():
        return as_tensor, (as_array(tensor), *details)
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    return _as_permuted_tensor, (as_array(tensor).transpose(order), order, *details)


def _as_permuted_tensor(array: NDArray[Any], order: list[int], dtype: str, requires_grad: bool) -> Any:
    return as_tensor(array.transpose([order.index(axis) for axis in range(len(order))]), dtype, requires_grad)


def _stack(torch: ModuleType, column: Sequence[Any], path: str, pad: Any) -> Any:
    """Dtypes promote as torch has it, unless that would change an integer."""
    tensors = stacking.with_shaped_empties([torch.as_tensor(value) for value in column], column)
    dtype = torch.cat([tensor.new_empty(0) for tensor in tensors]).dtype
    if dtype.is_floating_point or dtype.is_complex:
        for row, tensor in enumerate(tensors):
            is_integer = not (tensor.is_floating_point() or tensor.is_complex())
            if is_integer and tensor.to(dtype).tolist() != tensor.tolist():
                raise stacking.rounding_mismatch(row, tensors, dtype, path)
    if pad is None:
        stacking.expect_same_shape(tensors, path)
        return torch.stack(tensors)
    stacking.expect_same_rank(tensors, path)
    batch = torch.empty((len(tensors), *stacking.largest_shape(tensors)), dtype=dtype)
    if len({tensor.shape for tensor in tensors}) > 1:
        batch.fill_(pad if dtype.is_floating_point else stacking.exact_pad(pad, as_array(batch).dtype, path).item())
    return stacking.fill_corners(batch, tensors)


def _read_ranks(distributed: ModuleType) -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _write_ranks(distributed: ModuleType, ranks: tuple[int, int] | None) -> None:
    """A group without a backend knows its rank and size, and raises if it is asked to communicate."""
    if ranks is not None:
        distributed.group.WORLD = distributed.ProcessGroup(*ranks)
    elif distributed.is_available():
        distributed.group.WORLD = None
