"""Keras pickles a layer as a saved model, which names the user's classes and functions. These travel beside it."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from feedline.introspection import modules
from feedline.introspection.objects import attributes, parts, reachable

_SAVEABLE = "keras.src.saving.keras_saveable"


def is_saveable(kind: type) -> bool:
    """Whether instances pickle in Keras's way. It doesn't import Keras."""
    return getattr(kind.__reduce__, "__module__", None) == _SAVEABLE


def reduce_saveable(saveable: Any) -> tuple[Any, ...]:
    """Keras's own pickle, to be loaded with the user's classes and functions in scope."""
    saving = sys.modules["keras"].saving
    custom = {}
    for each in _custom_objects(saveable):
        custom[each.__name__] = custom[saving.get_registered_name(each)] = each
    load, arguments = saveable.__reduce__()
    return _load, (load, arguments, custom)


def _custom_objects(saveable: object) -> Iterator[Any]:
    """The user's classes and functions in a layer, in its layers, and in their initializers and the like."""
    return (
        code for code in map(_code_of, reachable([saveable], _parts_of)) if modules.is_users_module(code.__module__)
    )


def _code_of(obj: object) -> Any:
    """What Keras saves the name of: a class or function itself, and any other object's class."""
    # `hasattr` would run a `__getattr__`. A wrapper of a function has that one's name among its attributes.
    is_named = issubclass(type(obj), (type, types.FunctionType)) or "__qualname__" in attributes(obj)
    return obj if is_named else type(obj)


def _parts_of(obj: object) -> list[Any]:
    home = str(type(obj).__module__)
    is_searched = modules.is_users_module(home) or home.partition(".")[0] in ("keras", "builtins")
    if not is_searched or _code_of(obj) is obj or issubclass(type(obj), types.ModuleType):
        return []
    return [part for _, part in parts(obj)]


def _load(load: Callable[..., Any], arguments: tuple[Any, ...], custom: dict[str, Any]) -> Any:
    """Unpickling `load` has imported Keras."""
    with sys.modules["keras"].saving.custom_object_scope(custom):
        return load(*arguments)
