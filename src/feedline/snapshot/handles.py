"""What can't be copied to a worker. Read-only things are opened again, and what processes share stays shared.

- Files, gzip files, `.npz` archives, HDF5 nodes and SQLite connections are opened anew by name, at the same position. A
  file that is open for writing is refused, since workers would write over each other.
- A thread's lock and a `threading.local` arrive fresh.
- Memory that is mapped or shared goes to `mappings.py`, the objects of `multiprocessing` to `sharing.py`, and tensors
  to their framework.

A reducer refuses by raising TypeError with the reason, which the caller puts into an error that names the object. No
library is imported for this: if it isn't loaded, no object can be of its types.
"""

import ctypes
import functools
import gc
import gzip
import io
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import frameworks
from feedline.introspection.objects import assign
from feedline.introspection.pickle_walk import Reducer
from feedline.pickling.pickler import Call, Reduced
from feedline.randomness import is_generator
from feedline.randomness.search import generators_in
from feedline.snapshot import lending, mappings
from feedline.tensors import is_tensor

_FRESH = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


_reducers: weakref.WeakKeyDictionary[type, Reducer | None] = weakref.WeakKeyDictionary()


def reduce_handle(obj: object) -> Reduced:
    """How this object travels, or NotImplemented if a plain pickle will do."""
    reducer = _reducer_of(type(obj))
    return NotImplemented if reducer is None else reducer(obj)


def has_reducer(kind: type) -> bool:
    """Whether `reduce_handle` may have something to say about instances of this class."""
    return _reducer_of(kind) is not None


def _reducer_of(kind: type) -> Reducer | None:
    """Every object of a snapshot comes by here, so each class is looked into only once."""
    try:
        return _reducers[kind]
    except KeyError:
        reducer = _reducers[kind] = _reducer_for(kind)
        return reducer


def _reducer_for(kind: type) -> Reducer | None:
    sqlite3, home = sys.modules.get("sqlite3"), str(kind.__module__)
    if kind in _FRESH:
        return _reduce_fresh
    if issubclass(kind, _FILES):
        return _reduce_file
    if kind is gzip.GzipFile:
        return _reduce_gzip
    if issubclass(kind, getattr(sqlite3, "Connection", ())):
        return _reduce_database
    if kind is getattr(sqlite3, "Cursor", None):
        return _reduce_cursor
    if home.startswith("h5py._hl") and hasattr(kind, "file"):
        return _reduce_hdf5
    if kind is np.lib.npyio.NpzFile:
        return _reduce_npz
    if issubclass(kind, type):
        return _reduce_c_type
    if issubclass(kind, mappings.C_DATA):
        return mappings.reduce_c_data
    for framework in frameworks.imported():
        if (reducer := framework.handle_reducer(kind)) is not None:
            return reducer
    if _is_multiprocessing(kind):
        from feedline.snapshot import sharing

        return sharing.reduce_shared
    if home == "datasets.iterable_dataset" and kind.__name__ == "IterableDataset":
        return _reduce_streamed_dataset
    if isinstance(getattr(kind, "__setstate__", None), types.FunctionType) and kind.__dictoffset__:
        return _reduce_with_generators
    return None


def _reduce_fresh(obj: object) -> Reduced:
    return _FRESH[type(obj)], ()


def _reduce_gzip(file: Any) -> Reduced:
    if not file.readable():
        return NotImplemented
    return _at, (Call(gzip.open, _path_of(file.fileobj)), file.tell())


def _reduce_cursor(cursor: Any) -> Reduced:
    return _cursor, (cursor.connection, cursor.row_factory)


def _reduce_with_generators(obj: object) -> Reduced:
    """For an object with a `__setstate__`. See `_set_state_but_generators`."""
    if not any(map(is_generator, vars(obj).values())):
        return NotImplemented
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if len(reduced) != 5 or type(reduced[2]) is not dict:
        return NotImplemented
    return *reduced, _set_state_but_generators


