"""Seeded permutations of any length that can be read at any position, in bounded memory."""

import contextlib
import functools
import math
import threading

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import HashedSeed, generator

Positions = NDArray[np.int64]

TABLE_LIMIT = 1 << 20  # up to here a 4 MB table is faster than arithmetic
_ROUNDS = 6


class Tables(dict[tuple[int, int], NDArray[np.int32]]):
    """The permutations last used by one owner. They are dropped together when a third would be one too many."""

    def __init__(
        self,
        lock: contextlib.AbstractContextManager[object] | None = None,
        room: int = 1 << 17,
        longest: int = TABLE_LIMIT,
    ) -> None:
        self.entries, self.room = 0, room  # it has room for at least so many entries
        self.longest = longest  # a longer permutation is computed, and is another one than its table would be
        self.lock = lock or threading.Lock()  # or each thread would make the table

    def __reduce__(self) -> tuple[type["Tables"], tuple[None, int, int]]:
        return Tables, (None, self.room, self.longest)

    def __missing__(self, name: tuple[int, int]) -> NDArray[np.int32]:
        length, seed = name
        if self.entries >= max(2 * length, self.room):
            self.clear()
            self.entries = 0
        table = np.arange(length, dtype=np.int32)
        # RandomState, because NumPy promises never to change its algorithms.
        np.random.RandomState(generator(seed).bit_generator).shuffle(table)
        self[name] = table
        self.entries += max(length, 1024)
        return table


_shared = Tables(contextlib.nullcontext(), 3 * TABLE_LIMIT)  # a fork would inherit a lock as it is


def permute(positions: Positions, length: int, seed: int, tables: Tables = _shared) -> Positions:
    """Where each of `positions` goes in the permutation of `range(length)` that `seed` names."""
    if length <= tables.longest:
        with tables.lock:
            table = tables[length, seed]
        return table.take(positions).astype(np.int64)
    moved = _feistel(positions, length, seed)
    # The cipher permutes a slightly larger square: walk on from whatever lands outside.
    while (outside := moved >= length).any():
        moved[outside] = _feistel(moved[outside], length, seed)
    return moved


def inverse(permutation: Positions) -> Positions:
    """Where each number is in the permutation."""
    places = np.empty_like(permutation)
    places[permutation] = np.arange(len(permutation))
    return places


@functools.lru_cache(maxsize=64)
def _round_keys(seed: int) -> list[np.uint64]:
    return list(HashedSeed(seed).generate_state(_ROUNDS, np.uint64))


def _feistel(positions: Positions, length: int, seed: int) -> Positions:
    side = np.uint64(math.isqrt(length - 1) + 1)
    # In place, and with `x - x // side * side` for `x % side`: NumPy divides by one number several times as fast.
    right = positions.astype(np.uint64)
    left = right // side
    right -= left * side
    mixed, spare = np.empty_like(right), np.empty_like(right)
    for round_key in _round_keys(seed):
        np.bitwise_xor(right, round_key, out=mixed)
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= np.right_shift(mixed, np.uint64(32), out=spare)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        mixed >>= np.uint64(8)
        left += mixed
        np.floor_divide(left, side, out=spare)
        spare *= side
        left -= spare
        left, right = right, left
    return (left * side + right).astype(np.int64)
