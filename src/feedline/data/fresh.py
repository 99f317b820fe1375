"""A large array that nobody else can reach can't be filled again, so it is kept without a copy.

Reference counts prove that. One reference too many only costs a copy.
"""

import gc
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.data.collate import has_large_leaves
from feedline.data.copying import IMMUTABLE, copy_value
from feedline.data.failures import copy_element


def _counts(objects: Iterable[Any]) -> list[int]:
    """Counted through `map`, so the result doesn't depend on how this Python passes variables to a call."""
    return list(map(sys.getrefcount, objects))


[_ONE_HOLDER] = _counts([object()])


def copy_each(elements: Iterable[Any]) -> Iterator[Any]:
    """Each of a node's elements, in a form that making the next one can't change."""
    remaining = iter(elements)
    unshared = object()
    for element in remaining:
        if not has_large_leaves(element):  # copying is quicker than asking
            yield copy_element(element)
            yield from map(copy_element, remaining)
            return
        count, least = _counts((element, unshared))
        if count == least + _holds(remaining, element):
            yield _copy_shared_parts(element)
        else:
            yield copy_element(element)


def _holds(elements: Iterator[Any], element: Any) -> bool:
    """A node's generator still has in a variable what it has just yielded, and does nothing more with it."""
    return type(elements) is types.GeneratorType and id(element) in map(id, gc.get_referents(elements))


def _copy_shared_parts(value: Any) -> Any:
    """`copy_value`, for a value that nobody else holds."""
    kind = type(value)
    if kind is np.ndarray and value.flags.c_contiguous and _has_its_memory_alone(value):
        return value
    if kind is dict:
        return dict(zip(value, _copy_items(value.values())))
    if (kind is tuple or kind is list) and not IMMUTABLE.issuperset(map(type, value)):
        return kind(_copy_items(value))
    return copy_element(value)


def _copy_items(items: Iterable[Any]) -> list[Any]:
    counts = _counts(items)
    return [
        _copy_shared_parts(item) if count == _ONE_HOLDER else copy_value(item) for item, count in zip(items, counts)
    ]


def _has_its_memory_alone(array: Any) -> bool:
    """Every view or export of an array's memory holds a reference to that array."""
    if array.dtype.hasobject or not array.flags.writeable or weakref.getweakrefcount(array):
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    if type(array.base) is not np.ndarray or array.base.nbytes != array.nbytes:  # a crop would keep the whole alive
        return False
    return _counts(map(operator.attrgetter("base"), [array])) == [_ONE_HOLDER] and _has_its_memory_alone(array.base)
