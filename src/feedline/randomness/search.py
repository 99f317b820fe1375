"""Finds the random generators in the globals of the user's own modules, and says where each one stands."""

import contextlib
import enum
import logging
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.errors import ShippingError
from feedline.introspection.objects import Hop, parts
from feedline.randomness.kinds import has_random_state

Path = tuple[Hop, ...]

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 256, 500  # of the search under one global
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.EnumMeta)
# Nearly every module has a logger, and each logger leads to all the others.
_INERT = (np.ndarray, str, bytes, int, float, type(None), logging.Logger, re.Pattern)
_BARREN = (*_CODE, *_INERT)
_BARREN_TYPES = frozenset({*_BARREN, bool})  # a quicker test, which leaves out subclasses


def generators_in(value: object, root: Path = (), deepest: int = _DEEPEST) -> Iterator[tuple[Path, Any]]:
    """The generators in the value, nearest first and within bounds, each with its path from `root`."""
    pending, seen = [(root, value)], set[int]()
    for path, obj in pending:
        kind = type(obj)
        if issubclass(kind, _BARREN):
            continue
        if has_random_state(obj):
            yield path, obj
        is_another_class = issubclass(kind, type) and obj is not value
        if is_another_class or len(path) >= deepest or id(obj) in seen or len(seen) >= _MOST_OBJECTS:
            continue
        seen.add(id(obj))
        for hop, part in parts(obj, _MOST_ITEMS, _BARREN_TYPES):
            if type(hop.name) is int or (type(hop.name) is str and hop.name[:2] != "__"):
                pending.append(((*path, hop), part))


def find(module: types.ModuleType, thorough: bool) -> Iterator[tuple[Path, Any]]:
    """The generators that are globals of the module and, with `thorough`, those inside its globals and classes."""
    for name, value in list(vars(module).items()):
        if type(value) in _BARREN_TYPES or name[:2] == "__":
            continue
        if not thorough:
            if has_random_state(value):
                yield (Hop(name),), value
        elif not issubclass(type(value), type) or value.__module__ == module.__name__:
            yield from generators_in(value, (Hop(name),))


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
