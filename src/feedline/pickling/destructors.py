"""Keeps a worker's copy of an object from running `__del__`, which may remove what the original still needs.

When such a copy is unpickled, its id is noted and its class's `__del__` is wrapped in a `Guard`, which does nothing for
the ids that were noted. An object that the user's code makes in the worker is finalized as usual.
"""

import types
from collections.abc import Callable
from typing import Any

from feedline.introspection.pickle_walk import Reduced

_copies: set[int] = set()  # the ids of those that are alive


class Guard:
    """Takes the place of a class's `__del__` in a worker."""

    def __init__(self, destructor: Callable[[Any], None]) -> None:
        self.destructor = destructor

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.destructor
        return types.MethodType(self._finalize, instance)

    def _finalize(self, instance: object) -> None:
        if id(instance) in _copies:
            _copies.discard(id(instance))
        else:
            self.destructor(instance)


def has_destructor(kind: type) -> bool:
    """Whether it has one to guard. Built-in ones, and multiprocessing's, only free what this process holds."""
    destructor = getattr(kind, "__del__", None)
    return isinstance(destructor, types.FunctionType) and not str(destructor.__module__).startswith("multiprocessing.")


def without_destructor(reduced: Reduced) -> Reduced:
    """Changes what `__reduce__` gave, so that the object is known as a copy from the moment that it exists."""
    if isinstance(reduced, str):
        return reduced
    return _make_copy, reduced[:2], *reduced[2:]


def _make_copy(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    copy = make(*arguments)
    if has_destructor(type(copy)):
        guard(type(copy))
        _copies.add(id(copy))
    return copy


def guard(kind: type) -> None:
    """Wrap the `__del__` that instances of this class would run, unless that was done before."""
    owner = next(base for base in kind.__mro__ if "__del__" in vars(base))
    if not isinstance(vars(owner)["__del__"], Guard):
        type.__setattr__(owner, "__del__", Guard(vars(owner)["__del__"]))
