"""Torch's tensors as leaves of samples: how to tell one, and how to see it as a NumPy array and back.

These are asked for every sample, so they are plain functions and not questions to a `frameworks.Framework`. Only
`as_tensor` imports torch, for a process that is handed a tensor.
"""

import importlib
import sys
from collections.abc import Sequence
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


def values_of(tensor: Any) -> NDArray[Any] | None:
    """The numbers of a dense CPU tensor, also of a subclass such as MONAI's or torchvision's. None for any other."""
    base = sys.modules["torch"].Tensor
    if type(tensor) is not base and type(tensor).__torch_dispatch__ is base.__torch_dispatch__:  # or it holds none
        tensor = tensor.as_subclass(base)
    return as_array(tensor) if is_plain_tensor(tensor) else None


def dtype_name(tensor: Any) -> str:
    """As NumPy would spell it. It takes a tensor, or a tensor's dtype."""
    return str(getattr(tensor, "dtype", tensor)).removeprefix("torch.")


def stack_tensors(tensors: Sequence[Any]) -> Any:
    """For tensors of one shape and dtype."""
    return sys.modules["torch"].stack(tensors)


def as_array(tensor: Any) -> NDArray[Any]:
    """A view of a plain tensor. A dtype that NumPy lacks is seen as integers of the same size."""
    if dtype_name(tensor).startswith(_NUMPY_LACKS):
        tensor = tensor.detach().view(getattr(sys.modules["torch"], _SAME_SIZE_INTEGER[tensor.element_size()]))
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


def as_tensor(array: NDArray[Any], dtype: str, requires_grad: bool = False) -> Any:
    """The inverse of `as_array`, on the same memory."""
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    if dtype.startswith(_NUMPY_LACKS):
        tensor = tensor.view(getattr(torch, dtype))
    return tensor.requires_grad_() if requires_grad else tensor
