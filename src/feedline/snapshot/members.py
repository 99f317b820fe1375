"""One way to read and write the parts of a module, class, function, container or object.

`module_state.py` describes an object by its `members`, and `module_restorer.py` brings the worker's own up to date with
`put` and `remove`. Neither runs a `__setattr__` of the user's, so a frozen dataclass is updated like any other object.

The members of a plain object or container are its `introspection.objects.parts`. This adds what only a restore needs:
a function's slots and closure, what each thread has for itself, and what of a module or class to leave alone.
"""

import collections
import contextvars
import enum
import operator
import threading
import types
from collections.abc import Container
from typing import Any, NamedTuple

from feedline.introspection.code import closure_of
from feedline.introspection.modules import namespace_of
from feedline.introspection.objects import Hop, attributes
from feedline.pickling import destructors
from feedline.snapshot.plain import is_plain

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)

_FUNCTION_SLOTS = ("__defaults__", "__kwdefaults__", "__module__", "__name__", "__qualname__")
_slots_of = operator.attrgetter(*_FUNCTION_SLOTS)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_LAYOUT = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Variable(NamedTuple):
    """The key of a variable in a function's closure."""

    name: str


def members(obj: Any) -> dict[Any, Any]:
    """By key. What Python itself keeps in a module or class is left out."""
    kind = type(obj)
    if kind is types.FunctionType:
        return _members_of_function(obj)
    if kind in MAPPINGS:
        return dict(obj)
    if kind is list:
        return dict(enumerate(obj))
    if issubclass(kind, types.ModuleType):
        return globals_of(obj)
    if issubclass(kind, type):
        found = attributes(obj)
        if type(found.get("__del__")) is destructors.Guard:
            found["__del__"] = found["__del__"].destructor
        return {name: value for name, value in found.items() if _is_state_of_class(name, value)}
    if kind is contextvars.ContextVar:
        return {"value": obj.get()} if obj in contextvars.copy_context() else {}
    if kind is threading.local:  # settings travel. Where there is a connection, each thread is to make its own.
        return dict(vars(obj)) if is_plain(vars(obj)) else {}
    if issubclass(kind, enum.Enum):
        return {name: value for name, value in vars(obj).items() if not name.endswith("_")}
    return attributes(obj)


def globals_of(module: types.ModuleType, but: Container[str] = ()) -> dict[str, Any]:
    """The members of a module, except those that are named in `but`."""
    everything = namespace_of(module).copy().items()
    return {name: value for name, value in everything if name not in but and _is_state_of_module(module, name, value)}


def _slots_as_made(function: types.FunctionType) -> tuple[Any, ...]:
    """What `_FUNCTION_SLOTS` hold in a function that has just been made from its code."""
    code = function.__code__
    return None, None, function.__globals__.get("__name__"), code.co_name, code.co_qualname


def _members_of_function(function: types.FunctionType) -> dict[Any, Any]:
    """Without the slots that follow from its code, so that most functions have no members."""
    found: dict[Any, Any] = {}
    slots, as_made = _slots_of(function), _slots_as_made(function)
    if slots != as_made:
        found = {name: value for name, value, usual in zip(_FUNCTION_SLOTS, slots, as_made) if value != usual}
    found.update(function.__dict__)
    if function.__closure__:
        found.update((Variable(name), value) for name, value in closure_of(function).items())
    return found


def _is_special(name: object) -> bool:
    return type(name) is not str or name[:2] == "__" == name[-2:]


def _is_state_of_module(module: types.ModuleType, name: str, value: object) -> bool:
    if type(value) is types.ModuleType and vars(value).get("__name__") == f"{module.__name__}.{name}":
        return False  # importing a submodule sets this, and a worker need not import it
    return not _is_special(name)


def _is_state_of_class(name: str, value: object) -> bool:
    if _is_special(name):
        return type(value) in _METHODS and not _is_generated(value) and not name.startswith("__annotate")
    return name != "_abc_impl" and type(value) not in _LAYOUT


def _is_generated(method: object) -> bool:
    """As `dataclass` and `namedtuple` make them, from text."""
    if type(method) is staticmethod:
        method = method.__func__
    if type(method) is not types.FunctionType:
        return False
    if method.__globals__.get("__name__") in ("dataclasses", "reprlib", "enum", "typing"):
        return True
    return method.__code__.co_filename.startswith("<") and method.__globals__.get("__name__") != "__main__"


def put(obj: Any, key: Any, value: Any) -> None:
    """Set the member that `members` gives under this key. In a list, it may be the one after the last."""
    kind = type(obj)
    if kind is list:
        obj[key : key + 1] = [value]
    elif type(key) is Variable:
        _cell(obj, key).cell_contents = value
    elif issubclass(kind, (types.ModuleType, threading.local)):
        vars(obj)[key] = value
    elif kind is contextvars.ContextVar:
        obj.set(value)
    else:
        Hop(key, kind in MAPPINGS).put(obj, value)


def remove(obj: Any, key: Any) -> None:
    """Take a member away. A function's slot goes back to what its code implies."""
    kind = type(obj)
    if kind is list or kind in MAPPINGS:
        del obj[key]
    elif type(key) is Variable:
        del _cell(obj, key).cell_contents
    elif kind is types.FunctionType and key in _FUNCTION_SLOTS:
        setattr(obj, key, _slots_as_made(obj)[_FUNCTION_SLOTS.index(key)])
    elif issubclass(kind, type):
        type.__delattr__(obj, key)
    elif kind is threading.local:
        del vars(obj)[key]
    elif kind is not contextvars.ContextVar:  # which can't be unset
        object.__delattr__(obj, key)


def _cell(function: Any, variable: Variable) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(variable.name)]


def label(holder: object, path: str, key: object) -> str:
    """How the user would write this part of what is at `path`."""
    if type(key) is Variable:
        return f"{path}.<closure>.{key.name}"
    return f"{path}{Hop(key, type(holder) is list or type(holder) in MAPPINGS)}"


def parts_of_wrapper(obj: Any) -> tuple[Any, ...]:
    """What a tuple, a property, a static method or a class method is made from."""
    if type(obj) is tuple:
        return obj
    if type(obj) is property:
        return obj.fget, obj.fset, obj.fdel
    return (obj.__func__,)
