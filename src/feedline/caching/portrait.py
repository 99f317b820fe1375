"""A digest of a plan's sources: a sample of their data, or for a stream its function and what that refers to.

Two portraits may stand for the same elements, as when data has moved. The stages are left to the cache's `version`.
"""

import hashlib
import heapq
import itertools
import os
import pickle
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.pipeline.compiler import OPEN_SHARDS, Plan
from feedline.tensors import as_array, is_plain_tensor, is_tensor
from feedline.transport.handles import reduce_handle
from feedline.transport.modules import is_own_path

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 256  # of one container
_MOST_VALUES = 1024  # of one array or string
_ATOMS = (type(None), bool, int, float, complex, str, bytes)


def spread(length: int, most: int) -> list[int]:
    """Positions from all over, at uneven steps, which no period in the data can match."""
    if length <= most:
        return list(range(length))
    edges = [length * part // most for part in range(most + 1)]
    return [start + zlib.crc32(b"%d" % start) % (stop - start) for start, stop in itertools.pairwise(edges)]


def shard_names(plan: Plan) -> list[str]:
    """Without their folders. Only for a stream with more shards than its first elements come from."""
    streams = [root for name, root in plan.program.roots if name == "shards" and len(root or ()) > OPEN_SHARDS]
    names = [str(shard) for shards in streams for shard in shards if isinstance(shard, (int, str, os.PathLike))]
    return [os.path.basename(name.partition("?")[0]) for name in names]


def portrait(plan: Plan) -> str:
    digest, seen = hashlib.blake2b(digest_size=8), set()
    objects: list[Any] = [plan]
    for value in objects:  # breadth first, so that one large object can't crowd out the others
        if type(value) in _ATOMS:
            digest.update(pickle.dumps(value[:_MOST_VALUES] if isinstance(value, (str, bytes)) else value, 4))
        elif id(value) not in seen and len(objects) < _MOST_OBJECTS:
            seen.add(id(value))
            try:
                parts = _parts(value)
            except Exception:  # it doesn't pickle, which is for its loader to say
                continue
            objects += [len(parts), *(parts[place] for place in spread(len(parts), _MOST_ITEMS))]
    return digest.hexdigest()


def _parts(value: Any) -> Sequence[Any]:
    kind = type(value)
    if kind is Plan:
        program = value.program
        sources = [*(source.data for source in program.sources), *(stream.open for stream in program.streams)]
        return [*sources, *(inner for _, inner in value.caches)]
    if isinstance(value, (list, tuple)) and kind in (list, tuple):
        return value
    if kind is dict:
        return [*value, *value.values()]
    if kind is set or kind is frozenset:  # their order differs from run to run
        return heapq.nsmallest(_MOST_ITEMS, (repr(item) for item in value if type(item) in _ATOMS))
    if issubclass(kind, (np.ndarray, pickle.PickleBuffer)) or is_plain_tensor(value):
        array = as_array(value) if is_tensor(value) else np.asarray(value)
        values = array.flat[spread(array.size, _MOST_VALUES)]
        return [array.shape, values.tolist() if array.dtype.hasobject else hashlib.blake2b(values.tobytes()).digest()]
    if kind is types.FunctionType:
        return _function_parts(value)
    if kind is types.CodeType:
        return [value.co_code, value.co_consts, value.co_names]
    if issubclass(kind, (type, types.ModuleType)):
        return [value.__name__]
    return [] if is_tensor(value) else _pickled_parts(value)


def _function_parts(function: Any) -> list[Any]:
    parts = [function.__name__, *(cell.cell_contents for cell in function.__closure__ or ())]
    if is_own_path(function.__code__.co_filename):
        parts += function.__code__, function.__defaults__, function.__kwdefaults__
        parts += map(function.__globals__.get, _names(function.__code__))
    return parts


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from _names(inner)


def _pickled_parts(value: Any) -> list[Any]:
    """What would travel to a worker, which leaves out connections and the like."""
    if (reduced := reduce_handle(value)) is NotImplemented:
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
