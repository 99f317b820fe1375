"""Cloudpickle, mended where a script's own classes would not survive the trip or would be damaged by the return.

A worker never runs the script, so the script's functions and classes travel by value. What a worker can import travels
by name.

A class that has travelled by value must not come back that way: cloudpickle would write the worker's copy of its
methods over the original's. So a snapshot gives each such class a token, which is its id in the user's process, and
from then on both sides name it by that. A fork needs no snapshot for this, since every class has the same id there.

Everything here is done in `reducer_override`, the hook that pickle offers to subclasses. Nothing of cloudpickle's is
replaced.
"""

import dataclasses
import enum
import functools
import importlib
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

import cloudpickle
import numpy as np

from feedline import frameworks
from feedline.introspection import modules
from feedline.introspection.code import SINGLE_DISPATCH
from feedline.introspection.objects import all_classes, attributes
from feedline.introspection.pickle_walk import Reduced as Reduced
from feedline.introspection.pickle_walk import Reducer, Writable, reduce_as_pickle
from feedline.pickling import cached_functions, destructors
from feedline.pickling.functions import FunctionReducer

# Tried on classes, and on every object of no other rule. Adapters and forks add what only they need.
RULES: list[Reducer] = []

# A class that travels by value is known afterwards by a token. Sent back by value, it would overwrite the original.
_by_token: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()

# Sentinels are compared by identity, so a copy of one would pass for a field's real default.
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY")}


class Call:
    """Unpickles as the result of calling a function with these arguments."""

    def __init__(self, function: Callable[..., object], *arguments: object, **keywords: object) -> None:
        self._reduced = functools.partial(function, **keywords), arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles with protocol 5, by the rules of this package.

    Args:
        file: Where the pickle is written.
        known: The ids of the classes that the receiver has been sent before.
        buffer_callback: As for `pickle.Pickler`.
    """

    issues_tokens = False
    sends_large_results = False  # of cached functions

    def __init__(
        self, file: Writable, known: Container[int], buffer_callback: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.known = known
        self.classes: dict[int, type] = {}
        self.functions = FunctionReducer()

    def reducer_override(self, obj: Any) -> Reduced:
        """Pickle asks this about every object but built-in containers, numbers and strings."""
        kind = type(obj)
        if issubclass(kind, type):
            return self.reduce_class(obj)
        if kind is types.CodeType:  # cloudpickle would drop its file's name, which errors must give
            return marshal.loads, (marshal.dumps(obj),)
        if kind is types.FunctionType:
            return self.reduce_function(obj)
        if kind is cached_functions.CACHED_FUNCTION and not self.goes_by_name(obj):
            return cached_functions.reduce(obj, self.sends_large_results)
        if id(obj) in _SENTINELS:
            return getattr, (dataclasses, _SENTINELS[id(obj)])
        if kind is not types.ModuleType and issubclass(kind, types.ModuleType):  # as `torch.backends` is
            return _reduce_module(obj)
        if (reduced := self.apply_rules(obj)) is not None:
            return reduced
        for framework in frameworks.imported():
            if (reduced := framework.reduce(obj)) is not NotImplemented:
                return reduced
        return _reduce_decorated(obj) if callable(obj) else NotImplemented

    def reduce_function(self, function: types.FunctionType) -> Reduced:
        """By name if the receiver can import it, and otherwise by value."""
        if self.goes_by_name(function):
            return NotImplemented
        if function.__code__ is SINGLE_DISPATCH:
            parts = vars(function)
            return functools.singledispatch, (parts["__wrapped__"],), dict(parts["registry"]), None, None, _register_all
        return self.functions.reduce(function, self.home_for(function))

    def goes_by_name(self, function: object) -> bool:
        """Whether the receiver gets this function by importing it."""
        name = function.__module__
        if not isinstance(name, str) or name == "__main__" or is_sent_by_value(name):
            return False
        return modules.look_up(name, getattr(function, "__qualname__", "<unnamed>")) is function

    def home_for(self, function: types.FunctionType) -> types.ModuleType | None:
        """The module whose globals it is to use where it arrives. The user's functions take theirs along."""
        module = modules.module_of(function)
        if module is None or modules.is_users_module(module.__name__) or is_sent_by_value(module.__name__):
            return None
        return module

    def apply_rules(self, obj: object) -> Reduced | None:
        """What the first of `RULES` that knows this object makes of it."""
        for rule in RULES:
            if (reduced := rule(obj)) is not NotImplemented:
                return reduced
        return None

    def reduce_class(self, cls: type) -> Reduced:
        """By token if the receiver has it, by name if it can import it, and otherwise by value."""
        if cls is np.ndarray:
            return NotImplemented
        if id(cls) in self.known:
            return _class_of, (id(cls),)
        if cls in _received:
            return _class_of, (_received[cls],)
        reduced = self.apply_rules(cls) or super().reducer_override(cls)
        if reduced is NotImplemented and type(cls.__module__) is not str:  # as with plum's functions
            raise TypeError(f"a pickle of {cls.__name__} can't be loaded, as its __module__ is no plain string")
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if hasattr(type(cls), "__struct_fields__"):
            raise TypeError(f"a copy of a msgspec.Struct has no fields, so define {cls.__name__} in a module")
        make, arguments, state, _, _, set_state = reduced
        if isinstance(cls, enum.EnumMeta):
            members = _member_attributes(cls)
        else:
            members = {}
            # Without them its instances would pickle in another form.
            if "__slots__" in vars(cls) and not issubclass(cls, tuple):
                arguments[3]["__slots__"] = vars(cls)["__slots__"]
        token = None
        if self.issues_tokens:
            token = id(cls)
            self.classes[token] = _by_token[token] = cls
        return make, arguments, (set_state, state, members, token), None, None, _finish_class


