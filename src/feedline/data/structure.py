"""The tree walk: which values are containers, and how to take one apart and put it together again.

A sample is a tree. Mappings, tuples, named tuples, dataclasses and lists are its containers, and anything else is a
leaf. A list of numbers or of strings is a leaf too, such as a text's tokens. In a sample that is to be batched, so is
any other list whose length is a matter of the data: see `sample_fields`.

Three functions define the tree, and every walk in the package is written with them: `fields` names a container's
children, `child` gets one, and `rebuild` makes a container of the same class with others. `leaves` and `map_leaves` are
the two commonest walks.
"""

import contextlib
import copy
import dataclasses
import gc
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.data.copying import IMMUTABLE
from feedline.tensors import is_tensor

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_SUBSCRIPTED = (tuple, dict, list, Mapping)
_OBJECT_BYTES = 32  # of a number, or a string without its text
_ATOMS = IMMUTABLE | {np.ndarray}


class FieldList(list[Any]):
    """A list of a sample's fields on its way to `.unbatch()`, which takes a plain list to be a list of samples.

    `depth` is how many times it has been batched.
    """

    def __init__(self, items: Iterable[Any] = (), depth: int = 1) -> None:
        super().__init__(items)
        self.depth = depth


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


def sample_fields(value: Any) -> Sequence[Any] | None:
    """`fields`, but a list of records, such as the turns of a chat or the boxes of an image, is a leaf."""
    names = fields(value)
    if names and type(value) is list and _are_records(value):
        return None
    return names


def _are_records(items: list[Any]) -> bool:
    """Containers, and not each with arrays of its own to stack, as two views of an image are."""
    if not all(isinstance(item, (Mapping, tuple)) or dataclasses.is_dataclass(item) for item in items):
        return False
    return not all(any(map(_is_array, leaves(item))) for item in items)


def _is_array(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 0 or is_tensor(leaf)


def is_subscripted(container: object) -> bool:
    """Whether its children are items, and not attributes."""
    return isinstance(container, _SUBSCRIPTED)


def child(container: Any, name: Any) -> Any:
    """The child with one of the names that `fields` gave."""
    return container[name] if is_subscripted(container) else getattr(container, name)


def child_path(path: str, container: object, name: Any) -> str:
    """How an error spells the way to a child, as in `sample['image']`."""
    return f"{path}[{name!r}]" if is_subscripted(container) else f"{path}.{name}"


def rebuild(template: Any, names: Sequence[Any], children: Sequence[Any]) -> Any:
    """A container of the template's own class with new children."""
    kind = type(template)
    if kind is tuple:
        return tuple(children)
    if kind is dict:
        return dict(zip(names, children))
    if kind is FieldList:
        return FieldList(children, template.depth)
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
    """The same structure, with `function(leaf)` for each leaf."""
    names = fields(value)
    if names is None:
        return function(value)
    return rebuild(value, names, [map_leaves(function, child(value, name)) for name in names])


def leaves(value: Any) -> list[Any]:
    """In the order of the fields, depth first."""
    names = fields(value)
    if names is None:
        return [value]
    return [leaf for name in names for leaf in leaves(child(value, name))]


def size_of(value: Any, depth: int = 3) -> int:
    """About how many bytes it holds. It looks into objects of other classes to this `depth`."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes)
    if kind is str or kind is bytes:
        return _OBJECT_BYTES + len(value)
    if kind in IMMUTABLE:
        return _OBJECT_BYTES
    if kind is list:  # which may be long, as tokens are
        kinds = set(map(type, value))
        if kinds <= {str, bytes}:
            return _OBJECT_BYTES * len(value) + sum(map(len, value))
        if kinds <= {int, float, bool}:
            return _OBJECT_BYTES * len(value)
    if kind is tuple or kind is list or kind is dict:
        return sum([size_of(item, depth) for item in (value.values() if kind is dict else value)])
    return _size_of_object(value, depth)


def _size_of_object(value: Any, depth: int) -> int:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return size_of(value.ravel().tolist(), depth)
    if hasattr(type(value), "nbytes"):
        with contextlib.suppress(Exception):  # as a sparse tensor raises
            return int(value.nbytes)
    pillow: Any = sys.modules.get("PIL.Image")
    if hasattr(pillow, "Image") and isinstance(value, pillow.Image):
        return int(value.width * value.height * len(value.getbands()))
    if not depth or isinstance(value, (type, types.ModuleType, types.FunctionType)):
        return sys.getsizeof(value)
    return sys.getsizeof(value) + size_of(tuple(gc.get_referents(value)), depth - 1)
