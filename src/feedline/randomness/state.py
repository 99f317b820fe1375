"""Seeds, saves and restores each kind of random generator, as cheaply as its library allows.

Seeding is done for every task, and always in place, since the user's code holds the generator itself or one of its
bound methods. A state from here is for this process's memory only; checkpoints have a form of their own.
"""

import functools
import random
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.random import BitGenerator, RandomState, SeedSequence

from feedline.frameworks import FrameworkGenerator
from feedline.order.seeds import HashedSeed
from feedline.tensors import is_tensor

Seeder = Callable[[int], object]
# What holds random state, and can be seeded and restored in place.
StateHolder = random.Random | RandomState | BitGenerator | SeedSequence | FrameworkGenerator
States = list[tuple[Any, Any]]  # generators, each with its state

_MOST_WORDS = 1 << 24  # of a Mersenne Twister, over which an `Origin` looks: noise for a batch of images
_NUMPY_1 = np.__version__.startswith("1.")


def holder_of_state(generator: Any) -> StateHolder:
    """A NumPy `Generator` is only a front for its bit generator, which several may share."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def seeder(generator: StateHolder) -> Seeder:
    """A function that seeds this generator with a 64-bit number. It takes what `holder_of_state` gives."""
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, BitGenerator):
        return functools.partial(_seed_bits, generator)
    if isinstance(generator, RandomState):
        return functools.partial(_seed_legacy, generator)
    if isinstance(generator, SeedSequence):
        return functools.partial(_seed_children, generator, state_of(generator))
    return generator.manual_seed


def _seed_bits(bits: Any, seed: int) -> None:
    """With its seed sequence, from which it spawns."""
    if _NUMPY_1:
        bits.__init__(HashedSeed(seed))
    else:
        bits.__setstate__(type(bits)(HashedSeed(seed)).__getstate__())


def _seed_legacy(generator: RandomState, seed: int) -> None:
    try:
        generator.seed(divmod(seed, 1 << 32))
    except TypeError:  # it was made over another bit generator than its usual one
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(kind(HashedSeed(seed)).state)


def _seed_children(sequence: Any, state: tuple[Any, ...], seed: int) -> None:
    """Only what it spawns is to change. `default_rng(sequence)` gives the same draws each time, as in a plain loop."""
    entropy, children, pool, pool_size, spawn_key, *rest = state
    sequence.__setstate__((entropy, children, pool, pool_size, (*spawn_key, seed), *rest))


def state_of(generator: StateHolder) -> Any:
    """All that `restore` needs, including how many children a seed sequence has spawned."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, BitGenerator):
        sequence: Any = generator.seed_seq
        spawned = state_of(sequence) if isinstance(sequence, SeedSequence) else None
        return generator.state, sequence, spawned
    if isinstance(generator, SeedSequence):
        return _state_of_sequence(generator)
    if not isinstance(generator, RandomState):
        return generator.get_state()
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # it is read back an item at a time
    return state


def _state_of_sequence(sequence: Any) -> tuple[Any, ...]:
    """In the order of its `__setstate__`, which is the only way to change it."""
    return sequence.entropy, sequence.n_children_spawned, sequence.pool, sequence.pool_size, sequence.spawn_key


def save(generators: list[Any]) -> States:
    """Each generator with its state."""
    return [(generator, state_of(generator)) for generator in generators]


def restore(states: States) -> None:
    """Put the generators back as `save` found them."""
    for generator, state in states:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, BitGenerator):
            _restore_bits(generator, *state)
        elif isinstance(generator, SeedSequence):
            generator.__setstate__(state)  # type: ignore[attr-defined]
        else:
            generator.set_state(state)


def _restore_bits(bits: Any, state: dict[str, Any], sequence: Any, spawned: tuple[Any, ...] | None) -> None:
    if spawned is not None:
        sequence.__setstate__(spawned)
    if _NUMPY_1:
        bits.__init__(sequence)
        bits.state = state
    else:
        bits.__setstate__((state, sequence))


def fingerprint(generator: StateHolder) -> Hashable:
    """A hashable value that is equal for two generators if they will draw alike."""
    if isinstance(generator, BitGenerator):
        return _frozen(generator.state)
    return _frozen(state_of(generator))


class Origin:
    """A generator's state at one moment, from which to tell later what has been done to it."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._fingerprint = generator, fingerprint(generator)
        self._knows_seed = hasattr(generator, "initial_seed")
        self._then = generator.initial_seed() if self._knows_seed else _bits_state(generator)

    def is_unmoved(self) -> bool:
        return fingerprint(self._generator) == self._fingerprint

    def has_only_drawn(self) -> bool:
        """Whether draws alone are known to have led to its present state, and no new seed."""
        if self._knows_seed:
            return bool(self._generator.initial_seed() == self._then)
        now, then = _bits_state(self._generator), self._then
        if now["bit_generator"] == "MT19937":
            return _twister_follows(now, then)
        constant = now["state"].keys() & {"inc", "key"}  # draws leave PCG's increment and Philox's key as they are
        return any(np.array_equal(now["state"][name], then["state"][name]) for name in constant)


def _bits_state(generator: Any) -> dict[str, Any]:
    """As a NumPy bit generator has it. Python's generator is a Mersenne Twister too."""
    if isinstance(generator, random.Random):
        *words, position = random.Random.getstate(generator)[1]
        return {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
    state: dict[str, Any] = getattr(generator, "_bit_generator", generator).state
    return state


def _twister_follows(now: Any, then: Any) -> bool:
    """Nothing in its state stays, so its next three words are looked for among those that follow the earlier state."""
    twister = np.random.MT19937(0)
    twister.state = now
    wanted = twister.random_raw(3)
    twister.state = then
    words = twister.random_raw(2)
    for _ in range(0, _MOST_WORDS, 1 << 16):
        words = np.concatenate([words[-2:], twister.random_raw(1 << 16)])
        if any(np.array_equal(words[place : place + 3], wanted) for place in np.flatnonzero(words == wanted[0])):
            return True
    return False


def _frozen(state: object) -> Hashable:
    """A state made of tuples and bytes, so that it can be a key."""
    if isinstance(state, dict):
        return _frozen(tuple(state.values()))
    if isinstance(state, (tuple, list)):
        if all(type(item) is int for item in state):
            return tuple(state)
        return tuple(map(_frozen, state))
    if isinstance(state, np.ndarray) or is_tensor(state):
        return np.asarray(state).tobytes()
    return state


class OpenCV:
    """This thread's generator in OpenCV, which can be seeded but not read."""

    @staticmethod
    def is_loaded() -> bool:
        """Whether `cv2` has been imported, and to its end."""
        return hasattr(sys.modules.get("cv2"), "setRNGSeed")

    @staticmethod
    def seed(seed: int) -> None:
        sys.modules["cv2"].setRNGSeed(seed % 2**31)

    @staticmethod
    def draw() -> int:
        """One number from it, which is the only way to learn anything of its state."""
        return int(sys.modules["cv2"].randu(np.zeros(1, np.int32), 0, 2**31 - 1).item())
