"""Finds the random generators that a dataset's code can reach, and the objects in which it may keep other state.

It runs in every worker before the first batch, beside datasets of millions of objects, so it runs none of the user's
code and looks at only the first items of a container of data.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from feedline.introspection import modules
from feedline.introspection.code import closure_of, nested_code
from feedline.introspection.objects import attributes, walk
from feedline.randomness import global_generators
from feedline.torch import stored

GLOBAL_NAMES = ("random", "numpy", "torch")

_MOST_OBJECTS, _MOST_ITEMS, _GLANCE = 5000, 1024, 8
_CONTAINERS = (dict, OrderedDict, list, tuple, deque)
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_DEAD_ENDS = (*_DATA, data.DataLoader, torch.optim.Optimizer)  # the last two lead only to the rest of the program


class Generators(dict[str, Any]):
    """Generators and epoch counters, by their paths."""

    def states(self) -> dict[str, Any]:
        return {path: stored.state_of(generator) for path, generator in self.items()}

    def set_states(self, states: dict[str, Any]) -> None:
        """Those that it doesn't name stay as they are."""
        for path in states.keys() & self.keys():
            stored.set_state(self[path], states[path])

    @contextlib.contextmanager
    def borrowed(self, states: dict[str, Any]) -> Iterator[None]:
        present = self.states()
        self.set_states(states)
        try:
            yield
        finally:
            self.set_states({path: state for path, state in present.items() if path in states})


def named_globals() -> Generators:
    return Generators(zip(GLOBAL_NAMES, global_generators()))


class Survey(NamedTuple):
    """Each is keyed by the path that the user would write."""

    generators: dict[str, Any]
    holders: dict[str, Any]  # datasets, and objects of the user's own classes
    others: dict[str, Any]  # the objects of libraries
    epochs: dict[str, stored.EpochCounter]


def survey(**roots: Any) -> Survey:
    found = Survey({}, {}, {}, {})
    seen = {id(shared) for shared in global_generators()}
    for path, obj in walk(roots.items(), _parts_worth_a_look):
        if len(seen) >= _MOST_OBJECTS:
            break
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if stored.can_save(obj):
            found.generators[path] = obj
            continue
        kind = type(obj)
        if issubclass(kind, data.Dataset) or _is_users(kind):
            found.holders[path] = obj
        elif kind.__module__ != "builtins" and not issubclass(kind, type):
            found.others[path] = obj
        if path in found.holders or path in found.others:
            found.epochs.update({f"{path}.{name}": each for name, each in stored.epoch_counters(obj)})
    return found


def _parts_worth_a_look(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if not stored.can_save(obj):
        yield from (part for part in _parts(path, obj) if not issubclass(type(part[1]), _DEAD_ENDS))


def _parts(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    kind = type(obj)
    if kind is types.FunctionType:
        yield from _variables(path, obj)
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        yield f"{path}.__self__", obj.__self__
        yield f"{path}.__func__", getattr(obj, "__func__", None)
    elif kind is functools.partial:
        yield from ((f"{path}.{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif issubclass(kind, type | types.ModuleType):
        if _is_users(obj):
            yield from ((f"{obj.__name__}.{name}", part) for name, part in vars(obj).items())
    elif kind in _CONTAINERS:
        if not _holds_only_data(obj, 3):
            items = obj.items() if issubclass(kind, dict) else enumerate(obj)
            yield from ((f"{path}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS))
    else:
        yield from ((f"{path}.{name}", part) for name, part in attributes(obj).items())
        yield from _of_class(kind)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _of_class(kind: type) -> list[tuple[str, Any]]:
    """The user's own classes among its bases, and the generators of the others, such as MONAI's `Randomizable.R`."""
    found: list[tuple[str, Any]] = []
    for base in kind.__mro__:
        if _is_users(base):
            found.append((base.__name__, base))
        else:
            found += ((f"{base.__name__}.{name}", part) for name, part in vars(base).items() if stored.can_save(part))
    return found


def _holds_only_data(container: Any, depth: int) -> bool:
    """Whether it is long, and its first items are numbers, strings and arrays, or containers of those."""
    if depth == 3 and len(container) <= 8 * _GLANCE:
        return False
    items = itertools.islice(container.values() if isinstance(container, dict) else container, _GLANCE)
    return all(
        issubclass(type(item), _DATA)
        or (type(item) in _CONTAINERS and (not depth or _holds_only_data(item, depth - 1)))
        for item in items
    )


def _variables(path: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function has captured and, if it is the user's, the globals that it names."""
    yield from ((f"{path}.{name}", value) for name, value in closure_of(function).items())
    yield f"{path}.__defaults__", function.__defaults__
    if _is_users(function):
        for code in nested_code(function.__code__):
            yield from ((f"{function.__module__}.{name}", function.__globals__.get(name)) for name in code.co_names)


def _is_users(code: Any) -> bool:
    """Whether a module, class or function is neither installed nor Python's."""
    return _is_users_module(modules.home_of(code) or "")


@functools.cache
def _is_users_module(name: str) -> bool:
    return name in ("__main__", "__mp_main__") or modules.is_own_file(getattr(sys.modules.get(name), "__file__", None))
