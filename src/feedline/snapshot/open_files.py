"""Open files, gzip files, `.npz` archives, HDF5 nodes and SQLite connections, which a worker opens anew by name.

Each is opened with the same options, and at the same position. A file that is open for writing is refused, since
workers would write over each other. `handles.py` asks `reducer_for`, and says how a reducer refuses.
"""

import functools
import gc
import gzip
import io
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from feedline.introspection.pickle_walk import Reduced, Reducer
from feedline.pickling.pickler import Call

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def reducer_for(kind: type) -> Reducer | None:
    """How instances of this class travel, if they are open files of any of these kinds."""
    sqlite3 = sys.modules.get("sqlite3")
    if issubclass(kind, _FILES):
        return _reduce_file
    if kind is gzip.GzipFile:
        return _reduce_gzip
    if issubclass(kind, getattr(sqlite3, "Connection", ())):
        return _reduce_database
    if kind is getattr(sqlite3, "Cursor", None):
        return _reduce_cursor
    if str(kind.__module__).startswith("h5py._hl") and hasattr(kind, "file"):
        return _reduce_hdf5
    if kind is np.lib.npyio.NpzFile:
        return _reduce_npz
    return None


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


def _reduce_gzip(file: Any) -> Reduced:
    if not file.readable():
        return NotImplemented
    return _at, (Call(gzip.open, _path_of(file.fileobj)), file.tell())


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


def _reduce_cursor(cursor: Any) -> Reduced:
    return _cursor, (cursor.connection, cursor.row_factory)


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
