"""What `check` sees of one value, in the worker that made it: its layout, its NaNs and a digest of its bytes.

The `Inspector` is the pass's observer. Only its small `Look` at each value travels back, and never the data.
"""

import contextlib
import functools
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.data.collate import ROOT
from feedline.data.columns import Struct
from feedline.data.padding import Padding, pads_of
from feedline.data.structure import NUMBERS, child, child_path, fields, is_list_of
from feedline.pickling.pickler import Pickler
from feedline.tensors import dtype_name, is_tensor, values_of

# What is expected of the sizes of a leaf
FIXED = "fixed"  # it is stacked
FREE = "free"  # it is padded, or joined by the user's function
UNKNOWN = "unknown"  # nothing joins it: the data must tell
ROWS = "rows"  # likewise, but it is a batch, which may be short

EMPTY = "an empty list"  # which has no dtype


class Leaf(NamedTuple):
    path: str
    dtype: str  # or the type of what is no array
    shape: tuple[int, ...] | None
    sizes: str


Layout = tuple[Leaf, ...]


class Look(NamedTuple):
    sample: Any
    layout: Layout
    digests: tuple[int, ...]  # of each leaf
    nonfinite: tuple[tuple[str, str], ...]  # the path, and what it holds


@dataclass(frozen=True)
class Inspector:
    """An `Observer` whose notes are looks."""

    gives_batches: bool  # the source's elements are batches already
    allows_nan: bool  # it stands for a missing value

    def sample(self, name: Any, value: Any, is_stacked: bool, pad: Any) -> Look:
        return self._look_at(name, value, ROOT, FIXED if is_stacked else FREE, pad)

    def output(self, name: Any, value: Any, is_joined: bool) -> Look:
        if is_joined or self.gives_batches:
            return self._look_at(name, value, "batch", FREE if is_joined else ROWS)
        return self._look_at(name, value, ROOT, UNKNOWN)

    def _look_at(self, name: Any, value: Any, root: str, sizes: str, pad: Any = None) -> Look:
        layout, digests, nonfinite = [], [], []
        for path, leaf, expected in _leaves(value, root, sizes, pad):
            dtype, array = _as_array(leaf)
            shape = None if array is None else array.shape
            layout.append((path, dtype, (0,) * len(shape) if shape and expected == FREE else shape, expected))
            digests.append(_digest(leaf, array))
            if found := _nonfinite(leaf, array, dtype, self.allows_nan):
                nonfinite.append((path, found))
        return Look(name, _shared(tuple(layout)), tuple(digests), tuple(nonfinite))


@functools.lru_cache(maxsize=256)
def _shared(layout: tuple[Any, ...]) -> Layout:
    """Equal layouts are one object, which is pickled once."""
    return tuple(Leaf(*leaf) for leaf in layout)


def _leaves(value: Any, path: str, sizes: str, pad: Any) -> Iterator[tuple[str, Any, str]]:
    names = fields(value)
    # Where nothing stacks it, a list of like things, such as the boxes in an image, may have any length.
    if not names or (sizes != FIXED and type(value) is list and len(set(map(type, value))) == 1):
        fill = pad.value if isinstance(pad, Padding) else pad
        yield path, value, sizes if fill is None else FREE
        return
    for name, own_pad in zip(names, pads_of(pad, Struct([()] * len(names), names, value), path)):
        yield from _leaves(child(value, name), child_path(path, value, name), sizes, own_pad)


def _as_array(leaf: Any) -> tuple[str, Any]:
    """The name of its dtype and its numbers; or the name of its type and None."""
    if is_tensor(leaf):
        return dtype_name(leaf), values_of(leaf)
    if type(leaf) is list and not leaf:
        return EMPTY, np.empty(0)
    if isinstance(leaf, (str, bytes)):
        return "str" if isinstance(leaf, str) else "bytes", None
    is_array = hasattr(type(leaf), "__array__") or hasattr(type(leaf), "__array_interface__")
    if is_array or isinstance(leaf, NUMBERS) or is_list_of(leaf, NUMBERS):
        with contextlib.suppress(ValueError):  # nested lists of unequal length
            array = np.asarray(leaf)
            name = "text" if array.dtype.kind in "SUT" else _name_of(array.dtype)
            return "int" if type(leaf) is int else "float" if type(leaf) is float else name, array
    return "None" if leaf is None else type(leaf).__name__, None


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _digest(leaf: Any, array: Any) -> int:
    if array is not None and array.dtype.kind not in "OT":
        return zlib.crc32(array.ravel().view(np.uint8).data, hash(array.shape) & 0xFFFFFFFF)
    if isinstance(leaf, (str, bytes)):
        return zlib.crc32(leaf.encode(errors="surrogatepass") if isinstance(leaf, str) else leaf)
    if names := fields(leaf):  # a pickle of the tensors in it may hold their addresses
        parts = [(name, _digest(part, _as_array(part)[1])) for name in names for part in [child(leaf, name)]]
        return zlib.crc32(ascii(parts).encode())
    with contextlib.suppress(Exception):  # what can't be pickled has no bytes to compare
        pickler = Pickler(file := io.BytesIO(), ())
        pickler.fast = True  # no memo, by which equal values would differ in what they share
        pickler.dump(leaf)
        return zlib.crc32(file.getbuffer())
    return 0


def _nonfinite(leaf: Any, array: Any, dtype: str, allows_nan: bool) -> str:
    if array is None:
        inner = [child(leaf, name) for name in fields(leaf) or ()] or (leaf if type(leaf) is list else ())
        found = (_nonfinite(item, array, dtype, allows_nan) for item in inner for dtype, array in [_as_array(item)])
        return next(filter(None, found), "")
    if "float" in dtype and array.dtype.kind != "f":  # bfloat16 and the like
        array = values_of(leaf.float()) if is_tensor(leaf) else array.astype(np.float32)
    if array.dtype.kind not in "fc" or np.isfinite(array).all():
        return ""
    if not allows_nan and np.isnan(array).any():
        return "NaN"
    return "inf" if np.isinf(array).any() else ""
