"""The containers that samples are made of, and what counts as a leaf.

Mappings, tuples, named tuples, dataclasses and lists are containers. A list of numbers or of strings is a leaf.
"""

import copy
import dataclasses
import itertools
import sys
from collections import UserDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.tensors import is_plain_tensor

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_SUBSCRIPTED = (tuple, dict, list, Mapping)
IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None), *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_ATOMS = IMMUTABLE | {np.ndarray}


def is_list_of(value: object, kinds: tuple[type, ...]) -> bool:
    """Whether the value is a list, or nested lists, with nothing but `kinds` in it."""
    if type(value) is not list:
        return False
    others = [kind for kind in set(map(type, value)) if not issubclass(kind, kinds)]
    return not others or (others == [list] and all(is_list_of(item, kinds) for item in value))


def fields(value: Any) -> Sequence[Any] | None:
    """The keys, positions or field names of a container; None for a leaf."""
    kind = type(value)
    if kind in _ATOMS:
        return None
    if kind is dict:
        return list(value)
    if isinstance(value, tuple):
        return range(len(value))
    if isinstance(value, list):
        return None if is_list_of(value, NUMBERS) or is_list_of(value, (str, bytes)) else range(len(value))
    if isinstance(value, Mapping):
        return list(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(value)]
    return None


def is_subscripted(container: object) -> bool:
    return isinstance(container, _SUBSCRIPTED)


def child(container: Any, name: Any) -> Any:
    return container[name] if is_subscripted(container) else getattr(container, name)


def child_path(path: str, container: object, name: Any) -> str:
    return f"{path}[{name!r}]" if is_subscripted(container) else f"{path}.{name}"


def rebuild(template: Any, names: Sequence[Any], children: Sequence[Any]) -> Any:
    """A container of the template's own class with new children."""
    kind = type(template)
    if kind is tuple:
        return tuple(children)
    if kind is dict:
        return dict(zip(names, children))
    if isinstance(template, (tuple, list)):
        try:
            return kind._make(children) if hasattr(kind, "_make") else kind(children)
        except TypeError:  # such as torch.Size, which holds only integers
            return tuple(children)
    if isinstance(template, dict):
        mapping = copy.copy(template)
        for name, value in zip(names, children):
            mapping[name] = value
        return mapping
    if isinstance(template, Mapping):
        try:
            return kind(dict(zip(names, children)))
        except TypeError:  # its constructor wants something else
            return dict(zip(names, children))
    instance = copy.copy(template)  # not through __init__, whose checks are meant for one sample
    for name, value in zip(names, children):
        object.__setattr__(instance, name, value)
    return instance


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([function(item) if type(item) in _ATOMS else map_leaves(function, item) for item in value])
    if type(value) is dict:
        return dict(zip(value, map_leaves(function, tuple(value.values()))))
    names = fields(value)
    if names is None:
        return function(value)
    return rebuild(value, names, [map_leaves(function, child(value, name)) for name in names])


def leaves(value: Any) -> list[Any]:
    children = _children(value)
    if children is None:
        return [value]
    if _ATOMS.issuperset(map(type, children)):
        return list(children)
    return [leaf for each in children for leaf in leaves(each)]


def _children(value: Any) -> Collection[Any] | None:
    if type(value) is tuple or type(value) is dict:
        return value.values() if type(value) is dict else value
    names = fields(value)
    return None if names is None else [child(value, name) for name in names]


def size_of(value: Any) -> int:
    """About how many bytes it holds."""
    return sum(map(_size_of_leaf, leaves(value)))


def _size_of_leaf(leaf: Any) -> int:
    if type(leaf) is list:
        return len(leaf) and len(leaf) * _size_of_leaf(leaf[0])
    size = getattr(leaf, "nbytes", None)
    return size if type(size) is int else sys.getsizeof(leaf)


def _own_parts(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value, order="C", subok=not isinstance(value, np.memmap))
    if (names := fields(value)) is None:
        return value.copy() if type(value) is bytearray else value
    if isinstance(value, UserDict):  # with its attributes, which `rebuild` would take to be about one sample
        value = copy.copy(value)
        value.data = own(value.data)
        return value
    return rebuild(value, names, [own(child(value, name)) for name in names])


def own(value: Any, other: Callable[[Any], Any] = _own_parts) -> Any:
    """A copy that shares no container, array or tensor with the value. `other` copies what is not built in."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in IMMUTABLE:
        return value
    if kind is tuple:
        return tuple([own(item, other) for item in value])
    if kind is dict:
        return {key: own(item, other) for key, item in value.items()}
    if kind is list:
        return value.copy() if IMMUTABLE.issuperset(map(type, value)) else [own(item, other) for item in value]
    return value.clone() if is_plain_tensor(value) else other(value)


def steady(elements: Iterable[Any]) -> Iterator[Any]:
    """The elements, copied as they come if the code that makes them fills the same object again and again."""
    remaining = iter(elements)
    for first in remaining:
        as_it_was = own(first)
        for second in remaining:
            if _share_memory(first, second):
                return itertools.chain((as_it_was, own(second)), map(own, remaining))
            return itertools.chain((first, second), remaining)
        return iter((first,))
    return remaining


def _share_memory(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.may_share_memory(first, second)
    if type(first) in _ATOMS:
        return False
    if type(first) is tuple:
        return any(map(_share_memory, first, second))
    if type(first) is dict:
        return first is second or any(map(_share_memory, first.values(), map(second.get, first)))
    names = fields(first)
    if names is None:
        if is_plain_tensor(first):
            return is_plain_tensor(second) and bool(first.data_ptr() == second.data_ptr())
        return first is second and isinstance(first, (list, bytearray))
    if first is second and not isinstance(first, tuple):
        return True
    return names == fields(second) and any(_share_memory(child(first, name), child(second, name)) for name in names)
