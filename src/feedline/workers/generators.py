"""Reseeds the random generators that the user's code can reach, so that a task's draws depend on the task alone."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.pipeline.seeds import HashedSeed, derive
from feedline.transport.generator_kinds import global_generators
from feedline.transport.module_generators import generators_in
from feedline.transport.modules import ImportWatcher
from feedline.transport.shipping import NamedGenerators
from feedline.workers.tensorflow_draws import DIVERSIONS, TensorFlowDraws, divert_loaded

States = list[tuple[Any, Any]]

_TENSORFLOW = TensorFlowDraws()
current = threading.local()  # its `task` is the one that this thread works for


def _seeder(generator: Any) -> Callable[[int], Any]:
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, np.random.Generator):
        return functools.partial(_seed_bits, generator.bit_generator)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(_seed_legacy, generator)
    seeder: Callable[[int], Any] = generator.manual_seed
    return seeder


def _seed_bits(bits: Any, seed: int) -> None:
    bits.__setstate__(type(bits)(HashedSeed(seed)).__getstate__())  # with its seed, from which it spawns


def _seed_legacy(generator: np.random.RandomState, seed: int) -> None:
    try:
        generator.seed(divmod(seed, 1 << 32))
    except TypeError:  # it was made over another bit generator than its usual one
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(kind(HashedSeed(seed)).state)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.__getstate__()
    if not isinstance(generator, np.random.RandomState):
        return generator.get_state()
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # it is read back an item at a time
    return state


def restore(states: States) -> None:
    for generator, state in states:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.__setstate__(state)  # type: ignore[attr-defined]
        else:
            generator.set_state(state)


class LateGenerators:
    """Those in an object that is made while tasks run. Each task seeds them when it first reaches for the object."""

    def __init__(self, name: str, holder: Any) -> None:
        self._seeders = [(derive(name, str(path)), _seeder(generator)) for path, generator in generators_in(holder)]
        self._task: list[int] | None = None

    def catch_up(self) -> None:
        if self._seeders and (task := getattr(current, "task", None)) and task is not self._task:
            self._task = task
            for name, seed in self._seeders:
                seed(task[0] ^ name)


class Generators:
    """The global generators, and those that were found in the user's objects."""

    def __init__(self, found: NamedGenerators) -> None:
        self._found = found
        self._key = 0
        self._list()

    def _list(self) -> None:
        python, numpy, torch = global_generators()
        shared = [("random", python), ("numpy", numpy), ("tensorflow", _TENSORFLOW), ("torch", torch)]
        self._all = [(name, generator) for name, generator in (*shared, *self._found) if generator is not None]
        self._seeders = [(derive(name), _seeder(generator)) for name, generator in self._all]
        self._has_torch = torch is not None

    def _refresh(self) -> None:
        if not self._has_torch and "torch" in sys.modules:
            self._list()

    def reseed(self, *parts: int | str) -> None:
        self._refresh()
        key = self._key = derive(*parts)
        current.task = [key]  # a new object, even for the same key
        for name, seed in self._seeders:
            seed(key ^ name)

    def save(self) -> States:
        self._refresh()
        return [(generator, _state(generator)) for _, generator in self._all]

    def hook_for(self, name: str) -> Callable[[], None] | None:
        """For an `ImportWatcher`: a function that imports a framework itself must find it seeded too."""
        if name in DIVERSIONS:
            return divert_loaded
        return (lambda: global_generators()[2].manual_seed(self._key ^ derive(name))) if name == "torch" else None

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens to the generators inside, their owner finds them as they were."""
        states, watcher, task = self.save(), ImportWatcher(self.hook_for), getattr(current, "task", None)
        sys.meta_path = [watcher, *sys.meta_path]  # a new list, as another thread may be going through the old
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]
            restore(states)
            current.task = task
