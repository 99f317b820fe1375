"""Open handles and locks don't travel, so each worker gets its own: read-only things are opened again."""

import functools
import gc
import gzip
import io
import mmap
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.transport.pickling import Reduced

_FRESH = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def reduce_handle(obj: Any) -> Reduced:
    kind = type(obj)
    if kind in _FRESH:
        return _FRESH[kind], ()
    if kind is threading.local:
        return threading.local, ()
    if issubclass(kind, _FILES):
        return _reduce_file(obj)
    if kind is gzip.GzipFile and obj.readable():
        return _at, (_Call(gzip.open, _path_of(obj.fileobj)), obj.tell())
    if issubclass(kind, getattr(sys.modules.get("sqlite3"), "Connection", ())):
        return _reduce_database(obj)
    if kind is getattr(sys.modules.get("sqlite3"), "Cursor", None):
        return _cursor, (obj.connection, obj.row_factory)
    if kind.__module__.startswith("h5py._hl") and hasattr(kind, "file"):
        return _reduce_hdf5(obj)
    return NotImplemented


class _Call:
    """Unpickles as the result of the call."""

    def __init__(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        self._reduced = functools.partial(function, **keywords), arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


def _at(file: Any, position: int) -> Any:
    file.seek(position)
    return file


def _path_of(file: Any) -> str:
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
        return _at, (_Call(open, _path_of(file), "rb"), file.tell())
    _path_of(file)
    position = _text_position(file)
    return _at, (_Call(io.TextIOWrapper, file.buffer, file.encoding, file.errors, _newline_mode(file)), position)


def _newline_mode(file: io.TextIOWrapper) -> str | None:
    """It has no attribute for this, but holds it just before its `errors`."""
    held = gc.get_referents(file)
    before = held[[item is file.errors for item in held].index(True) - 1]
    return before if type(before) is str and before in ("", "\n", "\r", "\r\n") else None


def _text_position(file: io.TextIOWrapper) -> int:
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
    count = 0
    while text := file.read(min(most - count, 1 << 20)):
        count += len(text)
    return count


def _closed_file() -> io.BytesIO:
    file = io.BytesIO()
    file.close()
    return file


def _reduce_database(connection: Any) -> Reduced:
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
    reopened = _Call(sys.modules["h5py"].File, os.path.abspath(file.filename), "r", swmr=file.swmr_mode)
    return _hdf5_node, (reopened, None if isinstance(node, type(file)) else node.name)


def _hdf5_node(file: Any, name: str | None) -> Any:
    return file if name is None else file[name]


def reduce_memmap(array: NDArray[Any]) -> Reduced:
    """An array that lies in a mapped file, however it was sliced, maps that file again."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and array.size):
        return NotImplemented
    if whole.mode == "c" or whole.filename is None or not _still_in_file(whole):
        return NotImplemented  # what it holds is not, or no longer, in a file
    offset = array.ctypes.data - whole.ctypes.data
    mapped = _Call(np.memmap, whole.filename, np.uint8, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes)
    return _view_of, (type(array), array.shape, array.dtype, mapped, offset, array.strides)


def _still_in_file(whole: Any) -> bool:
    """Another file may have taken its name. A mapping doesn't tell which file it is of, so they are spot-checked."""
    mapped = whole.base
    try:
        with open(whole.filename, "rb", buffering=0) as file:
            start = whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY
            spots = np.linspace(0, max(0, len(mapped) - 512), 16).astype(np.int64).tolist()
            return os.fstat(file.fileno()).st_size == mapped.size() and all(
                file.seek(start + spot) >= 0 and file.read(len(piece := mapped[spot : spot + 512])) == piece
                for spot in spots
            )
    except OSError:
        return False


def _view_of(kind: Any, shape: Any, dtype: Any, mapped: Any, offset: int, strides: Any) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, mapped, offset, strides)
    if kind is np.memmap:
        array.__array_finalize__(mapped)
    return array
