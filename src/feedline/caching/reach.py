"""Finds the values outside a function that its code uses, by reading its bytecode.

`args.size` reaches only that attribute, `config["size"]` only that item, and `helpers.resize` only that function, so
that another learning rate beside them leaves a cache alone. A value that is used in any other way is reached whole.
"""

import dis
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from feedline.introspection.code import (
    ATTRIBUTE_LOADS,
    GLOBAL_LOADS,
    closure_of,
    instructions_of,
    is_subscript,
    nested_code,
)
from feedline.introspection.modules import MAIN, is_own_path
from feedline.introspection.objects import Hop, attributes

_CLOSURE_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_SETTINGS = (("sys", "argv"), ("absl.flags", "FLAGS"))  # in installed modules, and yet the program's own
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_ABSL_FLAGS = "absl.flags._flagvalues"
_ABSENT = object()


class _Use(NamedTuple):
    """A variable, and the attributes and items that are taken of it one after another."""

    is_global: bool
    name: str
    steps: tuple[Hop, ...]


class _Import(NamedTuple):
    module: str  # with leading dots if it is relative
    names: tuple[str, ...]


class _References(NamedTuple):
    uses: list[_Use]
    imports: list[_Import]
    names: set[str]  # of globals and attributes
    strings: list[str]


def is_own_function(value: object) -> TypeGuard[types.FunctionType]:
    """Whether this is a plain function whose code is the user's."""
    if type(value) is not types.FunctionType:
        return False
    file = value.__code__.co_filename
    return not file.startswith("<frozen ") and is_own_path(file)


def is_own_module(module: object) -> bool:
    """The script and a notebook count too, and so does a module that was made by hand."""
    namespace = attributes(module)
    name, file = namespace.get("__name__", "__main__"), namespace.get("__file__")
    if name in MAIN:
        return True
    if not file and namespace.get("__spec__") is None:
        return "." not in name and name not in sys.stdlib_module_names
    return _lies_in_own_folder(file, namespace.get("__path__"))


def _lies_in_own_folder(file: str | None, folders: Iterable[str] | None) -> bool:
    places = [file] if file else list(folders or ())
    return bool(places) and all(os.path.isabs(place) and is_own_path(place) for place in places)