def _set_state_but_generators(obj: Any, state: dict[str, Any]) -> None:
    """Its `__setstate__` may make new generators, which nobody would reseed. So those that were sent are put back."""
    sent = list(generators_in(state))
    obj.__setstate__(state)
    for path, generator in sent:
        assign(vars(obj), path, generator)


def _at(file: Any, position: int) -> Any:
    file.seek(position)
    return file


def _path_of(file: Any) -> str:
    """The absolute path under which a worker would find this very file."""
    name = getattr(file, "name", None)
    if not isinstance(name, (str, bytes, os.PathLike)) or not os.path.isfile(name):
        raise TypeError("it is not a file that can be opened again by its name")
    if not os.path.samestat(os.stat(name), os.fstat(file.fileno())):
        raise TypeError(f"{name!r} is no longer the file that was opened")
    return os.path.abspath(os.fsdecode(name))


def _reduce_file(file: Any) -> Reduced:
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if file.closed:
        return _closed_file, ()
    if file.writable():
        raise TypeError("it is open for writing, and workers would write over each other")
    if not isinstance(file, io.TextIOWrapper):
        return _at, (Call(open, _path_of(file), "rb"), file.tell())
    _path_of(file)
    position = _text_position(file)
    return _at, (Call(io.TextIOWrapper, file.buffer, file.encoding, file.errors, _newline_mode(file)), position)


def _newline_mode(file: io.TextIOWrapper) -> str | None:
    """It has no attribute for this, but holds it just before its `errors`."""
    held = gc.get_referents(file)
    before = held[[item is file.errors for item in held].index(True) - 1]
    return before if type(before) is str and before in ("", "\n", "\r", "\r\n") else None


def _text_position(file: io.TextIOWrapper) -> int:
    """What `tell` would say. The file is left where it was."""
    try:
        return file.tell()
    except OSError:  # after `next(file)`, as when a header is skipped, only counting tells
        left = _read_on(file)
        file.seek(0)
        whole = _read_on(file)
        file.seek(0)
        _read_on(file, whole - left)
        return file.tell()


def _read_on(file: io.TextIOWrapper, most: int = sys.maxsize) -> int:
    """Read up to `most` characters, and say how many there were."""
    count = 0
    while text := file.read(min(most - count, 1 << 20)):
        count += len(text)
    return count


def _closed_file() -> io.BytesIO:
    file = io.BytesIO()
    file.close()
    return file


def _reduce_database(connection: Any) -> Reduced:
    """A SQLite connection is opened again read-only, with the same factories."""
    cursor = connection.cursor()
    cursor.row_factory = None
    [(_, _, path), *attached] = [row for row in cursor.execute("PRAGMA database_list") if os.fsdecode(row[1]) != "temp"]
    if attached:
        raise TypeError("it has other databases attached")
    # A database in memory, or one with uncommitted changes, exists only here, so it travels whole.
    source = os.fsdecode(path) if path and not connection.in_transaction else connection.serialize()
    return _open_database, (source, _detected_types(cursor), connection.row_factory, connection.text_factory)


def _detected_types(cursor: Any) -> int:
    """The `detect_types` that a connection was opened with, which it shows only by what it does."""
    sqlite3 = sys.modules["sqlite3"]
    by_name = cursor.execute('SELECT 1 AS "a [b]"').description[0][0] == "a"
    converters, before = sqlite3.converters, dict(sqlite3.converters)
    converters["INT"] = converters["INTEGER"] = bytes
    try:
        by_type = any(type(page) is bytes for [page] in cursor.execute("SELECT rootpage FROM sqlite_master LIMIT 1"))
    finally:
        converters.clear()
        converters.update(before)
    return int(by_name * sqlite3.PARSE_COLNAMES + by_type * sqlite3.PARSE_DECLTYPES)


