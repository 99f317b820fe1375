"""Finds the random generators in the globals of the user's own modules, and says where each one stands.

The path serves twice. It is the generator's name, from which its seeds are derived, so the order and the bounds of this
search decide the draws. And a worker follows it to put the generator that travelled in the place of the one that its
own import made.
"""

import enum
import logging
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.introspection.objects import Hop, parts, walk
from feedline.randomness.kinds import has_random_state

Path = tuple[Hop, ...]

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 6, 256, 500  # of the search under one global
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.EnumMeta)
# Nearly every module has a logger, and each logger leads to all the others.
_INERT = (np.ndarray, str, bytes, int, float, type(None), logging.Logger, re.Pattern)
_BARREN = (*_CODE, *_INERT)
_BARREN_TYPES = frozenset({*_BARREN, bool})  # a quicker test, which leaves out subclasses


def generators_in(value: object, root: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The generators in the value, nearest first and within bounds, each with its path from `root`."""

    def parts_of(path: Path, obj: object) -> Iterator[tuple[Path, Any]]:
        is_another_class = issubclass(type(obj), type) and obj is not value
        if is_another_class or len(path) >= _DEEPEST or issubclass(type(obj), _BARREN):
            return
        for hop, part in parts(obj, _MOST_ITEMS, _BARREN_TYPES):
            if type(hop.name) is int or (type(hop.name) is str and hop.name[:2] != "__"):
                yield (*path, hop), part

    return ((path, obj) for path, obj in walk([(root, value)], parts_of, _MOST_OBJECTS) if has_random_state(obj))


def find(module: types.ModuleType, thorough: bool) -> Iterator[tuple[Path, Any]]:
    """The generators that are globals of the module and, with `thorough`, those inside its globals and classes."""
    for name, value in list(vars(module).items()):
        if issubclass(type(value), _BARREN) or name[:2] == "__":
            continue
        if not thorough:
            if has_random_state(value):
                yield (Hop(name),), value
        elif not issubclass(type(value), type) or value.__module__ == module.__name__:
            yield from generators_in(value, (Hop(name),))
