"""Plain data: values that hold no behaviour and no resource, so that a copy is as good as the original.

There are three degrees. An *atom* is a number, a string or None. A *literal* is built-in containers of those. *Plain*
data may also hold arrays, paths, dates, enums and dataclasses.
"""

import collections
import copyreg
import dataclasses
import enum
import functools
import io
import logging
import pathlib
import pickle
import re
import types
from typing import Any

import numpy as np

from feedline.introspection.objects import ATOMS
from feedline.introspection.pickle_walk import LEAF, Reduced, walk_as_pickle
from feedline.snapshot.handles import is_shared
from feedline.tensors import is_plain_tensor

_VALUES = (enum.Enum, pathlib.PurePath, np.generic, np.dtype, slice, complex, range)
_VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "uuid"})
_BUILTIN_MODULES = _VALUE_MODULES | {"builtins", "collections", "pathlib", "numpy"}
_BEHAVIOUR = (property, classmethod, staticmethod, types.GetSetDescriptorType, types.MemberDescriptorType)
_COMPILE_PATTERN = copyreg.dispatch_table[re.Pattern](re.compile(""))[0]  # what unpickles a pattern
_HOLDERS = (tuple, collections.OrderedDict, collections.defaultdict, collections.Counter, types.SimpleNamespace)


def _parts_if_plain(builtin_only: bool, obj: Any) -> Reduced:
    """For `walk_as_pickle`, which this ends at the first object that is not plain."""
    kind = type(obj)
    if builtin_only and kind.__module__.partition(".")[0] not in _BUILTIN_MODULES:
        raise pickle.PicklingError
    if is_shared(obj):
        raise pickle.PicklingError
    if issubclass(kind, _VALUES) or kind.__module__ in _VALUE_MODULES or is_plain_tensor(obj):
        return LEAF
    if kind is np.ndarray or kind is np.memmap:
        return list, (obj.ravel().tolist() if obj.dtype.hasobject else (),)
    if not (issubclass(kind, _HOLDERS) or dataclasses.is_dataclass(kind) or kind.__module__ == "argparse"):
        raise pickle.PicklingError
    found = [getattr(obj, "__dict__", None)]
    if isinstance(obj, dict):
        found += obj.items()
    elif isinstance(obj, tuple):
        found += obj
    if dataclasses.is_dataclass(kind):
        found += (getattr(obj, field.name, None) for field in dataclasses.fields(obj))
    return list, (), None, iter(found)


def is_plain(value: object, builtin_only: bool = False) -> bool:
    """Whether the value is plain data through and through.

    Args:
        value: Any object.
        builtin_only: It must also be made of types that the standard pickler sends well.
    """
    if type(value) in ATOMS:
        return True
    if issubclass(type(value), _BEHAVIOUR):
        return False
    return walk_as_pickle(value, functools.partial(_parts_if_plain, builtin_only))


def _only_loggers_and_patterns(obj: object) -> Reduced:
    if type(obj) in (logging.Logger, re.Pattern) or obj is logging.getLogger or obj is _COMPILE_PATTERN:
        return NotImplemented
    raise pickle.PicklingError


def pickle_literal(value: object) -> bytes | None:
    """The pickle of a value that is made only of built-in containers and atoms, loggers and patterns, or else None.

    Most data in a module's globals is of this kind. It needs none of a snapshot's rules, which cost five times as much.
    """
    file = io.BytesIO()
    return file.getvalue() if walk_as_pickle(value, _only_loggers_and_patterns, file) else None
