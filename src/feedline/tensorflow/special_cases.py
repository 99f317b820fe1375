"""What any pipeline needs if its code uses TensorFlow. `frameworks.py` says how the core comes to ask.

Most of it is for random ops, which are made to draw from the running task. `randomness/diversions.py` explains how.
"""

import pickle
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from feedline.errors import private
from feedline.frameworks import Framework
from feedline.pickling.pickler import Reduced
from feedline.randomness.diversions import DIVERTED, Diversion, DrawInTrace, Draws
from feedline.snapshot.settings import Setting, getter_and_setter

_CONTEXT = "tensorflow.python.eager.context"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_FIELDS = "tensorflow.python.framework.extension_type_field"
_GENERATORS = "tensorflow.python.ops.stateful_random_ops"
_MOST_SEEDS = 1000  # each draw leaves a kernel in TensorFlow's cache

_seeds_drawn: set[int] = set()
_drawing_functions: weakref.WeakSet[Any] = weakref.WeakSet()


class SpecialCases(Framework):
    compilers = ("tensorflow",)
    plugins = ("tensorflow_text", "tensorflow_io")

    def reduce(self, obj: Any) -> Reduced:
        kind = type(obj)
        if kind.__module__ == _FIELDS and obj is sys.modules[_FIELDS].ExtensionTypeField.NO_DEFAULT:
            return getattr, (sys.modules[_FIELDS].ExtensionTypeField, "NO_DEFAULT")  # it is compared by identity
        if kind.__module__ == _FUNCTIONS and kind.__name__ == "Function":  # without its traces, which don't pickle
            return obj._clone(obj.python_function).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented

    def settings(self) -> list[Setting]:
        return [
            getter_and_setter("tensorflow", "config.functions_run_eagerly", "config.run_functions_eagerly"),
            Setting("tensorflow.python.framework.ops", lambda ops: ops._numpy_style_slicing, _write_numpy_behavior),
        ]

    def diversions(self) -> list[Diversion]:
        return [
            Diversion(_CONTEXT, "", "global_seed", _global_seed),
            Diversion(_CONTEXT, "", "set_global_seed", _set_global_seed),
            Diversion(_CONTEXT, "", "internal_operation_seed", _operation_seed),
            Diversion("tensorflow.python.framework.random_seed", "", "get_seed", _op_seeds),
            Diversion(_FUNCTIONS, "Function", "__call__", _call_function),
            Diversion(_GENERATORS, "Generator", "__init__", _make_generator),
            Diversion(_GENERATORS, "Generator", "skip", _skip),
        ]


def _write_numpy_behavior(ops: ModuleType, is_enabled: bool) -> None:
    if is_enabled:
        sys.modules["tensorflow"].experimental.numpy.experimental_enable_numpy_behavior()


def _global_seed(draws: Draws, original: object) -> int:
    return draws.task_seed


def _op_seeds(draws: Draws, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A kernel that is cached for this seed has moved on from its first draw, so a replay needs a new one."""
    draws.note_draw()
    if not draws.has_drawn:
        if draws.task_seed in _seeds_drawn or len(_seeds_drawn) >= _MOST_SEEDS:
            context = private(sys.modules[_CONTEXT], "context", "tensorflow")()
            private(context, "clear_kernel_cache", "tensorflow")()
            _seeds_drawn.clear()
        _seeds_drawn.add(draws.task_seed)
        draws.has_drawn = True
    return original(*args, **kwargs)


def _set_global_seed(draws: Draws, original: Callable[..., Any], seed: Any) -> None:
    """`tf.random.set_seed` inside a task seeds the rest of that task, and not the process."""
    draws.note_draw()
    if seed is not None:
        DIVERTED.manual_seed(int(seed))


def _operation_seed(draws: Draws, original: object) -> int:
    return draws.rng.randint(0, 2**31 - 1)


def _call_function(draws: Draws, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` runs as a graph, unless it turns out to draw."""
    if function not in _drawing_functions:
        nested, draws.is_tracing = draws.is_tracing, True
        try:
            return original(function, *args, **kwargs)
        except DrawInTrace:
            _drawing_functions.add(function)
        finally:
            draws.is_tracing = nested
    draws.note_draw()
    args, kwargs = sys.modules["tensorflow"].nest.map_structure(_as_argument, (args, kwargs))
    return function.python_function(*args, **kwargs)


def _as_argument(value: object) -> Any:
    return sys.modules["tensorflow"].constant(value) if isinstance(value, (np.ndarray, np.generic)) else value


def _make_generator(draws: Draws, original: Callable[..., Any], generator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(generator, *args, **kwargs)
    draws.own_generators.append(generator)


def _skip(draws: Draws, original: Callable[..., Any], generator: Any, delta: Any) -> Any:
    """`tf.random.Generator` asks this for the state of each draw."""
    if not draws.supplies(generator):
        return original(generator, delta)
    state = [draws.rng.getrandbits(63) for _ in range(generator.state.shape[0])]
    return sys.modules["tensorflow"].constant(state, "int64")
