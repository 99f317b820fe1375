"""Walks the user's objects by the names that the user would write, without running any of their code."""

import contextlib
import functools
import gc
import itertools
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.introspection.code import closure_of, global_names

_MANY = 10_000  # frozen objects; some releases of Python begin with a few


class Hop(NamedTuple):
    """One step from an object to a part of it: `.name` or `[name]`."""

    name: Any
    subscript: bool = False

    def __str__(self) -> str:
        return f"[{self.name!r}]" if self.subscript else f".{self.name}"


def attributes(obj: Any) -> dict[str, Any]:
    kind = type(obj)
    if issubclass(kind, type):
        return dict(type.__getattribute__(obj, "__dict__"))
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(obj)
    return found


def parts(obj: Any, most_items: int | None = None, but: Container[type] = ()) -> list[tuple[Hop, Any]]:
    """Its items and attributes, but for those of these types."""
    kind, found = type(obj), []
    if issubclass(kind, (dict, list, tuple)):
        items = itertools.islice(dict.items(obj) if issubclass(kind, dict) else enumerate(obj), most_items)
        found = [(Hop(key, True), value) for key, value in items if type(value) not in but]
    if kind not in (dict, list, tuple):
        found += [(Hop(name), value) for name, value in attributes(obj).items() if type(value) not in but]
    return found


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables that a function reaches outside itself."""
    yield from closure_of(function).items()
    namespace = function.__globals__
    yield from ((name, namespace[name]) for name in global_names(function.__code__) if name in namespace)
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()


def _routes(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    kind = type(obj)
    if kind is types.FunctionType:
        yield from _captured(obj)
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        yield f"{path}.__self__", obj.__self__
    elif kind is functools.partial:
        yield from ((f"{path}.{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif not issubclass(kind, types.ModuleType):
        yield from ((f"{path}{hop}", value) for hop, value in parts(obj))
        yield f"type({path})", kind
        if issubclass(kind, type):  # what it inherits stands under its own name too
            yield from ((path, base) for base in obj.__bases__)


def find_path(roots: Iterable[tuple[str, Any]], suspects: list[Any], most: int = 2_000_000) -> tuple[str, Any] | None:
    """The shortest path to the first of the suspects that can be reached, and that suspect."""
    ranks = {id(suspect): rank for rank, suspect in reversed(list(enumerate(suspects)))}
    found: dict[int, tuple[str, Any]] = {}
    queue, seen = deque(roots), dict[int, Any]()
    while queue and len(seen) < most and 0 not in found:
        path, obj = queue.popleft()
        if id(obj) not in seen and type(obj) not in (str, int, float, bytes):
            seen[id(obj)] = obj
            if id(obj) in ranks:
                found[ranks[id(obj)]] = path, obj
            queue += _routes(path, obj)
    return found[min(found)] if found else None


def holders_of(*objects: object) -> list[Any]:
    """Also among the objects that `gc.freeze` has hidden, as it has in many workers."""
    if gc.get_freeze_count() < _MANY:
        return gc.get_referrers(*objects)
    gc.unfreeze()
    try:
        return gc.get_referrers(*objects)
    finally:
        gc.freeze()
