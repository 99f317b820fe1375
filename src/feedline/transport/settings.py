"""The state of the user's own modules, which a worker that imports them afresh would lack.

That is their plain data (globals, and attributes of their own classes and objects) and their random generators.
"""

import contextlib
import enum
import random
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from feedline.transport.graph import Hop, attributes, parts
from feedline.transport.plain import is_plain

Path = tuple[Hop, ...]

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 64, 500  # of the search for generators under one global
_INERT = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, np.ndarray, str, bytes, int, float)


def global_generators() -> tuple[Any, ...]:
    """Those behind `random.random`, `numpy.random.rand` and `torch.rand`."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return random.random.__self__, np.random.rand.__self__, torch  # type: ignore[attr-defined]


def is_generator(obj: Any) -> bool:
    """Whether this is a random generator of the user's own."""
    torch_generator = getattr(sys.modules.get("torch"), "Generator", random.Random)
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch_generator
    if not issubclass(type(obj), kinds) or isinstance(obj, random.SystemRandom):
        return False
    return not any(obj is shared for shared in global_generators())


def _public(holder: Any) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in attributes(holder).items() if not str(name).startswith("__"))


def plain_settings(module: types.ModuleType, own: Container[str]) -> Iterator[tuple[Path, Any]]:
    for name, value in _public(module):
        if issubclass(type(value), (types.ModuleType, types.FunctionType, enum.EnumMeta)):
            continue
        is_class = issubclass(type(value), type)
        if not is_class and is_plain(value):
            yield (Hop(name),), value
        elif value.__module__ == module.__name__ if is_class else type(value).__module__ in own:
            for inner, setting in _public(value):
                if type(setting) is not types.FunctionType and is_plain(setting):
                    yield (Hop(name), Hop(inner)), setting


def module_generators(module: types.ModuleType) -> Iterator[tuple[Path, Any]]:
    for name, value in _public(module):
        pending: list[tuple[Path, Any]] = [((Hop(name),), value)]
        seen: set[int] = set()
        for path, obj in pending:
            if issubclass(type(obj), _INERT) or id(obj) in seen or len(seen) > _MOST_OBJECTS:
                continue
            seen.add(id(obj))
            if is_generator(obj):
                yield path, obj
            elif len(path) < _DEEPEST and (not issubclass(type(obj), type) or obj.__module__ == module.__name__):
                pending += (
                    ((*path, hop), part)
                    for hop, part in parts(obj, _MOST_ITEMS)
                    if type(hop.name) is int or (type(hop.name) is str and not hop.name.startswith("__"))
                )


def assign(module: types.ModuleType, path: Path, value: Any) -> None:
    """Set a value, unless the place for it exists only in the user's process."""
    holder: Any = module
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        for hop in path[:-1]:
            holder = holder[hop.name] if hop.subscript else getattr(holder, hop.name)
        if path[-1].subscript:
            holder[path[-1].name] = value
        else:
            (type if isinstance(holder, type) else object).__setattr__(holder, path[-1].name, value)
