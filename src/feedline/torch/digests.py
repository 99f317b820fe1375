"""A short number that stands for a batch, to tell whether a stream has given the same one twice."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from feedline.tensors import values_of

_MOST_VALUES = 4096  # of one array or list; of a larger one, as many that lie evenly apart
_DEEPEST = 6


def digest_of(batch: Any) -> int:
    """It is the same in every process, and fits into JSON."""
    hasher = xxhash.xxh3_64()
    _add(hasher, batch, _DEEPEST)
    return hasher.intdigest() >> 11


def _add(hasher: xxhash.xxh3_64, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        value = values_of(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        spread = value if value.size <= _MOST_VALUES else value.flat[:: value.size // _MOST_VALUES | 1]
        hasher.update(spread.tobytes())
    elif isinstance(value, bytes):
        hasher.update(value)
    elif isinstance(value, str | int | float | np.generic):
        hasher.update(ascii(value).encode())
    elif depth:
        for part in _parts(value):
            _add(hasher, part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value[:: len(value) // _MOST_VALUES + 1])
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if hasattr(type(value), "__array_interface__"):  # such as a Pillow image
        return [np.asarray(value)]
    return list(getattr(value, "__dict__", {}).values())
