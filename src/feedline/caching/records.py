"""One element as bytes: a JSON outline and its raw arrays. Reading an outline builds data and never runs code.

A record is a 4-byte length and the outline, then each blob, all padded to 64 bytes. In an outline, null, a boolean,
a number or a string stands for itself, and anything else is a list that begins with its kind.
"""

import collections
import dataclasses
import io
import json
import pathlib
import pickle
import struct
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from feedline.data.failures import NOTHING, Incomplete
from feedline.errors import DataError
from feedline.introspection.objects import all_classes
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor

_ALIGNMENT = 64  # part of the format
_LENGTH = struct.Struct("<I")
_parse = json.JSONDecoder().raw_decode  # `loads` takes as long again to look for white space
_LITERALS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


def padded(size: int) -> int:
    """Rounded up to where the next blob begins."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def field_names(kind: type) -> list[str] | None:
    """Of a named tuple or a dataclass."""
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


def defined_class(holder: str, module: str, name: str, fields: list[str]) -> type:
    """Among the classes that the program has defined: stored data never makes it import anything."""
    # Of one defined again, as in a notebook, the latest. A script's class may since have moved to a module.
    if alike := [kind for kind in all_classes() if kind.__qualname__ == name and field_names(kind) == fields]:
        return max(reversed(alike), key=lambda kind: kind.__module__ == module)
    raise DataError(
        f"{holder} holds instances of {name}({', '.join(fields)}), which this program has not "
        "defined. Import that class first."
    )


class RecordWriter:
    """`classes` collects those that the records refer to by number. Only a cache in memory may hold pickles."""

    def __init__(self, may_pickle: bool) -> None:
        self.classes: list[Any] = []
        self._may_pickle = may_pickle
        self._blobs: list[Any] = []

    def pieces(self, element: object) -> Iterator[Any]:
        """The buffers that make up an element's record."""
        self._blobs = []
        outline = json.dumps(self._outline(element), separators=(",", ":")).encode()
        for piece in (_LENGTH.pack(len(outline)) + outline, *self._blobs):
            yield piece
            yield bytes(padded(len(piece)) - len(piece))

    def _blob(self, data: Any) -> int:
        self._blobs.append(data)
        return len(data)

    def _number(self, kind: object) -> int:
        if kind not in self.classes:
            self.classes.append(kind)
        return self.classes.index(kind)

    def _outline(self, value: Any) -> Any:
        """The outline of a value. Its blobs are noted in the order in which a reader will meet them."""
        kind, name = type(value), type(value).__name__
        if kind in _LITERALS:
            return value
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            array = np.asarray(value)
            if not array.dtype.hasobject and array.dtype.isbuiltin != 2:
                size = self._blob(np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else b"")
                tag = "scalar" if isinstance(value, np.generic) else "array"
                return [tag, size, dtype_to_descr(array.dtype), array.shape]
        if is_plain_tensor(value):
            return ["tensor", dtype_name(value), self._outline(as_array(value))]
        if kind is set or kind is frozenset:  # in an order that is the same in every run, for the sake of its checksum
            return [name, *map(self._outline, sorted(value, key=repr))]
        if _COLLECTIONS.get(name) is kind:
            return [name, *map(self._outline, value)]
        if _MAPPINGS.get(name) is kind:
            return [name, *(self._outline(part) for item in value.items() for part in item)]
        if _BYTES.get(name) is kind:
            return [name, self._blob(value)]
        return self._unusual(value)

    def _unusual(self, value: object) -> Any:
        if self._may_pickle:
            file = io.BytesIO()
            _Pickler(file, self._number).dump(value)
            return ["pickle", self._blob(file.getvalue())]
        if (names := field_names(type(value))) is not None:
            return ["record", self._number(type(value)), *(self._outline(getattr(value, name)) for name in names)]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        remedy = "dict(...)" if isinstance(value, Mapping) else "numpy.asarray(...) or plain data"
        raise DataError(
            f"a cache on disk holds only data, so it can't hold a {type(value).__qualname__}. "
            f"Turn it into {remedy} before .cache(path), or cache in memory with .cache()."
        )


