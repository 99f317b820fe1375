"""Keras's dataset base classes travel as a stand-in, so that a worker whose code needs no Keras doesn't import it.

A rule of the pickler sends `PyDataset` and `Sequence` as a call. In a worker that has Keras, the call gives the real
class. In any other it gives `StandIn`, which becomes the base of the user's class there.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from feedline.introspection.pickle_walk import Reduced
from feedline.pickling import pickler

# The public name of each base, under `utils` of its package.
BASES = {"keras": "PyDataset", "tf_keras": "Sequence"}


class _Default:
    """A property that gives way to an attribute of the instance, as `Sequence` reserves none of these names."""

    def __init__(self, read: Any) -> None:
        self._read = read

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._read(instance)


class StandIn:
    """What a subclass may use of either base."""

    workers = _Default(lambda dataset: dataset._workers)
    use_multiprocessing = _Default(lambda dataset: dataset._use_multiprocessing)
    max_queue_size = _Default(lambda dataset: dataset._max_queue_size)
    num_batches = _Default(len)

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        self._workers, self._use_multiprocessing, self._max_queue_size = workers, use_multiprocessing, max_queue_size

    def __iter__(self: Any) -> Iterator[Any]:
        count = self.num_batches
        return (self[index] for index in (itertools.count() if count is None else range(count)))

    def on_epoch_begin(self) -> None:
        """Hooks run in the user's process."""

    def on_epoch_end(self) -> None:
        """Hooks run in the user's process."""


def loaded_base(package: str) -> type | None:
    base: type | None = getattr(getattr(sys.modules.get(package), "utils", None), BASES[package], None)
    return base


def _base_or_stand_in(package: str) -> type:
    return loaded_base(package) or StandIn


def _reduce_base(obj: Any) -> Reduced:
    if type(obj) is type and obj.__name__ in BASES.values():
        for package in BASES:
            if obj is loaded_base(package):
                return _base_or_stand_in, (package,)
    return NotImplemented


pickler.RULES.append(_reduce_base)
