"""Pickles a `functools.lru_cache` function with its results, which a worker might not come to by itself.

The program may have changed one, as in `get_settings().size = 224`, or the function may have drawn it at random.
Nothing shows whether that is so, and so in a snapshot every result travels, whatever its size. Only what no pickle can
stand for, such as a connection, is left for each process to compute. A cached function is the usual way to have one in
each process.

A method's results are cached under its `self`, which is mostly known by its identity. To send those keys would send
every instance that was ever called. So a key names its instance by the id that it has in the user's process, and a
worker notes that id for each copy that it unpickles.
"""

import enum
import functools
import gc
import math
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from feedline.introspection import modules
from feedline.introspection.objects import ATOMS
from feedline.introspection.pickle_walk import LEAF, Reduced, walk_as_pickle
from feedline.randomness import has_random_state
from feedline.tensors import is_tensor

CACHED_FUNCTION = type(functools.cache(int))

_FEW_RESULTS, _SMALL = 8, 64 << 10  # the most results in a small cache, and the most bytes in a small result
_MOST_DESCRIPTORS = 1 << 20
_CODE = (type, types.FunctionType, types.ModuleType, CACHED_FUNCTION, enum.Enum)  # these have rules of their own
_LOCKS = (type(threading.Lock()), type(threading.RLock()))  # a snapshot has a rule for these


class _Original(NamedTuple):
    """In a key, stands for the instance that has this id in the user's process."""

    id: int


_originals: dict[int, _Original] = {}  # by the id of each one's copy in this process


class Result(NamedTuple):
    """One call, and what it gave."""

    arguments: tuple[object, ...]
    keywords: dict[str, object]
    value: object


def reduce(cached: Any, also_large: bool) -> Reduced:
    """The function, the cache's parameters, and the results that are to travel."""
    results = list(map(tuple, results_in(cached, also_large)))
    return _make, (cached.__wrapped__, cached.cache_parameters()), results or None, None, None, _fill


def results_in(cached: Any, also_large: bool) -> list[Result]:
    """The results that can be copied.

    Args:
        cached: The function.
        also_large: Otherwise there are only the small ones that can change and that any pickler takes, and none if the
            cache has many.
    """
    count, is_typed = cached.cache_info().currsize, cached.cache_parameters()["typed"]
    if not count or (count > _FEW_RESULTS and not also_large):
        return []
    found = []
    for key, value in _entries(cached):
        if _is_constant(value) and (not also_large or _may_be_descriptor(value)):
            continue
        if (call := _call_of(key, is_typed, also_large)) is not None:
            found.append(Result(*call, value))
    if not _Scale(also_large).accepts(list(map(tuple, found))):
        found = [result for result in found if _Scale(also_large).accepts(result)]
    return sorted(found, key=lambda result: repr(result[:2]))  # the cache's own order changes with use


def has_cached_methods(kind: type) -> bool:
    """Whether a method or a property that the user wrote for this class holds results."""
    bases = [base for base in kind.__mro__ if modules.is_users_module(base.__module__)]
    members = [member for base in bases for member in vars(base).values()]
    functions = [member.fget if type(member) is property else member for member in members]
    return any(type(function) is CACHED_FUNCTION and function.cache_info().currsize for function in functions)


def with_identity(instance: object, reduced: Reduced) -> Reduced:
    """Changes what `__reduce__` gave, so that the copy finds the results that were cached for the instance."""
    if isinstance(reduced, str) or _equals_its_copy(instance) or not type(instance).__weakrefoffset__:
        return reduced
    return _make_copy_of, (id(instance), *reduced[:2]), *reduced[2:]


