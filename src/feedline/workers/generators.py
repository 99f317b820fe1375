"""Reseeds the random generators that the user's code can reach, so that a task's draws depend on the task alone."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.pipeline.seeds import HashedSeed, derive
from feedline.transport.modules import ImportWatcher
from feedline.transport.settings import global_generators
from feedline.transport.shipping import NamedGenerators
from feedline.workers.tensorflow_draws import DIVERSIONS, TensorFlowDraws, divert_loaded

States = list[tuple[Any, Any]]

_TENSORFLOW = TensorFlowDraws()


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(HashedSeed(seed)).state  # type: ignore[arg-type]
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(np.array(divmod(seed, 1 << 32), np.uint32))
        except TypeError:  # it was made over another bit generator than its usual one
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(HashedSeed(seed)).state)
    else:
        generator.manual_seed(seed)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.get_state()


def restore(states: States) -> None:
    for generator, state in states:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


class Generators:
    """The global generators, and those that were found in the user's objects."""

    def __init__(self, found: NamedGenerators) -> None:
        self._found = found
        self._key: tuple[int | str, ...] = ()

    def _all(self) -> NamedGenerators:
        python, numpy, torch = global_generators()
        shared = [("random", python), ("numpy", numpy), ("tensorflow", _TENSORFLOW)]
        return [*shared, *([] if torch is None else [("torch", torch)]), *self._found]

    def reseed(self, *key: int | str) -> None:
        self._key = key
        for name, generator in self._all():
            _seed(generator, derive(*key, name))

    def save(self) -> States:
        return [(generator, _state(generator)) for _, generator in self._all()]

    def hook_for(self, name: str) -> Callable[[], None] | None:
        """For an `ImportWatcher`: a function that imports a framework itself must find it seeded too."""
        if name in DIVERSIONS:
            return divert_loaded
        return (lambda: _seed(global_generators()[2], derive(*self._key, name))) if name == "torch" else None

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens to the generators inside, their owner finds them as they were."""
        states, watcher = self.save(), ImportWatcher(self.hook_for)
        sys.meta_path = [watcher, *sys.meta_path]  # a new list, as another thread may be going through the old
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]
            restore(states)
