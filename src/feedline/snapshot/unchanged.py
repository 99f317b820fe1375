"""Tells that a global would be described as it was in the last pass, without pickling it again.

This is for the user's modules that the pipeline's code doesn't lead to. A worker can still import one by a computed
name, so their state must travel. But that is rare, and a large program has many of them.

Most objects are nothing but references to others, and the garbage collector can list those. If every reference under a
global still leads to the same object, nothing has changed. The few objects that keep state in C, such as a small array,
are compared by their own pickles. A global that holds something large, open or shared has no `Fingerprint`, and is
described in every pass.
"""

import collections
import contextvars
import functools
import logging
import pickle
import re
import sys
import threading
import types
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from feedline.introspection import modules
from feedline.introspection.changes import Stamp
from feedline.introspection.objects import ATOMS, reachable, references
from feedline.randomness import has_random_state
from feedline.snapshot import handles, shared_arrays

_MOST_OBJECTS = 5000  # a stamp keeps them alive until the next pass
_PER_THREAD = (threading.local, contextvars.ContextVar)
_CODE = (type, types.FunctionType)
# What a pickle says of these never changes.
_CONSTANT = ATOMS | {
    *(object, types.EllipsisType, types.NotImplementedType, types.CodeType, re.Pattern),
    *(type(threading.Lock()), type(threading.RLock())),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
}
# The built-in classes whose instances show the collector all that can change in them.
_TRANSPARENT = ATOMS | {
    *(object, type, dict, list, tuple, set, frozenset, collections.defaultdict, collections.deque),
    *(collections.OrderedDict, types.SimpleNamespace, types.MappingProxyType, types.GenericAlias, types.UnionType),
    *(types.FunctionType, types.CellType, types.MethodType, types.BuiltinFunctionType, functools.partial),
    *(property, staticmethod, classmethod),
}


class Fingerprint(NamedTuple):
    """All that the description of one global depends on."""

    ids: set[int]  # of the objects under it
    stamp: Stamp
    named: list[Any]  # the classes and functions that travel as their names
    pickles: list[tuple[object, bytes]]  # the objects with state of their own in C

    def is_current(self) -> bool:
        if any(_own_pickle(obj) != pickled for obj, pickled in self.pickles):
            return False
        return self.stamp.is_current() and all(map(modules.has_own_name, self.named))


def fingerprint(value: object, own: Container[str], described: Container[int]) -> Fingerprint | None:
    """Take the fingerprint of a value that has just been described, if it can have one.

    Args:
        value: The value of a global.
        own: The user's modules that a worker can import.
        described: The ids of the objects that have a node in the value's description.
    """

    def is_by_value(module: object) -> bool:
        return module not in own and modules.is_users_module(module)

    def is_named(obj: object) -> bool:
        if not issubclass(type(obj), _CODE) or id(obj) in described:
            return False
        return modules.has_own_name(obj) and not is_by_value(obj.__module__)

    def parts_of(obj: object) -> list[object]:
        if is_named(obj) or _is_constant(obj):
            return []
        return [part for part in references(obj) if type(part) not in ATOMS]

    def is_too_much(obj: object) -> bool:
        if type(obj) is types.FunctionType:  # it may take its globals along
            return is_by_value(obj.__globals__.get("__name__"))
        if type(obj) in _PER_THREAD:  # what it holds travels only if it has a node
            return id(obj) in described
        return _is_large_or_open(obj)

    ids, holders, named, pickles = set[int](), [], [], []
    for obj in reachable([value], parts_of):
        ids.add(id(obj))
        if is_named(obj):
            named.append(obj)
        elif not _is_constant(obj):
            if len(ids) > _MOST_OBJECTS or is_too_much(obj):
                return None
            holders.append(obj)
            if not _is_transparent(type(obj)):
                pickles.append((obj, _own_pickle(obj)))
    if any(len(pickled) >= shared_arrays.LARGE for _, pickled in pickles):
        return None
    return Fingerprint(ids, Stamp(holders), named, pickles)


def _is_constant(obj: object) -> bool:
    """Modules and loggers travel as their names, and the state of a generator travels apart."""
    if type(obj) in _CONSTANT or issubclass(type(obj), (types.ModuleType, logging.Logger)):
        return True
    return has_random_state(obj)


def _is_large_or_open(obj: Any) -> bool:
    """Whether each snapshot has to do something for it, or whether keeping it alive could do harm."""
    kind = type(obj)
    if issubclass(kind, np.ndarray):
        return bool(obj.base is not None or obj.dtype.hasobject or obj.nbytes >= shared_arrays.LARGE)
    if issubclass(kind, (dict, list, tuple, set)) and sys.getsizeof(obj) > 8 * _MOST_OBJECTS:
        return True
    return hasattr(kind, "__del__") or (handles.has_reducer(kind) and not issubclass(kind, type))


def _own_pickle(obj: object) -> bytes:
    try:
        return pickle.dumps(obj)
    except Exception:
        return b""


def _is_transparent(kind: type) -> bool:
    return all(base in _TRANSPARENT or _is_written_in_python(base) for base in kind.__mro__)


def _is_written_in_python(kind: type) -> bool:
    """A class in C that has any state has its own `__new__`."""
    return type(vars(kind).get("__new__")) is not types.BuiltinFunctionType and "__module__" in vars(kind)
