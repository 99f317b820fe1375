"""Notices the generators that are made without a seed, and so take one from the system.

Their state doesn't show that. So inside `LISTENING` the places where Python and NumPy ask the system are wrapped.
"""

import random
import weakref
from collections.abc import Callable

import numpy as np

from feedline.introspection.spying import Spy, Tap

count = 0  # of the seeds that were taken from the system while anybody listened

_of_python: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()  # by id


class _FromTheSystem(int):
    """NumPy's seed sequences keep the very number that they were given, and so this mark."""


def _random_bits(original: Callable[[int], int], bits: int) -> int:
    global count
    count += 1
    return _FromTheSystem(original(bits))


def _seed(original: Callable[..., None], generator: random.Random, a: object = None, version: int = 2) -> None:
    global count
    if a is None:
        count += 1
        _of_python[id(generator)] = generator
    elif id(generator) in _of_python:
        del _of_python[id(generator)]
    original(generator, a, version)


def _set_state(original: Callable[..., None], generator: random.Random, state: object) -> None:
    """A copy of a generator is made without a seed, and is then given the state."""
    _of_python.pop(id(generator), None)
    original(generator, state)


def _taps() -> list[Tap]:
    return [
        Tap(np.random.bit_generator, "randbits", "numpy", _random_bits),
        Tap(random.Random, "seed", "random", _seed),
        Tap(random.Random, "setstate", "random", _set_state),
    ]


LISTENING = Spy(_taps)


def has_seeded(generator: object) -> bool:
    """Whether the system is known to have given this generator, or this bit generator, its latest seed."""
    sequence = getattr(getattr(generator, "_bit_generator", generator), "seed_seq", None)
    return id(generator) in _of_python or isinstance(getattr(sequence, "entropy", None), _FromTheSystem)
