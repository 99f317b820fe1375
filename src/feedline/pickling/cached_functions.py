"""Pickles a `functools.lru_cache` function with the settings that it holds, as in `get_settings().size = 224`.

Its other results are left for each process to compute: those that can't have been changed, large ones, and connections.
"""

import enum
import functools
import gc
import pickle
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from feedline.introspection.objects import reachable
from feedline.randomness import has_random_state

CACHED_FUNCTION = type(functools.cache(int))

Result = tuple[tuple[Any, ...], dict[str, Any], Any]  # the arguments and keywords of a call, and what it gave

_MOST_RESULTS, _MOST_OBJECTS, _MOST_BYTES = 8, 2000, 16 << 10
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_HEAP_TYPE = 1 << 9
_WHOLE = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, PurePath, np.generic, np.dtype, range)
_LIBRARIES_OF_VALUES = ("builtins", "collections", "datetime", "decimal", "re", "types")


def reduce(cached: Any) -> tuple[Any, ...]:
    """The function, the cache's parameters, and the results that are to travel."""
    return _make, (cached.__wrapped__, cached.cache_parameters()), settings_in(cached) or None, None, None, _fill


def settings_in(cached: Any) -> list[Result]:
    """The results in a cache that the program may have changed, and that are small enough to be settings."""
    if not 0 < cached.cache_info().currsize <= _MOST_RESULTS:
        return []
    found = []
    for key, value in _entries(cached):
        call = _call_of(key, cached.cache_parameters()["typed"])
        if call is not None and type(value) not in _ATOMS and _is_small_and_portable(value):
            found.append((*call, value))
    return sorted(found, key=lambda result: repr(result[:2]))  # the cache's own order changes with use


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


def _call_of(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A key is the arguments, then a bare object and each keyword with its value, then perhaps their types."""
    items = list(key) if type(key) is tuple else [key]
    while is_typed and items and isinstance(items[-1], type):
        items.pop()
    mark = next((index for index, item in enumerate(items) if type(item) is object), len(items))
    arguments, keywords = items[:mark], items[mark + 1 :]
    if not all(type(item) in _ATOMS or isinstance(item, _WHOLE) for item in arguments + keywords):
        return None
    return tuple(arguments), dict(zip(keywords[::2], keywords[1::2]))


def _is_small_and_portable(value: object) -> bool:
    """Whether all that the value refers to is of a kind that can be copied, and there is little of it."""
    found = reachable([value], lambda obj: () if _is_leaf(obj) else gc.get_referents(obj))
    return all(count < _MOST_OBJECTS and _may_travel(obj) for count, obj in enumerate(found))


def _is_leaf(obj: object) -> bool:
    return type(obj) in _ATOMS or issubclass(type(obj), _WHOLE) or has_random_state(obj)


def _may_travel(obj: Any) -> bool:
    if type(obj) is np.ndarray:
        return obj.nbytes <= _MOST_BYTES and not obj.dtype.hasobject
    if type(obj) in (dict, list, tuple, set):
        return len(obj) <= _MOST_OBJECTS
    return _is_leaf(obj) or _is_record(obj)


def _is_record(obj: object) -> bool:
    """Whether it pickles, and holds nothing in native code."""
    kind = type(obj)
    if hasattr(kind, "__del__") or kind.__module__ == "ctypes":  # whose handles are plain numbers
        return False
    if not all(base.__flags__ & _HEAP_TYPE or base.__module__ in _LIBRARIES_OF_VALUES for base in kind.__mro__):
        return False
    if not (hasattr(obj, "__dict__") or hasattr(kind, "__slots__") or kind.__module__ in _LIBRARIES_OF_VALUES):
        return False
    try:
        return kind.__module__ == "re" or bool(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
    except Exception:
        return False


def _make(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """A cache can be filled only by calls, so `_fill` makes some whose results are ready."""
    ready: list[Any] = []

    @functools.wraps(function)
    def compute(*arguments: object, **keywords: object) -> Any:
        return ready.pop() if ready else function(*arguments, **keywords)

    cached: Any = functools.lru_cache(**parameters)(compute)
    cached.__wrapped__, cached._feedline_ready = function, ready
    return cached


def _fill(cached: Any, results: list[Result]) -> None:
    for arguments, keywords, value in results:
        cached._feedline_ready.append(value)
        cached(*arguments, **keywords)
        cached._feedline_ready.clear()
