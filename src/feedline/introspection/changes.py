"""Tells cheaply that code has not changed since the last pass, so that what was worked out from it can be used again.

A program has thousands of functions and classes, and with a framework 300,000 attributes. Hardly any of them change
between two passes, and looking at each from Python would cost more than a short epoch does. The stamps here leave the
looking to C. A false alarm only costs time.
"""

import ctypes
import functools
import gc
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.introspection.objects import namespace_of_class

Namespace = dict[str, Any]


class Stamp:
    """Remembers what some objects refer to directly.

    It keeps all that alive, since a new object may take the address of one that was freed. So it is for code and for
    small things, and not for data that the program may want to be rid of.
    """

    def __init__(self, holders: Iterable[Any]) -> None:
        self._holders = list(holders)
        self._dicts = [holder for holder in self._holders if issubclass(type(holder), dict)]
        self._seen = self._look()

    def _look(self) -> list[object]:
        keys = itertools.chain.from_iterable(map(dict.keys, self._dicts))  # the collector is not shown strings
        return [*keys, *gc.get_referents(*self._holders)]

    def is_current(self) -> bool:
        """Whether every one of those references still leads to the same object."""
        now = self._look()
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))


class CodeStamp(Stamp):
    """Remembers some globals of a module, and the attributes, defaults and closures of some functions and classes."""

    def __init__(self, module: types.ModuleType, names: Iterable[str], code: Iterable[Any]) -> None:
        self._namespace, self.names = vars(module), dict.fromkeys(names)
        holders: list[object] = []
        for each in code:
            if type(each) is types.FunctionType:
                holders += each, vars(each), each.__kwdefaults__, *(each.__closure__ or ())
            elif issubclass(type(each), type):
                holders.append(namespace_of_class(each))
        super().__init__(holders)

    def _look(self) -> list[object]:
        return [*map(self._namespace.get, self.names), *super()._look()]


def stamper(namespaces: list[Namespace]) -> Callable[[], bytes]:
    """Make a function whose result changes when something is assigned in one of these dicts. It holds no value."""
    if _DICTS_COUNT_CHANGES:
        return functools.partial(b"".join, [_counter_of(namespace) for namespace in namespaces])
    return functools.partial(_addresses_in, namespaces)


def _addresses_in(namespaces: list[Namespace]) -> bytes:
    """An array of objects has their addresses as its bytes. `id` on each takes twice as long."""
    values = gc.get_referents(*namespaces)
    return np.fromiter(values, object, len(values)).tobytes()


class _Counter(ctypes.c_uint64):
    """A view of the word after a dict's length, in which CPython before 3.14 counts its changes (PEP 509)."""

    __slots__ = ("owner",)
    owner: Namespace


def _counter_of(namespace: Namespace) -> Any:
    counter = _Counter.from_address(id(namespace) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))
    counter.owner = namespace  # so that the memory stays a dict's
    return counter


def _dicts_count_changes() -> bool:
    """Tried out, and not inferred from the version of Python."""
    probe = {"key": 0}
    counter = _counter_of(probe)
    before = counter.value
    probe["key"] = 1
    return bool(counter.value != before)


_DICTS_COUNT_CHANGES = _dicts_count_changes()
