"""Lets a worker find the script's classes by name, as `pickle.load` does for samples that a script has stored.

The pipeline's code need not name such a class, so its pickle doesn't hold it. Each one therefore has a small pickle of
its own, which a worker loads only if `__main__` is asked for that name.
"""

import io
import pickle
import sys
import weakref
from collections.abc import Container
from typing import Any

from numpy.typing import NDArray

from feedline.errors import ShippingError
from feedline.introspection import modules
from feedline.pickling.pickler import Reduced
from feedline.snapshot import handles
from feedline.snapshot.pickler import SnapshotContext, SnapshotPickler

Packed = dict[str, bytes | str]  # by its name in the script: a class's pickle, or why it has none

_MOST_OBJECTS, _MOST_BYTES = 1000, 1 << 18  # for one class, since every pass pays for classes that few workers want
_LARGE = "its code uses large values"

# By id. They are not tried again, since a library may serialise all of a table before the limit is met.
_large: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _SmallFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > _MOST_BYTES:
            raise TypeError(_LARGE)
        return super().write(data)


class _ClassPickler(SnapshotPickler):
    """Refuses what would need more than this one pickle in order to travel."""

    _objects = 0

    def reducer_override(self, obj: object) -> Reduced:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise TypeError(_LARGE)
        if handles.is_shared(obj):
            raise TypeError("its code uses an object that processes share")
        reduced = super().reducer_override(obj)
        if self.generators:
            raise TypeError("its code uses a random generator of the script's")
        return reduced

    def reduce_array(self, array: NDArray[Any]) -> Reduced:
        if array.nbytes > _MOST_BYTES:
            raise TypeError(_LARGE)
        return array.__reduce__()


def pack(context: SnapshotContext, known: Container[int]) -> Packed:
    """The user's classes among the script's globals. `known` has the ids of those that the pipeline's pickle holds."""
    script = modules.namespace_of(sys.modules.get("__main__")).copy()
    classes = {name: value for name, value in script.items() if issubclass(type(value), type)}
    return {
        name: _pickle(cls, context, known) for name, cls in classes.items() if modules.is_users_module(cls.__module__)
    }


def _pickle(cls: type, context: SnapshotContext, known: Container[int]) -> bytes | str:
    if id(cls) in _large and id(cls) not in known:
        return _LARGE
    file = _SmallFile()
    pickler = _ClassPickler(file, SnapshotContext(context.sentinels, context.patches))
    pickler.known = known
    try:
        pickler.dump(cls)
    except Exception as error:
        if str(error) == _LARGE:
            _large[id(cls)] = cls
        return str(error)
    return file.getvalue()


def serve(packed: Packed) -> None:
    """In a worker: have `__main__` give these classes, in the place of the last snapshot's."""
    loaded: dict[str, type] = {}

    def find(name: str) -> type:
        if name not in packed:
            raise AttributeError(
                f"module '__main__' has no attribute {name!r}. A worker finds only the script's classes by name, so "
                "define it in a module"
            )
        if isinstance(pickled := packed[name], str):
            raise ShippingError(
                f"the script's class `{name}` is looked up by its name, and can't be sent to a worker process for "
                f"that: {pickled}. Define it in a module, and import it into the script from there."
            )
        if name not in loaded:
            loaded[name] = pickle.loads(pickled)
        return loaded[name]

    vars(sys.modules["__main__"])["__getattr__"] = find