def checksum(element: object, classes: list[Any], may_pickle: bool) -> int:
    """Of the record that the element would have in a table with these classes."""
    writer, total = RecordWriter(may_pickle), 0
    writer.classes += classes
    for piece in writer.pieces(element):
        total = zlib.crc32(piece, total)
    return total


class _Pickler(pickle.Pickler):
    """Classes and functions stay out of the pickle, as those of the script can't be found by name in a worker."""

    def __init__(self, file: io.BytesIO, number: Callable[[Any], int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._number = number

    def persistent_id(self, obj: object) -> int | None:
        return self._number(obj) if isinstance(obj, (type, types.FunctionType)) else None


def opened(records: list[memoryview]) -> tuple[list[Any], list[int]]:
    """The outline of each record, and where its blobs begin."""
    ends = [4 + size for [size] in map(_LENGTH.unpack_from, records)]
    text = b",".join([record[4:end] for record, end in zip(records, ends)])
    return _parse(f"[{text.decode()}]")[0], list(map(padded, ends))


@dataclasses.dataclass(slots=True)
class RecordReader:
    """Of one record. Its arrays are views of the record unless `copy` is set."""

    record: memoryview
    position: int  # of the next blob
    classes: list[Any]
    may_unpickle: bool
    copy: bool = False

    def element(self) -> Any:
        """The whole element, for a reader at position 0."""
        [size] = _LENGTH.unpack_from(self.record)
        return self.value(_parse(str(self._blob(4 + size)[4:], "ascii"))[0])

    def _blob(self, size: int) -> memoryview:
        start = self.position
        self.position += padded(size)
        return self.record[start : start + size]

    def value(self, outline: object) -> Any:
        """What this part of the outline stands for. It takes that part's blobs."""
        if type(outline) is not list:
            return outline
        kind, *parts = outline
        if kind == "array" or kind == "scalar":
            array = np.ndarray(parts[2], _dtype(parts[1]), self._blob(parts[0]))
            if kind == "scalar":
                return array.copy()[()]
            return array.copy() if self.copy else array
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self.value, parts))
        if kind in _MAPPINGS:
            values = map(self.value, parts)
            return _MAPPINGS[kind](zip(values, values))
        if kind in _BYTES:
            return _BYTES[kind](self._blob(parts[0]))
        return self._unusual(kind, parts)

    def _unusual(self, kind: str, parts: list[Any]) -> Any:
        if kind == "tensor":
            array = self.value(parts[1])
            return as_tensor(array if array.flags.writeable else array.copy(), parts[0])
        if kind == "path":
            return pathlib.Path(parts[0])
        if kind == "record":
            return instance_of(self.classes[parts[0]], list(map(self.value, parts[1:])))
        if kind == "pickle" and self.may_unpickle:
            return _Unpickler(self._blob(parts[0]), self.classes).load()
        if kind == "failure":  # only in format 1
            error = Incomplete(f"it failed when the cache was filled ({parts[0]}). To try again, fill the cache anew.")
            error.rest = self.value(parts[1]) if len(parts) > 1 else NOTHING
            raise error
        raise DataError(f"the cache holds a value of the unknown kind {kind!r}: delete it")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview, classes: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, number: int) -> Any:
        return self._classes[number]


def _dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(description) if type(description) is str else descr_to_dtype(description)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise DataError("the cache holds an array of objects, which no cache is written with: delete it")
    return dtype


def instance_of(kind: Any, values: list[Any]) -> Any:
    """A named tuple or a dataclass with these values in its fields, made without calling the class."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    instance = object.__new__(kind)
    for field, value in zip(dataclasses.fields(kind), values):
        object.__setattr__(instance, field.name, value)
    return instance
