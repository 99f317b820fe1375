"""Makes the random ops of TensorFlow and Keras draw from the task that is running on this thread.

Their state is spread over cached kernels, traced graphs and variables, where it can't be reseeded cheaply, or at all
without harm to a model in the same process. So the few functions that they all draw through are diverted instead:
`DIVERSIONS` lists them. On a thread that runs no task, each does what it did before.

This is not in `feedline.tensorflow`, since it must act for any function that uses TensorFlow, whichever loader runs it,
and without importing TensorFlow first.
"""

import functools
import random
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import private

_MOST_KEYS = 1000  # each draw leaves a kernel in TensorFlow's cache

_local = threading.local()
_keys_drawn: set[int] = set()
_diverted: set[str] = set()
_drawing_functions: weakref.WeakSet[Any] = weakref.WeakSet()


class _DrawInTrace(BaseException):
    """Breaks off a trace, which would keep the seeds of whichever task came first."""


class _Task:
    """The draws of one task: its key, and a Python generator that makes seeds from that."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.has_drawn = self.in_function = False
        self.own_generators: list[Any] = []  # which the task seeded itself, and so may rely on

    @functools.cached_property
    def rng(self) -> random.Random:
        return random.Random(self.key)

    def draws_for(self, generator: object) -> bool:
        """Note a draw from this generator, and say whether the task is to supply it."""
        self.note_draw()
        return not any(generator is own for own in self.own_generators)

    def note_draw(self) -> None:
        _local.draws = getattr(_local, "draws", 0) + 1
        if self.in_function:
            raise _DrawInTrace


def _global_seed(task: _Task, original: object) -> int:
    return task.key


def _op_seeds(task: _Task, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A kernel that is cached for this key has moved on from its first draw, so a replay needs a new one."""
    task.note_draw()
    if not task.has_drawn:
        if task.key in _keys_drawn or len(_keys_drawn) >= _MOST_KEYS:
            context = private(sys.modules["tensorflow.python.eager.context"], "context", "tensorflow")()
            private(context, "clear_kernel_cache", "tensorflow")()
            _keys_drawn.clear()
        _keys_drawn.add(task.key)
        task.has_drawn = True
    return original(*args, **kwargs)


def _set_global_seed(task: _Task, original: Any, seed: Any) -> None:
    """`tf.random.set_seed` inside a task seeds the rest of that task, and not the process."""
    task.note_draw()
    if seed is not None:
        _local.task = _Task(int(seed))


def _operation_seed(task: _Task, original: object) -> int:
    return task.rng.randint(0, 2**31 - 1)


def _call_function(task: _Task, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` runs as a graph, unless it turns out to draw."""
    if function not in _drawing_functions:
        nested, task.in_function = task.in_function, True
        try:
            return original(function, *args, **kwargs)
        except _DrawInTrace:
            _drawing_functions.add(function)
        finally:
            task.in_function = nested
    task.note_draw()
    args, kwargs = sys.modules["tensorflow"].nest.map_structure(_as_argument, (args, kwargs))
    return function.python_function(*args, **kwargs)


def _as_argument(value: object) -> Any:
    return sys.modules["tensorflow"].constant(value) if isinstance(value, (np.ndarray, np.generic)) else value


def _make_generator(task: _Task, original: Any, generator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(generator, *args, **kwargs)
    task.own_generators.append(generator)


def _make_seed_generator(task: _Task, original: Any, generator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(generator, *args, **kwargs)
    if private(generator, "_initial_seed", "keras") is not None:
        task.own_generators.append(generator)


def _skip(task: _Task, original: Any, generator: Any, delta: Any) -> Any:
    """`tf.random.Generator` asks this for the state of each draw."""
    if not task.draws_for(generator):
        return original(generator, delta)
    state = [task.rng.getrandbits(63) for _ in range(generator.state.shape[0])]
    return sys.modules["tensorflow"].constant(state, "int64")


def _next_seed(task: _Task, original: Any, generator: Any, ordered: bool = True) -> Any:
    """Keras's `SeedGenerator` asks this for the seed of each draw."""
    if not task.draws_for(generator):
        return original(generator, ordered)
    seed = [task.rng.getrandbits(30), task.rng.getrandbits(30)]
    operations = getattr(generator.backend, "ops", generator.backend)  # older releases keep them at the top
    return operations.convert_to_tensor(seed, dtype=generator.state.dtype)


# For each module: the class in it, if any, the function, and what a task calls in its place.
DIVERSIONS: dict[str, list[tuple[str, str, Callable[..., Any]]]] = {
    "tensorflow.python.eager.context": [
        ("", "global_seed", _global_seed),
        ("", "set_global_seed", _set_global_seed),
        ("", "internal_operation_seed", _operation_seed),
    ],
    "tensorflow.python.framework.random_seed": [("", "get_seed", _op_seeds)],
    "tensorflow.python.eager.polymorphic_function.polymorphic_function": [("Function", "__call__", _call_function)],
    "tensorflow.python.ops.stateful_random_ops": [
        ("Generator", "__init__", _make_generator),
        ("Generator", "skip", _skip),
    ],
    "keras.src.random.seed_generator": [
        ("SeedGenerator", "__init__", _make_seed_generator),
        ("SeedGenerator", "next", _next_seed),
    ],
}


def _in_tasks(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `replacement` on a thread with a task, and `original` on any other."""

    @functools.wraps(original)
    def either(*args: object, **kwargs: object) -> Any:
        task = getattr(_local, "task", None)
        return original(*args, **kwargs) if task is None else replacement(task, original, *args, **kwargs)

    return either


def divert(name: str) -> None:
    """Divert the functions of a module that has been imported. It is an error if this release has moved one."""
    if name in _diverted:
        return
    package = name.partition(".")[0]
    wrapped = []
    for class_name, function, replacement in DIVERSIONS[name]:
        owner = sys.modules[name]
        if class_name:
            owner = private(owner, class_name, package)
        wrapped.append((owner, function, _in_tasks(replacement, private(owner, function, package))))
    _diverted.add(name)
    for owner, function, wrapper in wrapped:
        setattr(owner, function, wrapper)


def _divert_package(package: str) -> None:
    module = sys.modules[package]
    if module is None or getattr(module.__spec__, "_initializing", False):
        return
    # What has no version is not the library, but a folder of its name. Keras 2 draws through TensorFlow.
    version = str(getattr(module, "__version__", ""))
    if version and not (package == "keras" and version.startswith("2.")):
        for name in DIVERSIONS:
            if name.startswith(f"{package}."):
                if name not in sys.modules:
                    private(None, name, package)
                divert(name)
    _diverted.add(package)


class TensorFlowDraws:
    """Has the methods of a torch generator."""

    def manual_seed(self, key: int) -> None:
        for package in ("tensorflow", "keras"):
            if package in sys.modules and package not in _diverted:
                _divert_package(package)
        _local.task = _Task(key)

    def draws(self) -> int:
        """How often tasks on this thread have drawn."""
        return getattr(_local, "draws", 0)

    def get_state(self) -> _Task | None:
        return getattr(_local, "task", None)

    def set_state(self, task: _Task | None) -> None:
        _local.task = task