def reached_by(
    function: types.FunctionType, *bound: object, keywords: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The values by the names that the code gives them. A method or a partial has some arguments already."""
    code, references = function.__code__, _references_in(function.__code__)
    variables = closure_of(function)
    found: dict[str, Any] = {}
    keywords = keywords or {}
    parameters = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    has_names = len(bound) <= code.co_argcount and all(name in parameters for name in keywords)
    if has_names and not references.names & {"super", "locals", "vars", "eval"}:
        variables.update(zip(code.co_varnames, bound), **keywords)
    elif bound or keywords:
        found["its arguments"] = bound, keywords
    for use in references.uses:
        scope = function.__globals__ if use.is_global else variables
        if use.name in scope:
            name, value = _followed(use.name, scope[use.name], use.steps)
            found[name] = value
    for statement in references.imports:
        found.update(_imported(statement, function.__globals__.get("__package__")))
    if references.names & {"environ", "getenv"}:
        found.update({f"${name}": os.environ[name] for name in references.strings if name in os.environ})
    if references.names & {"globals", "eval"} or references.names >= {"modules", "__name__"}:
        neighbours = list(function.__globals__.items())  # it may look up any of them by name
        found.update({name: value for name, value in neighbours if issubclass(type(value), (types.FunctionType, type))})
    return found


@functools.lru_cache(maxsize=4096)
def _references_in(outermost: types.CodeType) -> _References:
    """All that the code, and the code nested in it, takes from outside."""
    references = _References([], [], set(), [])
    for code in nested_code(outermost):
        references.names.update(code.co_names)
        references.strings.extend(
            constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()
        )
        instructions = instructions_of(code)
        for place, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, names = instructions[place - 2].argval, instructions[place - 1].argval
                references.imports.append(_Import("." * level + instruction.argval, names or ()))
            else:
                references.uses.extend(_uses_at(instructions, place))
    return references


def _uses_at(instructions: Sequence[dis.Instruction], place: int) -> Iterator[_Use]:
    """The variables that this instruction loads. Only the last can have steps."""
    operation, argument = instructions[place].opname, instructions[place].argval
    is_global = operation in GLOBAL_LOADS
    if not (is_global or operation in _CLOSURE_LOADS or "LOAD_FAST" in operation):
        return
    *others, name = argument if isinstance(argument, tuple) else [argument]  # from Python 3.13, one may load two
    for other in others:
        yield _Use(False, other, ())
    yield _Use(is_global, name, tuple(_steps(instructions, place + 1)))


def _steps(instructions: Sequence[dis.Instruction], place: int) -> Iterator[Hop]:
    """The run of `.name`, `[constant]` and `.get(constant)` that begins at this instruction."""
    while True:
        first, *rest = instructions[place : place + 5]
        constants = list(itertools.takewhile(lambda each: each.opname in _CONSTANT_LOADS, rest))
        if first.opname in ATTRIBUTE_LOADS:
            if first.argval == "get" and 0 < len(constants) < len(rest):
                call = rest[len(constants)]
                if call.opname in ("PRECALL", "CALL") and call.arg == len(constants):
                    yield Hop(constants[0].argval, subscript=True)
                    return
            yield Hop(first.argval)
            place += 1
        elif first.opname in _CONSTANT_LOADS and is_subscript(rest[0]):
            yield Hop(first.argval, subscript=True)
            place += 2
        else:
            return


def _followed(name: str, value: object, steps: Sequence[Hop]) -> tuple[str, Any]:
    """As far along the steps as can be told without running the user's code."""
    for step in steps:
        part = _item(value, step.name) if step.subscript else _attribute(value, step.name)
        if part is _ABSENT:
            break
        name, value = f"{name}{step}", part
    return name, value


def _item(holder: Any, key: Any) -> Any:
    """`holder[key]`, or `_ABSENT` if code of the user's or a library's has a say in that."""
    kind = type(holder)
    if type(key) not in (str, int):
        return _ABSENT
    if issubclass(kind, dict) and kind.__getitem__ is dict.__getitem__ and kind.get is dict.get:
        return holder.get(key, _ABSENT)
    if kind.__module__ == _ABSL_FLAGS and kind.__name__ == "FlagValues" and key in holder:
        return holder[key]
    return _ABSENT


def as_called(value: object, methods: Sequence[str]) -> Any:
    """What stands for an object of which only these methods are called, so that its other attributes don't count."""
    kind = type(value)
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in _PICKLING):
        return value  # a worker's copy may be made from any of its attributes
    found = {name: _attribute(value, name) for name in methods if hasattr(kind, name)}
    if found and all(type(method) is types.MethodType for method in found.values()):
        return found
    return value


def _attribute(holder: Any, name: str) -> Any:
    """As `_item`, for `holder.name`. What an installed module holds counts by that module's version."""
    kind = type(holder)
    if issubclass(kind, types.ModuleType):
        namespace = attributes(holder)
        if is_own_module(holder) or (namespace.get("__name__"), name) in _SETTINGS:
            return namespace.get(name, _ABSENT)
        return _ABSENT
    if kind.__module__ == _ABSL_FLAGS and kind.__name__ == "FlagValues" and name in holder:
        return holder[name].value
    if type(kind.__getattribute__) is not types.WrapperDescriptorType or kind is types.MethodType:
        return _ABSENT
    part = inspect.getattr_static(holder, name, _ABSENT)
    if type(part) is not types.FunctionType:
        return _ABSENT if hasattr(type(part), "__get__") else part  # a property or the like would have to be run
    if issubclass(kind, type) or inspect.getattr_static(kind, name, None) is not part:
        return part
    return types.MethodType(part, holder) if is_own_function(part) else _ABSENT


def _imported(statement: _Import, package: str | None) -> dict[str, Any]:
    """What an import inside a function gives. Only the user's own modules are imported for this."""
    try:
        name = importlib.util.resolve_name(statement.module, package)
        if not _is_own_package(name.partition(".")[0]):
            return {}
        module = importlib.import_module(name)
        if not statement.names:
            return {name: module}
        __import__(name, fromlist=statement.names)  # some of the names may be modules
        return {f"{name}.{each}": getattr(module, each) for each in statement.names}
    except Exception:  # the function will say so itself, if it gets there
        return {}


def _is_own_package(name: str) -> bool:
    if name in sys.modules:
        return is_own_module(sys.modules[name])
    spec = importlib.util.find_spec(name)
    return spec is not None and _lies_in_own_folder(spec.origin, spec.submodule_search_locations)
