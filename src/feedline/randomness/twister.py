"""Seeds NumPy's global generator in half the time that its `seed` takes, and to the very same state.

A `flat_map` is seeded for each input, so there this is the largest cost. NumPy spends half of it on checking the seed.
Python's generator is the same Mersenne Twister, seeded by the same algorithm, so one of those is seeded instead and its
words are copied over. Neither library promises where its words lie. That is checked once, and if they are not found
there, NumPy's own `seed` is used.
"""

import _random
import ctypes
import functools
import sys
from typing import Any

import numpy as np

from feedline.randomness.state import Seeder, seeder

_WORD, _WORDS = 4, 624 * 4  # bytes. NumPy keeps its position in one word after the rest, and Python before them.


def quick_seeder(generator: Any) -> Seeder:
    """As `seeder`, for a `RandomState`."""
    if type(generator._bit_generator) is np.random.MT19937 and _has_known_layout():
        return _Copier(generator).seed
    return seeder(generator)


class _Copier:
    def __init__(self, generator: Any) -> None:
        self._generator, self._bits, self._seed_slowly = generator, generator._bit_generator, seeder(generator)
        self._scratch = _random.Random(0)
        self._source = _memory(id(self._scratch) + object.__basicsize__ + _WORD, _WORDS)
        self._state = _memory(self._bits.ctypes.state_address, _WORDS + _WORD)
        self._as_seeded = b""

    def seed(self, seed: int) -> None:
        high, low = divmod(seed, 1 << 32)
        # Python drops a last word that is 0. And the user's code may have put in another bit generator.
        if not low or self._generator._bit_generator is not self._bits:
            self._seed_slowly(seed)
            return
        if self._state.tobytes() != self._as_seeded:
            self._generator.seed(0)  # rewinds its position, and drops the normal that a draw may have left over
        self._scratch.seed(low << 32 | high)
        self._state[:_WORDS] = self._source
        self._as_seeded = self._state.tobytes()

    def finds_words(self) -> bool:
        """Whether both states lie where they are expected. It only reads."""
        _, words, position, *_ = self._generator.get_state()
        of_numpy = np.array([*words, position], np.uint32)
        of_python = np.array(self._scratch.getstate()[:-1], np.uint32)
        return self._state.tobytes() == of_numpy.tobytes() and self._source.tobytes() == of_python.tobytes()


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


@functools.cache
def _has_known_layout() -> bool:
    is_room = _random.Random.__basicsize__ >= object.__basicsize__ + _WORD + _WORDS
    return sys.implementation.name == "cpython" and is_room and _Copier(np.random.RandomState(0)).finds_words()