def _reduce_decorated(obj: object) -> Reduced:
    """A decorator's object may pickle as its function's name, which leads nowhere if that is in the script."""
    found = attributes(obj)
    home = found.get("__module__")
    if "__wrapped__" not in found or not isinstance(home, str) or not (home == "__main__" or is_sent_by_value(home)):
        return NotImplemented
    reduced = reduce_as_pickle(obj)
    return (object.__new__, (type(obj),), found, None, None, _set_each) if isinstance(reduced, str) else reduced


def _set_each(obj: object, found: dict[str, Any]) -> None:
    for name, value in found.items():
        object.__setattr__(obj, name, value)


def _member_attributes(enumeration: Any) -> dict[str, dict[str, Any]]:
    """What an enum's `__init__` has set on each member, which cloudpickle leaves out."""
    return {
        name: {attribute: value for attribute, value in vars(member).items() if not attribute.endswith("_")}
        for name, member in enumeration.__members__.items()
    }


def _finish_class(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]], int | None]) -> None:
    """Fill a class that came by value. Cloudpickle gives the same class object each time that one arrives."""
    set_state, state, members, token = parts
    if token is not None and cls in _received and not members:  # it is the class of an earlier pass, used again
        for name, value in list(vars(cls).items()):
            if name not in state[0] and name[:1] != "_" and type(value) is not types.MemberDescriptorType:
                delattr(cls, name)
    was_guarded = isinstance(vars(cls).get("__del__"), destructors.Guard)
    set_state(cls, state)
    if was_guarded:  # a copy from an earlier pass may still be alive
        destructors.guard(cls)
    for name, values in members.items():
        if name in cls.__members__:
            vars(cls[name]).update(values)
    if token is not None and _by_token.get(token) is not cls:
        _by_token[token], _received[cls] = cls, token


def _class_of(token: int) -> type:
    if token not in _by_token:  # named by a fork of the user's process, in which it has the same address
        found = next((cls for cls in all_classes() if id(cls) == token), None)
        if found is None:
            raise LookupError("its class no longer exists in this process")
        _by_token[token] = found
    return _by_token[token]


def by_token(cls: type) -> Reduced:
    """How a fork of the user's process pickles a class that it inherited."""
    return _class_of, (id(cls),)


def known_tokens() -> Container[int]:
    """The classes that forked workers have named, which they so know by their tokens."""
    return _by_token


def received_classes() -> list[type]:
    """The classes that have come to this process by value."""
    return list(_received)


def is_sent_by_value(module_name: str) -> bool:
    """Whether the module, or a package above it, is registered with cloudpickle."""
    return any(f"{module_name}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value())


def _reduce_module(module: types.ModuleType) -> Reduced:
    """Cloudpickle knows only modules of the plain type. A library's stand-in may not know its own name."""
    names = [getattr(module, "__name__", ""), *sys.modules.copy()]
    for name in names:
        if sys.modules.get(name) is module:
            return importlib.import_module, (name,)
    return NotImplemented


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
