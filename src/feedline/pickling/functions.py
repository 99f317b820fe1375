"""Pickles a function by value: its code, its closure, and the globals that it uses.

Cloudpickle does much the same, but it reads every name in `sys.modules` for each function, gives a library's closure
a private copy of the library's globals, and unties closures that share a variable.
"""

import builtins
import contextlib
import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from feedline.introspection.code import closure_of, globals_used_by, nested_code

_MODULE_ATTRIBUTES = ("__package__", "__name__", "__path__", "__file__")
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


def _submodules(code: types.CodeType, values: Iterable[Any]) -> list[str]:
    """Those that the code may reach through a package, as in `os.path` or `PIL.Image`."""
    modules = (value for value in values if issubclass(type(value), types.ModuleType))
    names = [module.__name__ for module in modules if getattr(module, "__package__", None)]
    packages = len(names)
    if packages:
        attributes = dict.fromkeys(name for each in nested_code(code) for name in each.co_names)
        for package in names:
            names += filter(sys.modules.__contains__, (f"{package}.{name}" for name in attributes))
    return names[packages:]


class FunctionReducer:
    """One for each pickle, so that functions which share their globals or a variable still do when they arrive."""

    def __init__(self) -> None:
        self.submodules: set[str] = set()  # that unpickling will import
        # By the original's id: the original, which keeps the id in use, and what stands for it in the pickle.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def reduce(self, function: types.FunctionType, home: types.ModuleType | None) -> tuple[Any, ...]:
        """What `__reduce__` would give: an empty function first, and then its state, which may refer back to it.

        Args:
            function: The function.
            home: The module whose globals it is to use where it arrives. With None, it takes copies along.
        """
        code, namespace, variables = function.__code__, function.__globals__, closure_of(function)
        cells = tuple(self._stand_in(cell, types.CellType()) for cell in function.__closure__ or ())
        used: dict[str, Any] = {}
        if home is None:
            used = globals_used_by(function)
            identity = {name: namespace[name] for name in _MODULE_ATTRIBUTES if name in namespace}
            home = self._stand_in(namespace, identity)
        submodules = _submodules(code, [*used.values(), *variables.values()])
        self.submodules.update(submodules)
        attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
        with contextlib.suppress(NameError):  # since Python 3.14 they are evaluated only now
            attributes["__annotations__"] = function.__annotations__
        state = submodules, used, variables, attributes, dict(vars(function))
        return make_function, (code, home, cells), state, None, None, _fill_function

    def _stand_in(self, original: object, empty: object) -> Any:
        """The one object that stands in this pickle for a cell or a namespace."""
        return self._stand_ins.setdefault(id(original), (original, empty))[1]


def make_function(
    code: types.CodeType, home: types.ModuleType | dict[str, Any], cells: tuple[types.CellType, ...]
) -> types.FunctionType:
    """A function with this code and these cells, whose globals are a module's or a dict."""
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, namespace, closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    submodules, used, variables, attributes, own_attributes = state
    for name in submodules:
        importlib.import_module(name)
    function.__globals__.update(used)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in variables:
            cell.cell_contents = variables[name]
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own_attributes)
