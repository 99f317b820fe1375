"""The state of a random generator of Python, NumPy or torch, in a form that JSON can hold.

Saved states hold this form, so it must not follow the one that `workers.generators` keeps in memory for speed.
"""

import base64
import json
import random
import sys
import zlib
from typing import Any

import numpy as np

from feedline.pipeline.seeds import derive


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy().view(np.uint32)


def set_state(generator: Any, state: Any) -> None:
    """Takes what `state_of` gave, also after it has been packed and unpacked."""
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.array(state, np.uint32).view(np.uint8)))


def _text(value: Any) -> str:
    return json.dumps(value, skipkeys=True, default=lambda part: part.tolist() if hasattr(part, "tolist") else None)


def digest(value: Any) -> str:
    """Of the numbers and strings in a value, and so the same in every process."""
    return f"{derive(_text(value)):x}"


def pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(_text(value).encode(), 1)).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))
