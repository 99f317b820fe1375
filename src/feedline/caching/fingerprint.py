"""A digest of any value, which is the same in every run of a program and changes whenever the value does.

Each object is taken apart into plain data and further objects, mostly as pickle would. Unlike a pickle, the digest
takes the user's own functions and classes by their code, wherever they were defined, and doesn't depend on addresses,
the order of sets, or the lines that the code is on.
"""

import ctypes
import dataclasses
import functools
import io
import os
import pathlib
import pickle
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline import frameworks
from feedline.caching.code import code_parts, library_settings
from feedline.caching.named_files import NamedFiles, looks_like_file
from feedline.introspection.modules import is_users_module, own_modules
from feedline.introspection.objects import attributes
from feedline.introspection.pickle_walk import reduce_as_pickle
from feedline.ops.base import Operator
from feedline.randomness import global_generators, has_random_state, is_key
from feedline.snapshot import mappings, patches
from feedline.snapshot.handles import is_shared, reduce_handle

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_CONTAINERS: dict[type, str] = {list: "list", tuple: "tuple", dict: "dict"}
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
_PATH = type(pathlib.Path())
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CHUNK_BYTES, _CHUNK_ITEMS = 16 << 20, 4096
_DEEPEST_LEVEL, _WIDEST_LEVEL = 6, 1 << 20
_FEW_ITEMS = 1024  # a string among more than this many is a sample, not the name of a folder
_MAPPED_BYTES = 1 << 20  # from this size on, a file that is mapped read-only is known by its size and time
_WRAPPERS = ("functools", "numba")  # libraries that memoise or compile a function
# The modules of locks, loggers and the like, which have a state but don't decide a result.
_HOLD_NO_DATA = ("_thread", "_abc", "loguru._logger", "tqdm.std")


@dataclasses.dataclass(slots=True)
class _Open:
    """An object whose parts are being hashed."""

    identity: object
    parts: Iterator[Any]
    hasher: xxhash.xxh3_128


