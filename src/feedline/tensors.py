"""Torch tensors seen as NumPy arrays and back, without importing torch for those who don't use it."""

import importlib
import sys
from typing import Any

from numpy.typing import NDArray

_NUMPY_LACKS = ("bfloat16", "float8", "float4", "complex32")
_SAME_SIZE_INTEGER = {1: "int8", 2: "int16", 4: "int32"}


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Whether the value is a dense CPU tensor that its bytes, shape and dtype describe in full."""
    torch: Any = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(tensor: Any) -> NDArray[Any]:
    """A view of a plain tensor. A dtype that NumPy lacks is seen as integers of the same size."""
    if dtype_name(tensor).startswith(_NUMPY_LACKS):
        tensor = tensor.detach().view(getattr(sys.modules["torch"], _SAME_SIZE_INTEGER[tensor.element_size()]))
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """How a plain tensor is pickled: as an array whose axes are in memory order, so that `channels_last` survives."""
    details = dtype_name(tensor), tensor.requires_grad
    if tensor.is_contiguous() or 0 in tensor.stride():
        return as_tensor, (as_array(tensor), *details)
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    return _as_permuted_tensor, (as_array(tensor).transpose(order), order, *details)


def _as_permuted_tensor(array: NDArray[Any], order: list[int], dtype: str, requires_grad: bool) -> Any:
    return as_tensor(array.transpose([order.index(axis) for axis in range(len(order))]), dtype, requires_grad)


def as_tensor(array: NDArray[Any], dtype: str, requires_grad: bool = False) -> Any:
    """The inverse of `as_array`, on the same memory."""
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    if dtype.startswith(_NUMPY_LACKS):
        tensor = tensor.view(getattr(torch, dtype))
    return tensor.requires_grad_() if requires_grad else tensor
