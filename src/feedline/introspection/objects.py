"""Walks the user's objects by the names that the user would write, without running any of their code.

`walk` is the one traversal. It goes breadth first, so the first path to an object is the shortest, and a search that is
cut off has seen what is nearest. Each search says for itself what an object's parts are, by way of `parts` if it needs
their names, and otherwise of `references`.

A walk that must see just what would travel to a worker is in `pickle_walk.py`.
"""

import builtins
import contextlib
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from feedline.errors import ShippingError
from feedline.introspection.code import closure_of, globals_used_by

Label = TypeVar("Label")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})  # they have no parts, and never change

_READ_ONLY_DICT_OF = vars(type)["__dict__"].__get__  # a class, whatever its metaclass says
_MANY = 10_000  # frozen objects; some releases of Python begin with a few


class Hop(NamedTuple):
    """One step from an object to a part of it: `.name` or `[name]`."""

    name: Any
    subscript: bool = False

    def __str__(self) -> str:
        return f"[{self.name!r}]" if self.subscript else f".{self.name}"

    def get(self, holder: Any) -> Any:
        """The part that it leads to. It raises AttributeError or LookupError if there is none."""
        if self.subscript:
            return holder[self.name]
        if issubclass(type(holder), type):
            return getattr(holder, self.name)
        return object.__getattribute__(holder, self.name)

    def put(self, holder: Any, value: object) -> None:
        """Set that part, past any `__setattr__`."""
        if self.subscript:
            holder[self.name] = value
        elif issubclass(type(holder), type):
            type.__setattr__(holder, self.name, value)
        else:
            object.__setattr__(holder, self.name, value)


def namespace_of_class(cls: type) -> dict[str, Any]:
    """The live dict behind a class's read-only `__dict__`. It must only be read."""
    namespace: dict[str, Any] = gc.get_referents(_READ_ONLY_DICT_OF(cls))[0]
    return namespace


def attributes(obj: object) -> dict[str, Any]:
    """What the object holds in its `__dict__` and its slots. For a class, that is without what it inherits."""
    kind = type(obj)
    if issubclass(kind, type):
        return dict(namespace_of_class(cast(type, obj)))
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


def nested(holder: object, names: Iterable[str]) -> Any:
    """What stands under a dotted name in a module or class, or None. Unlike `getattr`, it wakes no lazy module."""
    for name in names:
        holder = attributes(holder).get(name)
    return holder


def parts(obj: Any, most_items: int | None = None, but: Container[type] = ()) -> list[tuple[Hop, Any]]:
    """Its items and attributes, each with the step that leads there.

    Args:
        obj: Any object.
        most_items: How many items of a dict, list or tuple to look at.
        but: Types whose instances are left out.
    """
    kind, found = type(obj), []
    if issubclass(kind, (dict, list, tuple)):
        items = itertools.islice(dict.items(obj) if issubclass(kind, dict) else enumerate(obj), most_items)
        found = [(Hop(key, True), value) for key, value in items if type(value) not in but]
    if kind not in (dict, list, tuple):
        found += [(Hop(name), value) for name, value in attributes(obj).items() if type(value) not in but]
    return found


def references(obj: Any) -> list[Any]:
    """All that it holds, without names. Unlike `parts`, this sees into sets, caches and other objects written in C.

    A function doesn't lead to its module's globals, nor a class to its subclasses.
    """
    if issubclass(type(obj), type):
        return [namespace_of_class(obj), *obj.__bases__]
    found = gc.get_referents(obj)
    if type(obj) is types.FunctionType:
        return [part for part in found if part is not obj.__globals__ and part is not vars(builtins)]
    return found


def walk(
    roots: Iterable[tuple[Label, Any]],
    parts_of: Callable[[Label, Any], Iterable[tuple[Label, Any]]],
    most: int = sys.maxsize,
) -> Iterator[tuple[Label, Any]]:
    """Give the roots and all that lies in them, nearest first.

    An object is given for each place where it is met, but is entered only once, and only after it was given.

    Args:
        roots: Objects, each with a label, such as its path.
        parts_of: Gives the labelled parts of a labelled object. It decides how far the walk goes.
        most: How many objects may be entered.
    """
    pending, entered = list(roots), set[int]()  # `pending` keeps them alive, so no id is used twice
    for label, obj in pending:
        yield label, obj
        if id(obj) not in entered and len(entered) < most:
            entered.add(id(obj))
            pending += parts_of(label, obj)


def reachable(roots: Iterable[Any], parts_of: Callable[[Any], Iterable[Any]], most: int = sys.maxsize) -> Iterator[Any]:
    """As `walk`, for those who need no labels. Each object is given once, and no more than `most` are."""
    given = set[int]()
    for _, obj in walk(enumerate(roots), lambda _, holder: enumerate(parts_of(holder))):
        if len(given) == most:
            return
        if id(obj) not in given:
            given.add(id(obj))
            yield obj


def all_classes() -> Iterator[type]:
    """Every class in this process. Of two with the same base, the one that was defined first comes first."""
    return reachable([object], type.__subclasses__)


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables that a function reaches outside itself."""
    yield from closure_of(function).items()
    yield from globals_used_by(function).items()
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()


def _routes(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    """All that an object leads to, with paths for an error message. A function's variables go by their bare names."""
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
    """The shortest path to the first of the suspects that can be reached, and that suspect. It is for errors."""

    def routes(path: str, obj: object) -> Iterator[tuple[str, Any]]:
        return (route for route in _routes(path, obj) if type(route[1]) not in (str, int, float, bytes))

    ranks = {id(suspect): rank for rank, suspect in reversed(list(enumerate(suspects)))}
    found: dict[int, tuple[str, Any]] = {}
    for path, obj in walk(roots, routes, most):
        if id(obj) in ranks:
            found.setdefault(ranks[id(obj)], (path, obj))
        if 0 in found:
            break
    return found[min(found)] if found else None


def holders_of(*objects: object) -> list[Any]:
    """What refers to these objects, by the garbage collector's account. It takes tens of milliseconds.

    It also looks among the objects that `gc.freeze` has hidden, as it has in many workers.
    """
    if gc.get_freeze_count() < _MANY:
        return gc.get_referrers(*objects)
    gc.unfreeze()
    try:
        return gc.get_referrers(*objects)
    finally:
        gc.freeze()


def assign(root: object, path: Sequence[Hop], value: object) -> None:
    """Put a value at the end of a path, past any `__setattr__`. It does nothing if there is no such place."""
    holder = root
    with contextlib.suppress(AttributeError, LookupError, TypeError, ShippingError):  # the last is a `Missing`'s
        for hop in path[:-1]:
            holder = hop.get(holder)
        path[-1].put(holder, value)
