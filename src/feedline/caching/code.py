"""What a function, a class or a module counts as in a cache's key.

The user's own count by their bytecode and by what that reaches. Installed ones count by name and version, and
by what the program has done to their library. Each function here gives *parts*: a list of further values, which the
`Fingerprinter` digests in the place of the code.
"""

import contextlib
import functools
import importlib.metadata
import inspect
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from feedline.caching.reach import is_own_function, is_own_module, reached_by
from feedline.errors import private
from feedline.introspection.code import SINGLE_DISPATCH, closure_of
from feedline.introspection.objects import attributes, nested
from feedline.snapshot.patches import Place

_MEDIA = ("feedline.image", "feedline.audio", "feedline.video")  # functions that users call on their samples
_CODE_ATTRIBUTES = (types.FunctionType, staticmethod, classmethod, property)
# Where pydantic and msgspec keep what a class says of its fields. Dataclasses and attrs write it into `__init__`.
_FIELD_TABLES = ("__pydantic_fields__", "__private_attributes__", "__struct_defaults__", "__struct_encode_fields__")


def code_parts(value: Any) -> Sequence[Any] | None:
    """What stands for the value, or None if it is not code."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function_parts(value)
    if kind is types.MethodType:
        function = value.__func__
        if is_own_function(function):
            return ["method", *_signature(function), reached_by(function, value.__self__)]
        return ["method", function, value.__self__]
    if kind is functools.partial and is_own_function(value.func):
        reached = reached_by(value.func, *value.args, keywords=value.keywords)
        return ["partial", *_signature(value.func), len(value.args), sorted(value.keywords), reached]
    if kind is types.BuiltinFunctionType:
        return ["builtin", value.__qualname__, value.__self__]
    if kind is types.CodeType:
        arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        names = value.co_names, value.co_varnames, value.co_freevars
        return ["code", value.co_code, value.co_exceptiontable, value.co_consts, arguments, names]
    if kind is staticmethod or kind is classmethod:
        return [kind, value.__func__]
    if issubclass(kind, property):
        return [kind, value.fget, value.fset]
    if kind is functools.cached_property:
        return [kind, value.func]
    if kind is types.GetSetDescriptorType or kind is types.MemberDescriptorType:
        return [kind, value.__name__]
    if issubclass(kind, type):
        return _class_parts(value)
    if issubclass(kind, types.ModuleType):
        return _module_parts(value)
    return None


def _signature(function: types.FunctionType) -> list[Any]:
    return [function.__code__, function.__defaults__, function.__kwdefaults__]


def _function_parts(function: Any) -> Sequence[Any]:
    if function.__code__ is SINGLE_DISPATCH:
        return ["dispatch", function.registry]
    if is_own_function(function):
        return ["function", *_signature(function), reached_by(function), vars(function)]
    home = function.__globals__.get("__name__", "")
    parts = _installed(home, function.__code__.co_qualname)
    named: Any = sys.modules.get(function.__module__)
    if is_own_module(named) or nested(named, function.__qualname__.split(".")) is not function:
        # The library made it for this program, perhaps as a decorator around a function of the user's.
        parts += closure_of(function), function.__defaults__, function.__kwdefaults__
    return parts


def _installed(module_name: str, qualified_name: str) -> list[Any]:
    """A library's function or class, which counts by its name and the library's version."""
    if module_name.startswith(_MEDIA):  # by its public name, so that it may move to another file
        module_name = ".".join(module_name.split(".")[:2])
    elif module_name.startswith("feedline."):
        module_name = "feedline"
    name = module_name, qualified_name
    return ["installed", *name, _version(module_name)]


def _class_parts(kind: type) -> Sequence[Any]:
    home = sys.modules.get(kind.__module__)
    members = dict(vars(kind))
    has_own_code = any(map(is_own_function, members.values()))
    is_installed = home is not None and not is_own_module(home)
    if is_installed and not (has_own_code and nested(home, kind.__qualname__.split(".")) is not kind):
        return _installed(kind.__module__, kind.__qualname__)
    # Python and libraries keep notes of their own under names with underscores, and add to them as the program runs.
    kept = {
        name: member
        for name, member in members.items()
        if not name.startswith("__") or (isinstance(member, _CODE_ATTRIBUTES) and "annotat" not in name)
    }
    if is_own_function(hasher := kept.get("__hash__")) and hasher.__code__.co_filename.startswith("<attrs generated"):
        del kept["__hash__"]  # its code holds the hash of a string, which differs in each run
    return ["class", kind.__name__, kind.__bases__, dict(sorted((kept | _declarations(kind)).items()))]


def _declarations(kind: type) -> dict[str, Any]:
    """The types, defaults and validators of its fields, by which libraries convert and fill in values."""
    found = {name: inspect.getattr_static(kind, name, None) and getattr(kind, name) for name in _FIELD_TABLES}
    # Since Python 3.14 they are evaluated only now. Cython's types have a descriptor in their place.
    with contextlib.suppress(NameError, ValueError):
        found["__annotations__"] = inspect.get_annotations(kind)
    for group, validators in attributes(vars(kind).get("__pydantic_decorators__")).items():
        found[f"pydantic's {group}"] = {name: each.info for name, each in validators.items()}
    if found["__pydantic_fields__"] and "env_prefix" in (config := vars(kind).get("model_config", {})):
        found["its variables"] = _variables_for(found["__pydantic_fields__"], config)
    return {name: value for name, value in found.items() if value}


def _variables_for(fields: dict[str, Any], config: dict[str, Any]) -> list[tuple[str, str]]:
    """Those that may fill a class of pydantic-settings. It copies the whole environment, so no read of one is seen."""
    names = [*fields]
    for field in fields.values():
        names += getattr(field.validation_alias, "choices", [field.validation_alias])
    whole = {(prefix + name).lower() for prefix in ("", config["env_prefix"]) for name in names if type(name) is str}
    delimiter = config.get("env_nested_delimiter")
    starts = tuple(name + delimiter.lower() for name in whole) if delimiter else ()
    return sorted(item for item in os.environ.items() if item[0].lower() in whole or item[0].lower().startswith(starts))


def _module_parts(module: types.ModuleType) -> Sequence[Any]:
    namespace = attributes(module)
    name = namespace.get("__name__", "")
    if not is_own_module(module):
        return ["installed", name, _version(name)]
    return ["module", {name: value for name, value in namespace.items() if not name.startswith("__")}]


def library_settings(module_name: str, patched: dict[Place, Any]) -> list[Any]:
    """What the program has done to the library that a module is in."""
    library = module_name.partition(".")[0]
    if library == "builtins":  # every value names it, and many a job replaces `print` on all ranks but one
        return []
    own = {str(place): patch for place, patch in patched.items() if place.module.partition(".")[0] == library}
    settings: list[Any] = sorted(own.items())
    if library == "gin":  # its functions take their arguments from tables of gin's
        gin = sys.modules["gin.config"]
        settings += gin.config_str(), dict(private(gin, "_CONSTANTS", "gin").items())
    return settings


def _version(module_name: str) -> str | None:
    """Of the library that a module is in. Feedline's counts only for its media functions, whose results may change."""
    if module_name.startswith(_MEDIA):
        return _feedline_version()
    version = attributes(sys.modules.get(module_name.partition(".")[0])).get("__version__")
    if module_name.partition(".")[0] == "feedline" or not isinstance(version, str):
        return None
    return str.__str__(version)


@functools.cache
def _feedline_version() -> str | None:
    try:
        return importlib.metadata.version("feedline")
    except importlib.metadata.PackageNotFoundError:  # it runs from a checkout
        return None
