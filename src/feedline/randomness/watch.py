"""Notices that a task has drawn random numbers, so that `.cache()` doesn't keep one epoch's draws for ever.

A draw shows in one of three ways: a generator's state has moved, a count has gone up (diverted draws, and uses of a
`per_worker` object with generators), or a new generator has taken entropy from the system.

A false alarm does no harm, as the cache then compares the elements that other seeds give.
"""

import contextlib
import ctypes
import random
from collections.abc import Iterator

import numpy as np

from feedline.order.seeds import Drew
from feedline.randomness import entropy
from feedline.randomness.diversions import DIVERTED
from feedline.randomness.kinds import global_generators
from feedline.randomness.seeding import LateGenerators
from feedline.randomness.state import OpenCV, StateHolder, fingerprint

_MT19937_BYTES = 625 * 4


def _glance(generator: StateHolder) -> object:
    """As `fingerprint`, but quick for the global generators, which are looked at twice for each sample."""
    if type(generator) is random.Random:
        return generator.getstate()
    bits = getattr(generator, "_bit_generator", None)
    if type(bits) is np.random.MT19937:  # its `state` copies the 624 words one by one
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return fingerprint(generator)


class DrawWatch:
    """Watches generators from each `begin` to the next `end`, so that reseeding in between is no draw.

    Args:
        own: The user's generators. The global ones are always watched.
    """

    def __init__(self, own: list[StateHolder]) -> None:
        self._own = own
        self._before: list[object] | None = None
        self._next_of_opencv: int | None = None
        self._has_drawn = False

    @contextlib.contextmanager
    def over_task(self) -> Iterator[None]:
        """Raises `Drew` afterwards. Inside the task, that would pass for the failure of a sample."""
        with entropy.LISTENING:
            yield
            self.end()
        if self._has_drawn:
            raise Drew("the code before .cache() has drawn from a random generator")

    def begin(self) -> None:
        """OpenCV's state can't be read, so it is given one whose next draw is known."""
        self._before = self._look()
        if OpenCV.is_loaded():
            seed = OpenCV.draw()
            OpenCV.seed(seed)
            self._next_of_opencv = OpenCV.draw()
            OpenCV.seed(seed)

    def end(self) -> None:
        if self._before is not None:
            self._has_drawn |= self._look() != self._before
            self._has_drawn |= self._next_of_opencv is not None and OpenCV.draw() != self._next_of_opencv
        self._before = None

    def _look(self) -> list[object]:
        generators = global_generators() + self._own
        sequences = [getattr(generator, "seed_seq", None) for generator in generators]
        spawned = [getattr(sequence, "n_children_spawned", 0) for sequence in sequences]
        counts = DIVERTED.count(), LateGenerators.uses, entropy.count
        return [*map(_glance, generators), spawned, counts, OpenCV.is_loaded()]
