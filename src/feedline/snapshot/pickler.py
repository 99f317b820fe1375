"""The pickler of snapshots, which knows what must not simply be copied on the way to a worker.

For each object it tries, in this order:

1. A name, if the worker has the same thing and a copy would not do: a global generator, `os.environ`, a sentinel.
2. A reducer that is registered with `multiprocessing`, or a rule of `handles.py` if the object is open or shared.
3. The rules of `pickling.Pickler`, and then pickle's own.

On its way it notes what the rest of the snapshot needs to know: the generators, the modules that unpickling will
import, and the large arrays, which it lifts out.
"""

import abc
import functools
import os
import pickle
import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from feedline.introspection import modules
from feedline.introspection.pickle_walk import Writable
from feedline.ipc import codec
from feedline.pickling import cached_functions, destructors
from feedline.pickling.pickler import Pickler, Reduced
from feedline.randomness.kinds import global_generators, has_random_state, random_state_of
from feedline.snapshot import handles, mappings, patches, registered, sentinels, settings, shared_arrays
from feedline.snapshot.sealed import Sealed
from feedline.snapshot.views import Views

_MOST_QUICKENED = 1000  # objects; beyond these they are the data, not what does the work
_BLANK_BASES = (object, tuple, abc.ABC, Generic)


@dataclass
class SnapshotContext:
    """What all the pickles of one snapshot share."""

    sentinels: sentinels.Sentinels
    patches: dict[patches.Place, Any]
    arrays: list[NDArray[np.uint8]] = field(default_factory=list)  # lifted out of the pickles
    sealed: list[Sealed] = field(default_factory=list)
    classes: dict[int, type] = field(default_factory=dict)  # sent by value
    homes: set[str] = field(default_factory=set)  # the modules that the values of globals need
    records: dict[type, bool] = field(default_factory=dict)  # classes that need no rule, and whether to quicken them
    has_cached_methods: Callable[[type], bool] = field(
        default_factory=lambda: functools.cache(cached_functions.has_cached_methods)
    )


