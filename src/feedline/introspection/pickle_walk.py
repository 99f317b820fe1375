"""Walks an object as pickle would, for questions about what a copy of it would hold.

`objects.walk` goes by attributes and items, and runs none of the user's code. But only an object's own `__reduce__`
knows what would travel. The C pickler is also by far the fastest walk over a large structure of built-in types: it asks
about no dict, list, tuple, set, number or string, and so costs a call of Python only for the other objects.
"""

import copyreg
import pickle
from collections.abc import Callable
from typing import Any, Protocol

Reduced = Any  # what `__reduce__` returns, or NotImplemented
Reducer = Callable[[Any], Reduced]

LEAF: Reduced = list, ()  # what a reducer gives for an object that is not to be entered


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Discard:
    """A file for a pickler that is run only for its walk."""

    def write(self, data: bytes) -> None:
        """Keep nothing."""


class _Walker(pickle.Pickler):
    def __init__(self, visit: Reducer, file: Writable) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._visit = visit

    def reducer_override(self, obj: object) -> Reduced:
        return NotImplemented if obj is list else self._visit(obj)  # `LEAF` names that class


def walk_as_pickle(value: object, visit: Reducer, file: Writable | None = None) -> bool:
    """Walk the value, and say whether the walk came to its end. Any error ends it.

    Args:
        value: Any object.
        visit: Is given each object that is of no basic type. It gives `LEAF`, or NotImplemented to go on as pickle
            would, or parts of its own choice as `__reduce__` does. It raises to end the walk.
        file: Takes the pickle that the walk makes.
    """
    try:
        _Walker(visit, file or Discard()).dump(value)
    except Exception:
        return False
    return True


def reduce_as_pickle(obj: object) -> Reduced:
    """How pickle would take an instance apart, if no pickler had a say."""
    reducer = copyreg.dispatch_table.get(type(obj))
    return reducer(obj) if reducer else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
