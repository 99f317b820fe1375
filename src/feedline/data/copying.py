"""Copies of samples. The user's code may change an object after handing it over, so whatever keeps one copies it.

`copy_value` is the one function for that. It copies arrays and the built-in containers itself, as those are most of
all samples. What becomes of any other object is up to a *policy*:

    `copy_object`          a deep copy. This is the default.
    `copy_unless_common`   the same, but what many samples point to stays shared. For samples that a list holds.
    `copy_only_tensors`    no copy. For letting go of a buffer, where nobody else has the sample.

A deep copy is made by pickling, so that it is what a worker process would have sent. Only handles stay shared:
objects that can't be pickled, or that release something in `__del__`. `uncopied.py` watches those.
"""

import copy
import copyreg
import datetime
import decimal
import enum
import io
import mmap
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from feedline.data.uncopied import uncopied
from feedline.tensors import is_plain_tensor

IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None), *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})

_NEVER_COPIED = (
    PurePath, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, enum.Enum, range,
    np.number, np.datetime64, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType,
)  # fmt: skip
_LIBRARIES_OF_CONSTANTS = ("pyarrow", "tokenizers")  # their objects are dear to copy, and are not filled again
_MANY_HOLDERS = 16  # references to one object, from which on it is no part of any one sample
_HUGE = 16 << 20  # bytes

Policy = Callable[[Any], Any]


def copy_object(value: Any) -> Any:
    """The policy that shares nothing but handles and constants."""
    if (twin := _direct_copy(value)) is not NotImplemented:
        return twin
    return _Copier(()).copy(value)


def copy_unless_common(value: Any) -> Any:
    """The policy that leaves alone what many samples point to, such as the video that they are clips of."""
    if sys.getrefcount(value) > _MANY_HOLDERS and not is_plain_tensor(value):
        return value
    return _copy_own_attributes(value)


def copy_only_tensors(value: Any) -> Any:
    """The policy that copies no object but a tensor, which like an array may be a row of a larger one."""
    return value.clone() if is_plain_tensor(value) else value


def copy_value(value: Any, policy: Policy = copy_object) -> Any:
    """A copy that later changes to the value can't reach.

    Args:
        value: A sample, or any part of one.
        policy: Copies each object in it that is neither an array nor a built-in container.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is tuple:
        return tuple([copy_value(item, policy) for item in value])
    if kind is dict:
        return {key: copy_value(item, policy) for key, item in value.items()}
    if kind is np.ndarray:
        return copy_object(value) if value.dtype.hasobject else value.copy()
    if kind is list:
        if IMMUTABLE.issuperset(map(type, value)):
            return value.copy()
        return [copy_value(item, policy) for item in value]
    if isinstance(value, tuple) and hasattr(kind, "_make") and not hasattr(value, "__dict__"):
        return kind._make(copy_value(tuple(value), policy))
    return policy(value)


def copy_stored(sample: Any) -> Any:
    """The copy of a sample that a list holds. The sample itself is copied however often the list has it."""
    if type(sample) in (tuple, dict, list):
        return copy_value(sample, copy_unless_common)
    return copy_value(sample, _copy_own_attributes)


def _copy_own_attributes(value: Any) -> Any:
    attributes = getattr(value, "__dict__", None)
    if not attributes or _is_constant(value):
        return copy_object(value)
    common = [each for each in attributes.values() if sys.getrefcount(each) > _MANY_HOLDERS]
    if IMMUTABLE.issuperset(map(type, common)):
        return copy_object(value)
    return _Copier(common).copy(value)


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, _NEVER_COPIED) or kind is object:  # a bare object is a sentinel
        return True
    return kind.__module__.partition(".")[0] in _LIBRARIES_OF_CONSTANTS


def _direct_copy(value: Any) -> Any:
    """The copy of an object that need not be taken apart for it, or NotImplemented."""
    kind = type(value)
    if is_plain_tensor(value):
        return value.clone()
    if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
        return np.array(value, order="C")
    if kind is memoryview:
        return np.array(value).data
    if _is_constant(value):
        return value
    if hasattr(kind, "__deepcopy__"):
        try:
            return copy.deepcopy(value)
        except Exception:  # whether it can travel is for the pickler to say
            return uncopied(value)
    if hasattr(kind, "__del__"):  # a copy would close or delete what the other still uses
        return uncopied(value)
    return NotImplemented


def _is_huge_and_frozen(value: Any) -> bool:
    """An array that nobody can write to, such as a mapped file, and that is too large to be one sample's."""
    if not isinstance(value, np.ndarray) or value.nbytes < _HUGE or value.dtype.hasobject:
        return False
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return value is None or type(value) is bytes or (type(value) is mmap.mmap and memoryview(value).readonly)


def _holds_nothing(reduced: tuple[Any, ...]) -> bool:
    """Whether this is the pickle of a sentinel: an instance that has nothing but its identity."""
    is_bare = reduced[0] is copyreg.__newobj__ and len(reduced[1]) == 1  # type: ignore[attr-defined]
    return is_bare and all(part is None for part in reduced[2:])


class _Copier(pickle.Pickler):
    """Copies an object of any class by pickling it. Unlike `copy.deepcopy`, it gets past a lock or an open file."""

    def __init__(self, shared: Iterable[Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._shared = {id(each) for each in shared}
        self._ready: list[Any] = []  # what goes into the copy as it is, and not through the pickle

    def copy(self, value: Any) -> Any:
        try:
            self.dump(value)
            self._file.seek(0)
            return _Builder(self._file, self._ready).load()
        except Exception:  # it is a handle of some kind
            return uncopied(value)

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._shared or type(value) in IMMUTABLE:
            return None
        self._ready.append(value)
        return len(self._ready) - 1

    def reducer_override(self, value: Any) -> Any:
        if value is _ready_made:
            return NotImplemented
        twin = value if _is_huge_and_frozen(value) else _direct_copy(value)
        if twin is NotImplemented:
            try:
                reduced = value.__reduce_ex__(4)
            except Exception:
                reduced = "a handle"
                uncopied(value)
            if not isinstance(reduced, str) and not _holds_nothing(reduced):  # a string names a singleton
                return reduced
            twin = value
        self._ready.append(twin)
        return _ready_made, (len(self._ready) - 1,)


def _ready_made(number: int) -> Any:
    """Only a name in the pickle, for which `_Builder` puts in its own look-up."""
    raise NotImplementedError


class _Builder(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, ready: list[Any]) -> None:
        super().__init__(file)
        self._ready = ready

    def persistent_load(self, number: int) -> Any:
        return self._ready[number]

    def find_class(self, module: str, name: str) -> Any:
        if name == _ready_made.__name__:
            return self._ready.__getitem__
        return super().find_class(module, name)
