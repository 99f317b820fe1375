"""The state of a random generator of Python, NumPy or torch, in a form that JSON can hold.

Saved states hold this form, so it must not follow the one that `randomness/state.py` keeps in memory for speed.
"""

import base64
import contextlib
import json
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.order.seeds import derive

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
EPOCH_NAMES = ("epoch", "_epoch")


class EpochCounter(NamedTuple):
    """An attribute that a shuffle is seeded with, as in webdataset's `detshuffle`. It is saved as a generator is."""

    attributes: dict[str, Any]
    name: str


def epoch_counters(obj: object) -> Iterator[tuple[str, EpochCounter]]:
    """The object's attributes that look like an epoch's number, by name."""
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(obj, "__dict__")
        yield from ((name, EpochCounter(attributes, name)) for name in EPOCH_NAMES if type(attributes.get(name)) is int)


def can_save(obj: object) -> bool:
    """Whether this is a generator that `state_of` knows."""
    return issubclass(type(obj), _KINDS) and not issubclass(type(obj), random.SystemRandom)


def origin_of(generator: Any) -> Any:
    """What tells how a generator was seeded."""
    return generator.initial_seed() if isinstance(generator, torch.Generator) else state_of(generator)


def same(one: object, other: object) -> bool:
    """Whether two states are equal. It is asked after every batch, so it is quick for those of `state_of`."""
    if type(one) is np.ndarray and type(other) is np.ndarray:
        return one.tobytes() == other.tobytes()
    if type(one) is dict and type(other) is dict:
        return one.keys() == other.keys() and all(same(part, other[name]) for name, part in one.items())
    if type(one) is type(other):
        return bool(one == other)
    return one is not None and other is not None and _text(one) == _text(other)  # one has been unpacked


def state_of(generator: Any) -> Any:
    """The state of a generator or of an `EpochCounter`, made of numbers, arrays and containers."""
    if type(generator) is EpochCounter:
        return generator.attributes.get(generator.name)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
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
    elif type(generator) is EpochCounter:
        generator.attributes[generator.name] = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(torch.from_numpy(np.array(state, np.uint32).view(np.uint8)))


def _text(value: object) -> str:
    return json.dumps(value, skipkeys=True, default=lambda part: part.tolist() if hasattr(part, "tolist") else None)


def digest(value: object) -> str:
    """Of the numbers and strings in a value, and so the same in every process."""
    return f"{derive(_text(value)):x}"


def pack(value: object) -> str:
    """A value as compressed JSON, in ASCII."""
    return base64.b64encode(zlib.compress(_text(value).encode(), 1)).decode()


def unpack(text: str) -> Any:
    """Undo `pack`. Arrays and tuples come back as lists."""
    return json.loads(zlib.decompress(base64.b64decode(text)))
