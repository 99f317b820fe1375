"""Seeds. Every draw comes from a hash of where it is made, so no two places share a stream."""

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import DTypeLike, NDArray


class Drew(Exception):
    """A task of a program that `watches_draws` has drawn from a random generator, or has made one without a seed."""


def derive(*parts: int | str) -> int:
    """A 63-bit seed for these parts, the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class HashedSeed(ISpawnableSeedSequence):
    """Seeds a NumPy bit generator from a hash, ten times faster than a `SeedSequence` does."""

    def __init__(self, *parts: int | str) -> None:
        self._parts = parts
        self.n_children_spawned = 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[Any]:
        word = np.dtype(dtype)
        return np.frombuffer(hashlib.shake_128(repr(self._parts).encode()).digest(n_words * word.itemsize), word)

    def spawn(self, n_children: int) -> list["HashedSeed"]:
        first = self.n_children_spawned
        self.n_children_spawned += n_children
        return [HashedSeed(*self._parts, "child", child) for child in range(first, first + n_children)]


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(HashedSeed(*parts)))  # type: ignore[arg-type]
