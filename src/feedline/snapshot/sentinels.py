"""Objects that code compares by identity, as in `if label is MISSING`. They travel as the name of a global.

A copy of one would be another object than the one that the worker's import made, and the comparison would silently be
false. An object counts as one if it is a global of the module that defines its class and holds next to nothing, or if
it is a bare `object()` that is a global anywhere.
"""

import enum
import sys
import types
from collections.abc import Container
from typing import Any

from feedline.introspection import modules
from feedline.introspection.objects import ATOMS, attributes

Name = tuple[str, str]  # a module, and a global of it


class Sentinels:
    """Recognizes the sentinels of one snapshot. It looks at each module's globals once.

    Args:
        own: The user's modules that a worker can import.
    """

    def __init__(self, own: Container[str]) -> None:
        self._own = own
        self._globals: dict[str, dict[int, str]] = {}  # for each module that was asked, its names by id
        self._bare: dict[int, Name] | None = None

    def name_of(self, obj: Any) -> Name | None:
        """The global that this object is to travel as, or None if it is no sentinel."""
        kind = type(obj)
        if kind in ATOMS or kind is types.FunctionType:
            return None
        if kind is object:
            return self._bare_objects().get(id(obj))
        is_class = issubclass(kind, type)
        home = (obj if is_class else kind).__module__
        if type(home) is not str or (is_class and home not in self._own):
            return None
        if (name := self._names_in(home).get(id(obj))) is None:
            return None
        if is_class:  # one that a function made, or that has another name, would else travel by value
            is_sentinel = modules.look_up(home, obj.__qualname__) is not obj
        elif issubclass(kind, (enum.Enum, dict, list, set, tuple)):
            is_sentinel = False
        elif home in self._own:
            is_sentinel = all(type(value) in ATOMS for value in attributes(obj).values())
        else:
            is_sentinel = not modules.is_users_module(home) and _holds_nothing(obj)
        return (home, name) if is_sentinel else None

    def may_be_one(self, instance: object) -> bool:
        """A quick first test, for an instance of a class of the user's."""
        return id(instance) in self._names_in(type(instance).__module__)

    def _names_in(self, module: str) -> dict[int, str]:
        if module not in self._globals:
            namespace = modules.namespace_of(sys.modules.get(module)).copy()
            self._globals[module] = dict(zip(map(id, reversed(namespace.values())), reversed(namespace)))
        return self._globals[module]

    def _bare_objects(self) -> dict[int, Name]:
        """A module enters `sys.modules` anew when its import ends, so one that defines a name precedes its users."""
        if self._bare is None:
            self._bare = {}
            for module_name, module in sys.modules.copy().items():
                if module_name in self._own or not modules.is_users_module(module_name):
                    namespace = modules.namespace_of(module).copy()
                    if object in map(type, namespace.values()):
                        for name, value in namespace.items():
                            if type(value) is object:
                                self._bare.setdefault(id(value), (module_name, name))
        return self._bare


def _holds_nothing(obj: object) -> bool:
    """Whether it has no attributes, and no base class in C that could hide some state."""
    return all(base is object or base.__dictoffset__ for base in type(obj).__mro__) and not attributes(obj)


def find(module: str, name: str) -> Any:
    """In a worker: the sentinel of this name."""
    __import__(module)
    return getattr(sys.modules[module], name)
