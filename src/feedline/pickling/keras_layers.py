"""Keras pickles a layer as a saved model, which names the user's classes and functions. These travel beside it."""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from feedline.introspection import modules
from feedline.introspection.objects import attributes, parts

_SAVEABLE = "keras.src.saving.keras_saveable"


def is_saveable(kind: type) -> bool:
    return getattr(kind.__reduce__, "__module__", None) == _SAVEABLE


def reduce_saveable(saveable: Any) -> tuple[Any, ...]:
    saving = sys.modules["keras"].saving
    custom = {}
    for each in _custom_objects(saveable):
        custom[each.__name__] = custom[saving.get_registered_name(each)] = each
    load, arguments = saveable.__reduce__()
    return _load, (load, arguments, custom)


def _custom_objects(saveable: Any) -> Iterator[Any]:
    """The user's classes and functions in a layer, in its layers, and in their initializers and the like."""
    pending, seen = [saveable], {id(saveable)}
    for obj in pending:
        if issubclass(type(obj), types.ModuleType):
            continue
        # `hasattr` would run a `__getattr__`. A wrapper of a function has that one's name among its attributes.
        is_named = issubclass(type(obj), (type, types.FunctionType)) or "__qualname__" in attributes(obj)
        code = obj if is_named else type(obj)
        home = str(getattr(code, "__module__", ""))
        is_users = modules.is_users_module(home)
        if is_users:
            yield code
        if not is_named and (is_users or home.partition(".")[0] in ("keras", "builtins")):
            fresh = {id(part): part for _, part in parts(obj) if id(part) not in seen}
            seen.update(fresh)
            pending += fresh.values()


def _load(load: Callable[..., Any], arguments: tuple[Any, ...], custom: dict[str, Any]) -> Any:
    """Unpickling `load` has imported Keras."""
    with sys.modules["keras"].saving.custom_object_scope(custom):
        return load(*arguments)