def _open_database(source: str | bytes, detect_types: int, row_factory: Any, text_factory: Any) -> Any:
    import sqlite3

    name = f"{Path(source).as_uri()}?mode=ro" if isinstance(source, str) else ":memory:"
    connection = sqlite3.connect(name, detect_types=detect_types, uri=True, check_same_thread=False)
    if isinstance(source, bytes):
        connection.deserialize(source[:18] + b"\1\1" + source[20:])  # memory can't hold one in WAL mode
    connection.row_factory, connection.text_factory = row_factory, text_factory
    return connection


def _cursor(connection: Any, row_factory: Any) -> Any:
    cursor = connection.cursor()
    cursor.row_factory = row_factory
    return cursor


def _reduce_hdf5(node: Any) -> Reduced:
    if not node.id.valid:
        return _closed_file, ()
    file = node.file
    if file.mode != "r":
        raise TypeError("its HDF5 file is open for writing: close it, and open it with mode 'r'")
    if not os.path.isfile(file.filename):
        raise TypeError("its HDF5 file can't be opened again by its name")
    reopened = Call(sys.modules["h5py"].File, os.path.abspath(file.filename), "r", swmr=file.swmr_mode)
    return _hdf5_node, (reopened, None if isinstance(node, type(file)) else node.name)


def _hdf5_node(file: Any, name: str | None) -> Any:
    return file if name is None else file[name]


def _reduce_npz(archive: Any) -> Reduced:
    if archive.zip is None:
        return _closed_file, ()
    options = {name: getattr(archive, name) for name in ("allow_pickle", "pickle_kwargs", "max_header_size")}
    return functools.partial(np.lib.npyio.NpzFile, own_fid=True, **options), (archive.zip.fp,)


def _reduce_c_type(kind: Any) -> Reduced:
    """The types of a `RawArray` and of a `RawValue`, which have no name to import, or one in the script."""
    if not issubclass(kind, mappings.C_DATA):
        return NotImplemented
    if issubclass(kind, ctypes.Array) and kind.__base__ is ctypes.Array and kind is kind._type_ * kind._length_:
        return operator.mul, (kind._type_, kind._length_)
    is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    if issubclass(kind, (ctypes.Structure, ctypes.Union)) and not is_importable:
        made_anew = {"__dict__", "__weakref__", *(field[0] for field in getattr(kind, "_fields_", ()))}
        members = {name: value for name, value in vars(kind).items() if name not in made_anew}
        return _c_type, (kind.__name__, kind.__bases__, members)
    return NotImplemented


def _c_type(name: str, bases: tuple[Any, ...], members: dict[str, Any]) -> Any:
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(members))


def _is_multiprocessing(kind: type) -> bool:
    return any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__[:-1])


def _reduce_streamed_dataset(dataset: Any) -> Reduced:
    """A Hugging Face stream shares its epoch, for workers that outlast a pass. Ours are told it with each snapshot."""
    lender = lending.current()
    if lender is None or not lender.remote or not is_tensor(vars(dataset).get("_epoch")):
        return NotImplemented
    return object.__new__, (type(dataset),), {**vars(dataset), "_epoch": int(dataset._epoch)}


def reduce_memmap(array: NDArray[Any]) -> Reduced:
    """An array that lies in a mapped file or in shared memory, however it was sliced, maps the same again."""
    if array.base is None:
        return NotImplemented
    return mappings.reduce_array(array)


def is_shared(obj: object) -> bool:
    """Whether other processes see what is done to this object, so that a copy of it would not do."""
    kind = type(obj)
    if issubclass(kind, (np.ndarray, mappings.C_DATA)):
        try:
            mapping = mappings.mapping_of(obj)
        except TypeError:  # it is shared, though it can't be with a worker
            return True
        return mapping is not None and not mapping.is_file
    if not has_reducer(kind):
        return False
    if _is_multiprocessing(kind):
        from feedline.snapshot import sharing

        return issubclass(kind, sharing.SHARED_KINDS)
    return any(framework.is_shared(obj) for framework in frameworks.imported())
