"""Which objects are random generators, or hold random state in another form.

There are three tiers. *Generators* are what code draws from: Python's, NumPy's two kinds, and a framework's. NumPy's
bit generators and seed sequences are *bare* state, which can be reseeded too. A *key*, as JAX has them, is state that
can't be, since it is a value and not an object that changes. `has_random_state` is true of all three.
"""

import random
import types
from typing import Any, NamedTuple

import numpy as np

from feedline import frameworks

_BARE = (np.random.BitGenerator, np.random.SeedSequence)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_USUAL_IN_A_CLASS = frozenset(
    {str, int, bool, tuple, dict, type(None), property, staticmethod, classmethod, types.FunctionType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType}
)


class ClassAttribute(NamedTuple):
    """A generator that a class holds for all its instances, as MONAI's `Randomizable.R`. Each process has its own."""

    owner: type
    name: str


def global_generators() -> list[Any]:
    """Those behind `random.random` and `numpy.random.rand`, and then those of the frameworks."""
    found = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    for framework in frameworks.imported():
        if (generator := framework.global_generator()) is not None:
            found.append(generator)
    return found


def is_generator(obj: object) -> bool:
    """Whether this is a random generator of the user's own, and so not one of the global ones."""
    if not issubclass(type(obj), _GENERATORS) and not any(each.is_generator(obj) for each in frameworks.imported()):
        return False
    return not isinstance(obj, random.SystemRandom) and not any(obj is shared for shared in global_generators())


def is_key(obj: object) -> bool:
    """Whether this may be a framework's random key."""
    return any(framework.is_key(obj) for framework in frameworks.imported())


def has_random_state(obj: object) -> bool:
    """Whether this is a generator, one of NumPy's bit generators or seed sequences, or a key."""
    kind = type(obj)
    if issubclass(kind, _BARE):
        return True
    if issubclass(kind, _GENERATORS):
        return is_generator(obj)
    for framework in frameworks.imported():  # every search asks this of every object, so it is spelled out
        if framework.is_key(obj):
            return True
        if framework.is_generator(obj):
            return is_generator(obj)
    return False


def random_state_of(obj: Any) -> list[Any]:
    """What a walk over the user's objects is to note on meeting this one, for `seeding.py`."""
    if not issubclass(type(obj), type):
        return [obj] if has_random_state(obj) else []
    found = []
    for owner in obj.__mro__[:-1]:  # the last is `object`
        for name, value in list(vars(owner).items()):
            if type(value) not in _USUAL_IN_A_CLASS and is_generator(value):
                found.append(ClassAttribute(owner, name))
    return found


def numbered(found: list[Any]) -> list[tuple[str, Any]]:
    """Name what a walk has noted, in the same order.

    A name decides the draws, and saved states resume on those. So generators are counted apart from the rest.
    """
    named = []
    generators = others = 0
    for obj in found:
        if is_generator(obj):
            named.append((str(generators), obj))
            generators += 1
        else:
            named.append((f"state {others}", obj))
            others += 1
    return named
