"""Finds the random generators in the globals of the user's own modules, and says where each one stands."""

import contextlib
import enum
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from feedline.errors import ShippingError
from feedline.introspection.objects import Hop, parts
from feedline.randomness.kinds import has_random_state

Path = tuple[Hop, ...]

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 256, 500  # of the search under one global
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.EnumMeta)
_INERT = (np.ndarray, str, bytes, int, float, type(None))
_BARREN = frozenset({*_CODE, *_INERT, bool})


def _walk(
    root: Path, value: Any, deepest: int, enters: Callable[[Any], bool], but: Container[type] = _CODE
) -> Iterator[tuple[Path, Any]]:
    """The value and, nearest first and within bounds, what lies in it. `enters` is asked after each is given."""
    pending, seen = [(root, value)], set[int]()
    for path, obj in pending:
        if issubclass(type(obj), _CODE):
            continue
        yield path, obj
        if len(path) < deepest and id(obj) not in seen and len(seen) < _MOST_OBJECTS and enters(obj):
            seen.add(id(obj))
            pending += (
                ((*path, hop), part)
                for hop, part in parts(obj, _MOST_ITEMS, but)
                if type(hop.name) is int or (type(hop.name) is str and hop.name[:2] != "__")
            )


def _globals(module: types.ModuleType) -> list[tuple[Path, Any]]:
    return [
        ((Hop(name),), value)
        for name, value in list(vars(module).items())
        if not issubclass(type(value), _CODE)
        and name[:2] != "__"
        and not (issubclass(type(value), type) and value.__module__ != module.__name__)
    ]


def generators_in(value: Any, root: Path = (), deepest: int = _DEEPEST) -> Iterator[tuple[Path, Any]]:
    def enters(obj: Any) -> bool:
        return not issubclass(type(obj), _INERT) and (obj is value or not issubclass(type(obj), type))

    for path, obj in _walk(root, value, deepest, enters, _BARREN):
        if type(obj) not in (dict, list, tuple) and has_random_state(obj):
            yield path, obj


def find(module: types.ModuleType, thorough: bool) -> Iterator[tuple[Path, Any]]:
    for root, value in _globals(module):
        yield from generators_in(value, root, _DEEPEST if thorough else 1)


def assign(module: types.ModuleType, path: Path, value: Any) -> None:
    """Set a value, unless the place for it exists only in the user's process."""
    holder: Any = module
    with contextlib.suppress(AttributeError, LookupError, TypeError, ShippingError):
        for name, subscript in path[:-1]:
            holder = holder[name] if subscript else getattr(holder, name)
        name, subscript = path[-1]
        if subscript:
            holder[name] = value
        elif isinstance(holder, type):
            type.__setattr__(holder, name, value)
        else:
            object.__setattr__(holder, name, value)