class SnapshotPickler(Pickler):
    """Pickles the pipeline, or one part of the user's state.

    Args:
        file: Where the pickle is written.
        context: What it shares with the other pickles of the snapshot.
    """

    issues_tokens = True
    sends_large_results = True

    def __init__(self, file: Writable, context: SnapshotContext) -> None:
        super().__init__(file, (), codec.stays_in_band)
        self.context = context
        self.generators: list[Any] = []
        self.codes: list[types.CodeType] = []  # of the functions that travel by value
        self.homes: set[str] = set()  # the modules that unpickling imports
        self.functions.submodules = self.homes
        self.trail: deque[Any] = deque(maxlen=200)  # the latest objects, one of which is to blame for an error
        self._quickened = 0
        self._views = Views()

    def reducer_override(self, obj: Any) -> Reduced:
        kind = type(obj)
        self.trail.append(obj)
        # Most objects take one of these three ways, past rules that can't apply to them.
        if kind in self.context.records and not self.context.sentinels.may_be_one(obj):
            return self._quicken(obj) if self.context.records[kind] else NotImplemented
        if kind is np.ndarray or kind is np.memmap:
            return self.reduce_array(obj)
        if kind is types.FunctionType and not self.context.patches:
            return self._reduce_code(obj)

        if (named := self.reduce_to_name(obj)) is not NotImplemented:
            return named
        self.generators += random_state_of(obj)
        if kind is types.CodeType:
            self.codes.append(obj)
        if kind is Sealed:
            self.context.sealed.append(obj)
        if (reduced := registered.reduce(obj)) is not NotImplemented:
            return self._noted_as_copy(obj, reduced)
        reduced = handles.reduce_handle(obj)
        if reduced is NotImplemented:
            if issubclass(kind, (type, types.FunctionType, types.ModuleType)):
                reduced = self._reduce_code(obj)
            elif (reduced := super().reducer_override(obj)) is NotImplemented:
                if _is_record(obj) and not self.context.has_cached_methods(kind):
                    self.context.records[kind] = _pickles_by_default(kind)
                if self._quickened < _MOST_QUICKENED and _pickles_by_default(kind):
                    reduced = self._quicken(obj)
        return reduced if kind in self.dispatch_table else self._noted_as_copy(obj, reduced)

    def _noted_as_copy(self, obj: object, reduced: Reduced) -> Reduced:
        """A worker must know a copy for one if it has a `__del__`, or if results are cached under its original."""
        kind = type(obj)
        has_destructor = destructors.has_destructor(kind)
        has_results = self.sends_large_results and not issubclass(kind, type) and self.context.has_cached_methods(kind)
        if reduced is NotImplemented and (has_destructor or has_results):
            reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if has_destructor:
            reduced = destructors.without_destructor(reduced)
        return cached_functions.with_identity(obj, reduced) if has_results else reduced

    def _reduce_code(self, obj: object) -> Reduced:
        """For a function, a class or a module."""
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            self.homes.add(modules.home_of(obj) or "")
        return reduced

    def _quicken(self, obj: Any) -> Reduced:
        """Have the object's attributes set one by one where it arrives. See `_with_quick_attributes`."""
        if self._quickened == _MOST_QUICKENED:
            return NotImplemented
        self._quickened += 1
        return _with_quick_attributes(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))

    def reduce_to_name(self, obj: object) -> Reduced:
        """For an object that the worker has too, and whose copy would not do."""
        for number, shared in enumerate(global_generators()):
            if obj is shared:  # `from random import choice` holds it, and a copy would never be reseeded
                return _global_generator, (number, type(obj))
        if obj is os.environ:
            return getattr, (os, "environ")
        if (reduced := settings.reduce_singleton(obj)) is not NotImplemented:
            return reduced
        if (name := self.sentinel_name(obj)) is not None and not has_random_state(obj):
            self.homes.add(name[0])
            return sentinels.find, name
        if self.context.patches and (place := patches.place_of_original(obj, self.context.patches)) is not None:
            return patches.original, (place,)
        return NotImplemented

    def sentinel_name(self, obj: object) -> sentinels.Name | None:
        """The global that this object is to travel as, if any."""
        return self.context.sentinels.name_of(obj)

    def goes_by_name(self, function: object) -> bool:
        return super().goes_by_name(function) and not has_borrowed_name(function)

    def reduce_array(self, array: NDArray[Any]) -> Reduced:
        """An array is mapped again, made a view of its owner, copied into the pickle, or else lifted out."""
        if (mapped := mappings.reduce_array(array)) is not NotImplemented:
            return mapped
        if (shared := self._views.reduce(array)) is not NotImplemented:
            return shared
        if array.nbytes < shared_arrays.LARGE or array.dtype.hasobject:
            return np.array(array).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        span, offset, strides = shared_arrays.raw_bytes(array)
        self.context.arrays.append(span)
        return np.ndarray, (array.shape, array.dtype, codec.PLACEHOLDER, offset, strides)


def has_borrowed_name(function: object) -> bool:
    """Whether this is a patch that `functools.wraps` has named after a function which an import would give instead."""
    if type(function) is not types.FunctionType:
        return False
    written_in = function.__globals__.get("__name__")
    if written_in in modules.MAIN:
        return True
    return modules.is_users_module(written_in) and not modules.is_users_module(function.__module__)


def _is_record(obj: object) -> bool:
    """Whether it is an instance of a class of the user's that stands on no library's, so that no rule can apply."""
    kind = type(obj)
    if not modules.is_users_module(kind.__module__) or callable(obj):
        return False
    if not all(base in _BLANK_BASES or modules.is_users_module(base.__module__) for base in kind.__mro__):
        return False
    return not handles.has_reducer(kind) and not destructors.has_destructor(kind)


def _pickles_by_default(kind: Any) -> bool:
    """Whether instances are pickled as their `__dict__`, with no say of the class's."""
    return (
        kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and kind.__dictoffset__ != 0
        and not hasattr(kind, "__setstate__")
        and kind not in Pickler.dispatch_table
    )


def _with_quick_attributes(reduced: tuple[Any, ...]) -> Reduced:
    """Unpickling fills `__dict__`, after which CPython takes a slow route to each attribute and method.

    That costs a dataset in pure Python up to a third of its speed. Setting them one by one, as `__init__` does, avoids
    it.
    """
    return (*reduced, _set_attributes) if len(reduced) == 5 and type(reduced[2]) is dict else reduced


def _set_attributes(obj: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if type(name) is str and not hasattr(type(obj), name):
            object.__setattr__(obj, name, value)
        else:  # a property of that name must not be triggered
            vars(obj)[name] = value


def _global_generator(number: int, kind: type) -> Any:
    """Unpickling `kind` has imported the library."""
    return global_generators()[number]