def _make_copy_of(original: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    copy = make(*arguments)
    _originals[id(copy)] = _Original(original)
    weakref.finalize(copy, _originals.pop, id(copy), None)
    return copy


def _is_constant(value: object) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def _may_be_descriptor(value: object) -> bool:
    """What `os.open` gave would be another file in a worker."""
    if type(value) is not int or not 0 <= value < _MOST_DESCRIPTORS:
        return False
    try:
        os.fstat(value)
    except OSError:
        return False
    return True


def _entries(cached: Any) -> list[tuple[Any, Any]]:
    """Only the garbage collector is shown them. With a `maxsize`, it sees each result right after its key."""
    parts = gc.get_referents(cached)
    table = next(part for part in reversed(parts) if type(part) is dict and part is not vars(cached))
    if cached.cache_parameters()["maxsize"] is None:
        return list(table.items())
    keys, entries = set(map(id, list(table))), []
    following = iter(parts)
    for part in following:
        if id(part) in keys:
            keys.remove(id(part))
            entries.append((part, next(following)))
    return entries


def _call_of(key: Any, is_typed: bool, also_methods: bool) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A key is the arguments, then a bare object and each keyword with its value, then perhaps their types."""
    items = list(key) if type(key) is tuple else [key]
    while is_typed and items and isinstance(items[-1], type):
        items.pop()
    mark = next((index for index, item in enumerate(items) if type(item) is object), len(items))
    arguments, keywords = items[:mark], items[mark + 1 :]
    if also_methods and arguments and not _equals_its_copy(arguments[0]):
        arguments[0] = _Original(id(arguments[0]))
    if not all(map(_equals_its_copy, arguments + keywords)):
        return None
    return tuple(arguments), dict(zip(keywords[::2], keywords[1::2]))


def _equals_its_copy(key: object) -> bool:
    return type(key) in ATOMS or issubclass(type(key), _CODE) or type(key).__hash__ is not object.__hash__


class _Scale:
    """Tries whether a value can be pickled and, unless `also_large`, whether it is small."""

    def __init__(self, also_large: bool) -> None:
        self._room = sys.maxsize if also_large else _SMALL
        self._leaves = (*_CODE, *_LOCKS) if also_large else _CODE

    def accepts(self, value: object) -> bool:
        return walk_as_pickle(value, self._visit, self)

    def write(self, data: bytes) -> None:
        self._count(memoryview(data).nbytes)

    def _count(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise pickle.PicklingError

    def _visit(self, obj: Any) -> Reduced:
        kind = type(obj)
        if issubclass(kind, self._leaves):
            return LEAF
        if hasattr(kind, "__del__") or kind.__module__ == "ctypes":  # it owns a handle, which may be a plain number
            raise pickle.PicklingError
        if is_tensor(obj) or (issubclass(kind, np.ndarray) and not obj.dtype.hasobject):
            self._count(math.prod(obj.shape) * obj.itemsize)
            return LEAF
        return LEAF if has_random_state(obj) else NotImplemented


def _make(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """A cache can be filled only by calls, so `_fill` makes some whose results are ready.

    A key that leads back to the function, as a frozen dataclass does to its method, is not yet whole by then. Its
    result waits for the first real call, as does one whose key names an instance.
    """
    ready: list[Any] = []
    waiting: list[Result] = []
    late: dict[Hashable, Any] = {}

    def key_of(arguments: tuple[object, ...], keywords: dict[str, object]) -> Hashable:
        kinds = map(type, (*arguments, *keywords.values())) if parameters["typed"] else ()
        return arguments, *keywords.items(), *kinds

    @functools.wraps(function)
    def compute(*arguments: object, **keywords: object) -> Any:
        if ready:
            return ready.pop()
        if waiting:
            late.update({key_of(each.arguments, each.keywords): each.value for each in waiting.copy()})
            waiting.clear()
        if late:
            first = [_originals.get(id(argument), argument) for argument in arguments[:1]]
            if (key := key_of((*first, *arguments[1:]), keywords)) in late:
                return late[key]
        return function(*arguments, **keywords)

    def clear() -> None:
        waiting.clear()
        late.clear()
        CACHED_FUNCTION.cache_clear(cached)

    cached: Any = functools.lru_cache(**parameters)(compute)
    cached.__wrapped__, cached.cache_clear = function, clear
    cached._feedline_ready, cached._feedline_waiting = ready, waiting
    return cached


def _fill(cached: Any, results: list[tuple[Any, ...]]) -> None:
    for arguments, keywords, value in results:
        if all(map(_is_whole, (*arguments, *keywords.values()))):
            cached._feedline_ready.append(value)
            cached(*arguments, **keywords)
            cached._feedline_ready.clear()
        else:
            cached._feedline_waiting.append(Result(arguments, keywords, value))


def _is_whole(key: object) -> bool:
    """False while it is being unpickled, and its class has no `__hash__` yet, or it has no attributes."""
    if type(key) is _Original:
        return False
    try:
        hash(key)
    except Exception:
        return False
    return issubclass(type(key), _CODE) or (_equals_its_copy(key) and getattr(key, "__dict__", None) != {})
