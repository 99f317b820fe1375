"""What a worker has in place of a tensor on a GPU. Holding it costs nothing, and using it is an error that names it.

A collator often holds a whole model only to read its configuration. This is imported only once such a tensor is met.
"""

import pickle
from typing import NoReturn

import torch

from feedline.data.structure import leaves
from feedline.errors import ShippingError
from feedline.introspection.objects import holders_of, parts


class AbsentTensor(torch.Tensor):
    """A real tensor, with no data, so that `isinstance` takes the branch that it takes in the user's process."""

    description: str

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        _refuse(next(leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, AbsentTensor)))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse(self)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<{self.description}>"

    def __hash__(self) -> int:
        return id(self)


def absent_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: str, is_parameter: bool) -> AbsentTensor:
    """In a worker: make the stand-in for a tensor of this description."""
    tensor = torch.empty(0, device="meta").as_subclass(AbsentTensor)
    tensor.description = f"a {dtype} tensor of shape {shape} on {device}"
    vars(tensor)["_is_param"] = is_parameter  # for isinstance(tensor, Parameter)
    return tensor


def _refuse(tensor: AbsentTensor) -> NoReturn:
    what = tensor.description
    if name := _name_of(tensor):
        what = f"`{name}` ({what})"
    raise ShippingError(
        f"{what} was used in a worker process, which has no GPU. Give the pipeline a copy from .cpu(), use the tensor "
        "in your training loop, or keep the work in this process with workers=fl.Threads(n) or workers=0."
    )


def _name_of(tensor: AbsentTensor) -> str:
    """The attribute, key or global that holds it. Searching costs too much to do for each one that is sent."""
    for holder in holders_of(tensor):
        if any(isinstance(each, pickle.Pickler) for each in (holder, *holders_of(holder))):
            continue  # it is sending a result
        for hop, part in parts(holder):
            if part is tensor and isinstance(hop.name, str):
                return hop.name
    return ""
