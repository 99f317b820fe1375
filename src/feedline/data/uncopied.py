"""Tells the user when an object that can't be copied is handed out again with other contents.

Such an object, a handle, goes into samples as it is. That is right for a lock or an open file, and wrong for a frame
that a reader fills again. So the first few times that a class is met, a digest of the object's contents is kept, and a
warning is logged if the same object comes back with another.
"""

import contextlib
import logging
import weakref
from collections import Counter
from typing import Any, TypeVar

import numpy as np
import xxhash

from feedline.tensors import as_array, is_plain_tensor

T = TypeVar("T")

logger = logging.getLogger("feedline")

_MOST_LOOKS = 64  # for each class, so that a handle in every sample soon costs nothing
_MOST_PARTS, _MOST_BYTES = 32, 32 << 20

_looks: Counter[str] = Counter()
_contents: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by id, of the objects that are alive


def uncopied(value: T) -> T:
    """The value itself, which goes into a sample as it is."""
    name = type(value).__qualname__
    if _looks[name] < _MOST_LOOKS:
        _looks[name] += 1
        if _has_changed(value):
            _looks[name] = _MOST_LOOKS
            logger.warning(
                "several samples hold one %s, which has changed between them. It can't be copied, as it can't be "
                "pickled or has a __del__, so they may all show its last contents. Give each sample what it needs of "
                "the object, or a new one, or give the class a __deepcopy__.",
                name,
            )
    return value


def _has_changed(value: Any) -> bool:
    key = id(value)
    try:
        reference = weakref.ref(value, lambda _, forget=_contents.pop: forget(key, None))  # type: ignore[misc]
    except TypeError:  # holding it would put off its `__del__`
        return False
    now = _contents_of(value, 3)
    _, before = _contents.setdefault(key, (reference, now))
    return bool(before != now)


def _contents_of(value: Any, depth: int) -> Any:
    if isinstance(value, (str, bytes)):
        return hash(value)
    if isinstance(value, (int, float, np.generic)):
        return repr(value)
    if is_plain_tensor(value):
        value = as_array(value.detach())
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        return xxhash.xxh3_64_intdigest(view.tobytes()) if view.nbytes <= _MOST_BYTES else None
    if not depth:
        return None
    parts = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", {})
    if isinstance(parts, dict):
        parts = list(parts.values()) if len(parts) <= _MOST_PARTS else []
    if not isinstance(parts, (list, tuple)):
        return None
    return [_contents_of(part, depth - 1) for part in parts[:_MOST_PARTS]]
