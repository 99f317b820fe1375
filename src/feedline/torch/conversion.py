"""A pipeline's arrays become tensors on the same memory."""

from typing import Any

import numpy as np
import torch

from feedline.data.structure import map_leaves


def as_tensors(batch: Any) -> Any:
    """A pipeline's batch in the same structure."""
    return map_leaves(as_tensor, batch)


def as_tensor(leaf: Any) -> Any:
    """A tensor for NumPy's numbers, and any other leaf as it is."""
    if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.kind not in "biufc":
        return leaf
    array = np.asarray(leaf)
    # A tensor can't be read-only, run backwards or have another byte order.
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
