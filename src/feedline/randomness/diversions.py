"""Makes a framework draw from the task that is running on this thread, where it has no generator to seed.

The random state of TensorFlow and Keras is spread over cached kernels, traced graphs and variables, where it can't be
reseeded cheaply, or at all without harm to a model in the same process. So the few functions that all their draws go
through are *diverted* instead: on a thread that runs a task, another function is called in their place, and takes its
seeds from the task's `Draws`. On any other thread each does what it did before.

The frameworks' special cases say which functions those are, and what takes their place.
"""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from feedline import frameworks
from feedline.errors import private
from feedline.frameworks import Framework

_local = threading.local()  # its `draws` are those of this thread's task, and `count` is how many its tasks have made
_diverted: set[str] = set()  # packages


class Diversion(NamedTuple):
    """A function or method of a framework's, and what a task calls in its place."""

    module: str
    class_name: str  # empty for a function of the module
    function: str
    replacement: Callable[..., Any]  # is given the task's `Draws` and the original, and then the call's arguments


class DrawInTrace(BaseException):
    """Breaks off the tracing of a graph, which would keep the seeds of whichever task came first."""


class Draws:
    """The draws of one task: its seed, and a Python generator that makes seeds from that."""

    def __init__(self, task_seed: int) -> None:
        self.task_seed = task_seed
        self.has_drawn = self.is_tracing = False
        self.own_generators: list[object] = []  # which the task seeded itself, and so may rely on

    @functools.cached_property
    def rng(self) -> random.Random:
        return random.Random(self.task_seed)

    def supplies(self, generator: object) -> bool:
        """Note a draw from this generator, and say whether the task is to supply it."""
        self.note_draw()
        return not any(generator is own for own in self.own_generators)

    def note_draw(self) -> None:
        _local.count = DIVERTED.count() + 1
        if self.is_tracing:
            raise DrawInTrace


class _Diverted:
    """Stands for all the diverted functions, so that they are seeded, saved and restored as one more generator."""

    def manual_seed(self, task_seed: int) -> None:
        _local.draws = Draws(task_seed)

    def count(self) -> int:
        """How often tasks on this thread have drawn."""
        return getattr(_local, "count", 0)

    def get_state(self) -> Draws | None:
        return getattr(_local, "draws", None)

    def set_state(self, draws: Draws | None) -> None:
        _local.draws = draws


DIVERTED = _Diverted()


def divert(framework: Framework) -> None:
    """Divert its functions, unless that was done before. It is an error if this release has moved one."""
    package = framework.package
    if package in _diverted:
        return
    wrapped = []
    for module, class_name, function, replacement in framework.diversions():
        owner = sys.modules.get(module) or private(None, module, package)
        if class_name:
            owner = private(owner, class_name, package)
        wrapped.append((owner, function, _in_tasks(replacement, private(owner, function, package))))
    _diverted.add(package)
    for owner, function, wrapper in wrapped:
        setattr(owner, function, wrapper)


@contextlib.contextmanager
def seeded(task_seed: int) -> Iterator[None]:
    """Give this thread's diverted draws a seed, where no other generator is to be seeded."""
    for framework in frameworks.imported():
        divert(framework)
    outer = DIVERTED.get_state()
    DIVERTED.manual_seed(task_seed)
    try:
        yield
    finally:
        DIVERTED.set_state(outer)


def _in_tasks(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `replacement` on a thread with a task, and `original` on any other."""

    @functools.wraps(original)
    def either(*args: object, **kwargs: object) -> Any:
        draws = getattr(_local, "draws", None)
        return original(*args, **kwargs) if draws is None else replacement(draws, original, *args, **kwargs)

    return either
