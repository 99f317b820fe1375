"""Which objects are random generators, or hold random state in another form.

There are three tiers. *Generators* are what code draws from: Python's, NumPy's two kinds, and torch's. NumPy's bit
generators and seed sequences are *bare* state, which can be reseeded too. A JAX key is state that can't be, since it is
a value and not an object that changes. `has_random_state` is true of all three.
"""

import random
import sys
import types
from typing import Any, NamedTuple

import numpy as np

_LARGEST_KEY_ARRAY = 4096  # items; a larger array of unsigned integers is data
_BARE = (np.random.BitGenerator, np.random.SeedSequence)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_KINDS = (*_BARE, *_GENERATORS)
_OTHER_KINDS = ("Generator", "PRNGKeyArray", "ArrayImpl")  # torch's and JAX's
_USUAL_IN_A_CLASS = frozenset(
    {str, int, bool, tuple, dict, type(None), property, staticmethod, classmethod, types.FunctionType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType}
)


class ClassAttribute(NamedTuple):
    """A generator that a class holds for all its instances, as MONAI's `Randomizable.R`. Each process has its own."""

    owner: type
    name: str


def global_generators() -> tuple[Any, ...]:
    """Those behind `random.random`, `numpy.random.rand` and `torch.rand`."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return random.random.__self__, np.random.rand.__self__, torch  # type: ignore[attr-defined]


def is_of_torch(obj: object) -> bool:
    """Whether this is a `torch.Generator`."""
    return issubclass(type(obj), getattr(sys.modules.get("torch"), "Generator", ()))


def is_generator(obj: object) -> bool:
    """Whether this is a random generator of the user's own, and so not one of the global ones."""
    if not (issubclass(type(obj), _GENERATORS) or is_of_torch(obj)) or isinstance(obj, random.SystemRandom):
        return False
    return not any(obj is shared for shared in global_generators())


def is_jax_key(obj: Any) -> bool:
    """Whether this may be a JAX key. The older kind of key, and Flax's count of draws, are plain unsigned integers."""
    kind = type(obj)
    if kind.__name__ == "PRNGKeyArray":
        return kind.__module__.startswith("jax")
    if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax"):
        return bool(obj.dtype == np.uint32 and obj.size <= _LARGEST_KEY_ARRAY)
    return False


def has_random_state(obj: object) -> bool:
    """Whether this is a generator, one of NumPy's bit generators or seed sequences, or a JAX key."""
    kind = type(obj)
    if not issubclass(kind, _KINDS) and kind.__name__ not in _OTHER_KINDS and kind.__base__ in (object, None):
        return False  # the quick answer for most objects
    return issubclass(kind, _BARE) or is_generator(obj) or is_jax_key(obj)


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
