"""The consumer's half of collation: arrays become tensors on the same memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline.pipeline.structure import child, fields, map_leaves, rebuild
from feedline.torch.collation import Column


def as_default_collate(batch: Any, in_sequence: bool = False) -> Any:
    """What `collation.join` made, in the types that torch's `default_collate` gives."""
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch)
    if type(batch) is Column:
        return default_collate(tuple(batch.values) if in_sequence else batch.values)  # type: ignore[arg-type]
    if type(batch) is list or (isinstance(batch, tuple) and not hasattr(batch, "_fields")):
        return [as_default_collate(item, True) for item in batch]
    if (names := fields(batch)) is None:
        return batch
    in_sequence = isinstance(batch, (tuple, list))
    return rebuild(batch, names, [as_default_collate(child(batch, name), in_sequence) for name in names])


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
