"""Cloudpickle, mended where a script's own classes would not survive the trip or would be damaged by the return."""

import dataclasses
import enum
import functools
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

import cloudpickle
import numpy as np

from feedline.tensors import is_plain_tensor, reduce_tensor

Reduced = Any  # what `__reduce__` returns, or NotImplemented

# Tried on every object of no other rule, in both directions. Adapters add those that a framework needs.
RULES: list[Callable[[Any], Reduced]] = []

# A class that travels by value is known afterwards by a token. Sent back by value, it would overwrite the original.
_by_token: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()

_DISPATCHER = functools.singledispatch(print).__code__  # type: ignore[attr-defined]
_CACHED_FUNCTION = type(functools.cache(int))
_TF_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_TF_FIELDS = "tensorflow.python.framework.extension_type_field"
# Sentinels are compared by identity, so a copy of one would pass for a field's real default.
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY")}


def _submodules(code: types.CodeType, values: Any) -> list[Any]:
    """Those that the code may reach through a package. Cloudpickle's own search reads every name in `sys.modules`."""
    modules = (value for value in values if isinstance(value, types.ModuleType))
    names = [module.__name__ for module in modules if getattr(module, "__package__", None)]
    packages = len(names)
    for package in names:
        names += filter(sys.modules.__contains__, (f"{package}.{name}" for name in code.co_names))
    return [sys.modules[name] for name in names[packages:]]


def _rebound(function: Any, **replacements: Any) -> Any:
    """A copy that sees other globals, which leaves the original as it is for everybody else."""
    return types.FunctionType(function.__code__, {**function.__globals__, **replacements})


@functools.cache
def _function_reducer() -> Any:
    reducer = cloudpickle.Pickler._dynamic_function_reduce
    get_state = _rebound(reducer.__globals__["_function_getstate"], _find_imported_submodules=_submodules)
    return _rebound(reducer, _function_getstate=get_state)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`known` holds the ids of the classes that the receiver has been sent before."""

    issues_tokens = False

    def __init__(self, file: Any, known: Container[int], buffer_callback: Callable[[Any], Any] | None = None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self.known = known
        self.classes: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Reduced:
        kind = type(obj)
        if issubclass(kind, type):
            return self.reduce_class(obj)
        if kind is types.CodeType:  # cloudpickle would drop its file's name, which errors must give
            return marshal.loads, (marshal.dumps(obj),)
        if (
            kind is types.FunctionType
            and "registry" in vars(obj)
            and obj.__code__ is _DISPATCHER
            and not _is_importable(obj)
        ):
            return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register_all
        if is_plain_tensor(obj):  # torch would pickle the whole storage behind a view, and slowly
            return reduce_tensor(obj)
        if kind is _CACHED_FUNCTION and not _is_importable(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if id(obj) in _SENTINELS:
            return getattr, (dataclasses, _SENTINELS[id(obj)])
        if kind.__module__ == _TF_FIELDS and obj is sys.modules[_TF_FIELDS].ExtensionTypeField.NO_DEFAULT:
            return getattr, (sys.modules[_TF_FIELDS].ExtensionTypeField, "NO_DEFAULT")
        if kind.__module__ == _TF_FUNCTIONS and kind.__name__ == "Function":  # without its traces, which don't pickle
            return obj._clone(obj.python_function).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return self.apply_rules(obj) or super().reducer_override(obj)

    def _dynamic_function_reduce(self, function: Any) -> Reduced:
        """Cloudpickle calls this for a function that travels by value."""
        return _function_reducer()(self, function)

    def apply_rules(self, obj: Any) -> Reduced | None:
        for rule in RULES:
            if (reduced := rule(obj)) is not NotImplemented:
                return reduced
        return None

    def reduce_class(self, cls: type) -> Reduced:
        if cls is np.ndarray:
            return NotImplemented
        if id(cls) in self.known:
            return _class_of, (id(cls),)
        if cls in _received:
            return _class_of, (_received[cls],)
        reduced = self.apply_rules(cls) or super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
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


def _member_attributes(enumeration: Any) -> dict[str, dict[str, Any]]:
    return {
        name: {attribute: value for attribute, value in vars(member).items() if not attribute.endswith("_")}
        for name, member in enumeration.__members__.items()
    }


def _finish_class(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]], int | None]) -> None:
    set_state, state, members, token = parts
    if token is not None and cls in _received and not members:  # it is the class of an earlier pass, used again
        for name, value in list(vars(cls).items()):
            if name not in state[0] and name[:1] != "_" and type(value) is not types.MemberDescriptorType:
                delattr(cls, name)
    set_state(cls, state)
    for name, attributes in members.items():
        if name in cls.__members__:
            vars(cls[name]).update(attributes)
    if token is not None and _by_token.get(token) is not cls:
        _by_token[token], _received[cls] = cls, token


def _class_of(token: int) -> type:
    return _by_token[token]


def received_classes() -> list[type]:
    return list(_received)


def _is_importable(function: Any) -> bool:
    name = function.__module__
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return False
    found = sys.modules.get(name)
    for part in getattr(function, "__qualname__", "<unnamed>").split("."):
        found = getattr(found, part, None)
    return found is function


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