class Fingerprinter:
    """Digests values, and meanwhile notes the files that they name and the objects that it can't look into.

    Feedline reseeds random generators, so their states count only with `keeps_random_state`, as in a stream.
    """

    def __init__(self, files: NamedFiles, keeps_random_state: bool) -> None:
        self.opaque: list[type] = []
        self._files, self._keeps_random_state = files, keeps_random_state
        self._digests: dict[object, bytes] = {}
        self._alive: list[Any] = []  # or another object could get the id of one that was made along the way

    def digest(self, value: object) -> str:
        """In hexadecimal. An object that was met before, also in an earlier call, is not taken apart again."""
        stack = [_Open(None, iter([value]), xxhash.xxh3_128())]  # a chain of objects may be too long for recursion
        while True:
            top = stack[-1]
            for part in top.parts:
                if type(part) in _ATOMS:
                    top.hasher.update(self._flat([part], small=True))
                elif (known := self._digests.get(identity := _identity(part))) is not None:
                    top.hasher.update(known)
                else:
                    self._digests[identity] = b"cycle %d" % len(stack)
                    self._alive.append(part)
                    stack.append(_Open(identity, iter(self._parts(part)), xxhash.xxh3_128()))
                    break
            else:
                stack.pop()
                if not stack:
                    return top.hasher.hexdigest()
                self._digests[top.identity] = top.hasher.digest()
                stack[-1].hasher.update(top.hasher.digest())

    def _flat(self, atoms: Sequence[Any], small: bool) -> bytes:
        """The digest of plain values. With `small`, they are too few to be samples."""
        self._files.note([atom for atom in atoms if type(atom) is str], are_few=small)
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 4)
        pickler.fast = True  # no memo, with which equal strings that are one object would differ from two
        pickler.dump(atoms)
        return xxhash.xxh3_128_digest(file.getvalue())

    def _parts(self, value: Any) -> Iterable[Any]:
        """The values that stand for an object, each of which is digested in its turn."""
        kind = type(value)
        if kind is list or kind is tuple:
            return self._sequence_parts(kind.__name__, value)
        if kind is dict or kind is types.MappingProxyType:
            return self._sequence_parts("dict", [*value.keys(), *value.values()])
        if kind in _VIEWS:
            return ["view", list(value)]
        if issubclass(kind, (set, frozenset)):
            return [kind, sorted(map(self.digest, value)), attributes(value)]
        if issubclass(kind, pathlib.PurePath):
            self._files.note_path(str(value))
            return ["path", str(value)]
        if kind is np.ndarray or kind is np.memmap:
            return self._array_parts(value)
        if kind in (bytearray, memoryview, pickle.PickleBuffer):
            return ["buffer", np.asarray(memoryview(value))]
        if (parts := code_parts(value)) is not None:
            if parts[0] == "installed":
                return [*parts, *library_settings(parts[1], self._patches)]
            return parts
        try:
            return self._object_parts(value)
        except Exception:  # it doesn't pickle
            return self._unpicklable_parts(value)

    @functools.cached_property
    def _patches(self) -> dict[patches.Place, Any]:
        return patches.find(own_modules())

    def _sequence_parts(self, name: str, items: Sequence[Any]) -> Iterator[Any]:
        """A dataset may have millions of rows, so their containers are opened together, a level at a time."""
        yield name
        for start in range(0, len(items), _CHUNK_ITEMS):
            yield from self._chunk_parts(items[start : start + _CHUNK_ITEMS], len(items))

    def _chunk_parts(self, level: Sequence[Any], total: int) -> Iterator[Any]:
        """For some of a sequence's `total` items."""
        for _ in range(_DEEPEST_LEVEL):
            outline, containers, others = self._sorted_out(level)
            yield self._flat(outline, small=max(total, len(level)) <= _FEW_ITEMS)
            yield from others
            level = containers
            if not containers or sum(map(len, containers)) > _WIDEST_LEVEL:  # as when all rows share a large dict
                break
            level = _contents(containers)
        yield from level

    def _sorted_out(self, level: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Plain data for each item; the containers among them; and the objects that take more than that."""
        if set(map(type, level)) <= _ATOMS:
            return list(level), [], []
        outline, containers, others = [], [], []
        for item in level:
            kind = type(item)
            if kind in _ATOMS:
                outline.append(item)
            elif kind in _CONTAINERS and len(item) <= _CHUNK_ITEMS:
                outline.append((_CONTAINERS[kind], len(item)))
                containers.append(item)
            elif kind in _NUMPY_NUMBERS or (kind is np.ndarray and item.dtype.kind in "biuf" and item.size < 1 << 16):
                outline.append((item.dtype.str, item.shape, xxhash.xxh3_128_digest(item.tobytes())))
            elif kind is _PATH:
                self._files.note_path(str(item))
                outline.append(("path", str(item)))
            else:
                outline.append(())
                others.append(item)
        return outline, containers, others

    def _array_parts(self, array: NDArray[Any]) -> Iterator[Any]:
        """Its bytes, unless it is a large file that is mapped read-only, or holds objects or the names of files."""
        yield from ("array", array.shape, str(array.dtype))
        may_be_file = not array.flags.writeable and array.nbytes >= _MAPPED_BYTES and not is_shared(array)
        if may_be_file and (reduced := mappings.reduce_array(array)) is not NotImplemented:
            yield reduced[1]
        elif array.dtype.hasobject or (array.dtype.kind == "U" and array.size and looks_like_file(array.item(0))):
            yield array.reshape(-1).tolist()
        elif array.nbytes:
            rows = np.atleast_1d(array)
            step = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
            for start in range(0, len(rows), step):
                chunk = np.ascontiguousarray(rows[start : start + step])
                yield xxhash.xxh3_128_digest(chunk.reshape(-1).view(np.uint8).data)

    def _object_parts(self, value: Any) -> Sequence[Any]:
        """What its pickle would hold, but for objects whose pickle has too little or too much to tell runs apart."""
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if issubclass(kind, threading.local):
            return [kind, vars(value)]
        if kind.__module__.startswith("absl.flags") and hasattr(kind, "value"):  # a flag, or its holder
            return [kind, value.name, value.value]
        if kind.__module__.startswith("absl.flags") and hasattr(kind, "flag_values_dict"):
            return [kind, sorted(value.flag_values_dict().items())]
        if kind.__module__ in _HOLD_NO_DATA or value is os.environ or any(value is rng for rng in global_generators()):
            return [kind]
        if has_random_state(value) and not is_key(value) and not self._keeps_random_state:
            return [kind]
        for framework in frameworks.imported():
            if (parts := framework.key_parts(value)) is not None:
                return parts
        if library == "feedline" and hasattr(kind, "_feedline_factory"):  # from `per_worker`, whose token is random
            return ["per_worker", value._feedline_factory]
        if library == "feedline" and hasattr(kind, "key_values") and not issubclass(kind, Operator):
            return ["feedline", *value.key_values()]  # by the user's arguments alone, which no refactoring changes
        wrappers = [*_WRAPPERS, *(name for framework in frameworks.imported() for name in framework.compilers)]
        if library in wrappers and "__wrapped__" in attributes(value) and not issubclass(kind, functools.partial):
            return [kind, value.__wrapped__]  # without what it has remembered or compiled so far
        if library == "pyarrow" and hasattr(kind, "to_pylist") and len(value) and _lists_files(value):
            return [kind, value.to_pylist()]
        if library == "multiprocessing":
            return [kind, _shared_contents(value)]
        if issubclass(kind, (ctypes.Array, ctypes._SimpleCData)):
            return [kind.__name__, bytes(value)]
        if issubclass(kind, weakref.ref):
            return [kind, value()]
        if (reduced := reduce_handle(value)) is NotImplemented:
            reduced = reduce_as_pickle(value)
        if isinstance(reduced, str):  # a global of that name
            return [kind, reduced, *_behind_the_name(value)]
        return [kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5]), *_decorated_code(value)]

    def _unpicklable_parts(self, value: object) -> Sequence[Any]:
        """Its attributes. One that has none is noted as `opaque`."""
        kind = type(value)
        if issubclass(kind, io.IOBase):  # it is for output, as a file that is being read does pickle
            return [kind]
        if not (found := attributes(value)):
            self.opaque.append(kind)
        return [kind, found]


def _identity(value: object) -> object:
    if type(value) is types.MethodType:  # each look at a method makes a new object
        return id(value.__func__), id(value.__self__)
    return id(value)


def _behind_the_name(value: object) -> list[Any]:
    """What counts of an object that is pickled by its name. A library's own counts by that alone."""
    return [attributes(value)] if is_users_module(type(value).__module__) else _decorated_code(value)


def _decorated_code(value: object) -> list[Any]:
    """The functions in an object that a decorator has made of the user's code. Its pickle may only name them."""
    found = attributes(value) if callable(value) else {}
    return list(filter(callable, found.values())) if is_users_module(found.get("__module__")) else []


def _contents(containers: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for container in containers:
        found += container
        if type(container) is dict:
            found += container.values()
    return found


def _lists_files(column: Any) -> bool:
    first = column.slice(0, 1).to_pylist()[0]
    return type(first) is str and looks_like_file(first)


def _shared_contents(value: object) -> Any:
    """Of one of multiprocessing's objects, whose pickle only says where it is. Locks and queues have none."""
    for method in ("_getvalue", "get_obj"):  # of a manager's proxy, and of a `Value` or an `Array`
        if hasattr(type(value), method):
            return getattr(value, method)()
    return getattr(value, "buf", None)
