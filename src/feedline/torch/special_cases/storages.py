"""Torch's tensors that must not be copied to a worker: those in shared memory, and those on a GPU.

A shared tensor travels as its storage and its layout in that. The storage goes by a lent descriptor or by a name,
whichever torch's sharing strategy uses. A tensor on a GPU arrives as an `AbsentTensor`.
"""

import importlib
import os
import sys
from typing import Any

from feedline.pickling.pickler import Reduced
from feedline.snapshot import lending
from feedline.snapshot.lending import Descriptor, Loan
from feedline.tensors import is_plain_tensor, is_tensor


def _is_shared_storage(storage: Any) -> bool:
    """Whether `share_memory_()` has made it. Torch also calls a mapped file shared, which can't be resized."""
    if not storage.is_shared() or storage.device.type != "cpu" or not storage.nbytes():
        return False
    return storage.filename is None and not _is_private_file(storage)


def _is_private_file(storage: Any) -> bool:
    """One of `from_file(shared=False)`. What a worker received can't be resized either, but has a descriptor."""
    return not storage.resizable() and _by_descriptor() and storage._share_fd_cpu_()[0] < 0


def _by_descriptor() -> bool:
    return bool(sys.modules["torch"].multiprocessing.get_sharing_strategy() == "file_descriptor")


def is_shared(obj: Any) -> bool:
    """Of a plain tensor or a storage. Other tensors are pickled by way of those."""
    if is_plain_tensor(obj):
        return _is_shared_storage(obj.untyped_storage())
    return type(obj) is sys.modules["torch"].UntypedStorage and _is_shared_storage(obj)


def reduce_torch(obj: Any) -> Reduced:
    """How a tensor or a storage travels, or NotImplemented if it is to be copied."""
    torch = sys.modules["torch"]
    if is_tensor(obj) and obj.is_cuda:
        from feedline.torch.special_cases.absent_tensors import absent_tensor

        return absent_tensor, (tuple(obj.shape), obj.dtype, str(obj.device), isinstance(obj, torch.nn.Parameter))
    if is_tensor(obj) and is_shared(obj):
        layout = obj.dtype, obj.storage_offset(), tuple(obj.shape), obj.stride()
        if obj.is_conj() or obj.is_neg():
            raise TypeError("it is a conjugate or negated view of shared memory; hold the tensor that it views")
        lending.keep(obj.untyped_storage())  # a refusal must come while it is known which tensor is at fault
        return _tensor, (obj.untyped_storage(), *layout, obj.requires_grad)
    if is_shared(obj):
        return _reduce_storage(obj)
    if type(obj) is torch.TypedStorage and _is_shared_storage(obj._untyped_storage):  # that of a tensor's subclass
        return _typed_storage, (obj._untyped_storage, obj.dtype)
    return NotImplemented


def _reduce_storage(storage: Any) -> Reduced:
    """As torch's own `reduce_storage` does, so that it is a shared storage in the worker too."""
    if lending.current() is None:
        return _storage_of_loan, (lending.lend(storage, object), storage.nbytes())
    if _by_descriptor():
        descriptor, size = storage._share_fd_cpu_()
        return _storage_of_loan, (lending.lend(storage, lambda: Descriptor(descriptor, storage)), size)
    lending.keep(storage)
    return _storage_of_name, storage._share_filename_cpu_()


def _storage_of_loan(loan: Loan, size: int) -> Any:
    descriptor = loan.descriptor()
    try:
        return importlib.import_module("torch").UntypedStorage._new_shared_fd_cpu(descriptor, size)
    finally:
        os.close(descriptor)


def _storage_of_name(manager: bytes, name: bytes, size: int) -> Any:
    torch = importlib.import_module("torch")
    torch.multiprocessing.set_sharing_strategy("file_system")  # under the other, torch would move it to pass it on
    return torch.UntypedStorage._new_shared_filename_cpu(manager, name, size)


def _typed_storage(storage: object, dtype: object) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _tensor(storage: object, dtype: object, offset: int, shape: object, strides: object, requires_grad: bool) -> Any:
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    return tensor.requires_grad_(requires_grad)
