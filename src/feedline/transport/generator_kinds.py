"""Which objects are random generators."""

import random
import sys
from typing import Any

import numpy as np


def global_generators() -> tuple[Any, ...]:
    """Those behind `random.random`, `numpy.random.rand` and `torch.rand`."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return random.random.__self__, np.random.rand.__self__, torch  # type: ignore[attr-defined]


def is_generator(obj: Any) -> bool:
    """Whether this is a random generator of the user's own."""
    torch_generator = getattr(sys.modules.get("torch"), "Generator", random.Random)
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch_generator
    if not issubclass(type(obj), kinds) or isinstance(obj, random.SystemRandom):
        return False
    return not any(obj is shared for shared in global_generators())
