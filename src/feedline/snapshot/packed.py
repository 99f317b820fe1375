"""A long list as two arrays, so that workers share one copy of it and unpickle only the items that they read.

Millions of paths or records would otherwise be unpickled by each worker in each pass, and be held by each. One array
has the items' bytes end to end, and the other where each ends. Both are large, so they go to the shared arrays.
"""

import collections
import itertools
import operator
import pathlib
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.introspection.pickle_walk import Reduced, walk_as_pickle
from feedline.snapshot.plain import is_plain
from feedline.snapshot.views import owner_of

_LONG = 20_000
_SAMPLE = 64
_IMMUTABLE = (str, bytes, int, float, type(None), pathlib.PurePath, np.number)


class PackedList:
    """Reads as the list that it was made from, but makes each item anew. ASCII strings are stored bare."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._text = set(map(type, items)) == {str} and all(map(str.isascii, items))
        pieces: Sequence[Any] = items if self._text else [_dumps(item) for item in items]
        self._data = np.frombuffer("".join(pieces).encode() if self._text else b"".join(pieces), np.uint8)
        self._ends = np.cumsum(np.fromiter(itertools.chain([0], map(len, pieces)), np.int64, len(pieces) + 1))

    def __getitem__(self, index: int) -> Any:
        row = range(len(self._ends) - 1)[index]  # which gives a list's own rules for negative and missing indices
        piece = self._data.data[self._ends.item(row) : self._ends.item(row + 1)]
        return str(piece, "ascii") if self._text else pickle.loads(piece)


def _dumps(item: object) -> bytes:
    return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)


def _packs_well(items: Sequence[Any]) -> bool:
    """Whether items pickle on their own, without each repeating something large that they share."""
    sample = items[:: len(items) // _SAMPLE]
    apart = sum(len(_dumps(item)) for item in sample)
    return apart < 2 * len(_dumps(sample)) + 1000 * len(sample) and not _are_windows(sample, len(items))


def _are_windows(sample: Sequence[Any], count: int) -> bool:
    """Whether `count` such items would hold the bytes of one array several times over."""
    views: dict[tuple[int, int], list[int]] = collections.defaultdict(list)  # their sizes, by the owner's place

    def note_view(obj: object) -> Reduced:
        if isinstance(obj, np.ndarray) and (owner := owner_of(obj)) is not None:
            views[owner.address, owner.size].append(obj.nbytes)
        return NotImplemented

    walk_as_pickle(sample, note_view)
    return any(len(sizes) > 1 and sum(sizes) * count / len(sample) > 2 * whole for (_, whole), sizes in views.items())


def _is_immutable(items: Sequence[Any]) -> bool:
    """Whether the same objects are sure to have the same values in the next pass."""
    kinds = set(map(type, items))
    if kinds == {tuple}:
        return _is_immutable(list(itertools.chain.from_iterable(items)))
    return all(issubclass(kind, _IMMUTABLE) and kind.__module__ != "__main__" for kind in kinds)


class Packer:
    """Packs a list again only if it may have changed since the last pass."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[list[Any], PackedList]] = {}

    def pack(self, sources: Sequence[Any]) -> list[Any]:
        """Each of the sources, packed if it is a long list of plain data."""
        last, self._last = self._last, {}
        distinct = {id(source): source for source in sources}
        packed = {number: self._pack(source, last.get(number)) for number, source in distinct.items()}
        return [packed[id(source)] for source in sources]

    def _pack(self, items: Any, last: tuple[list[Any], PackedList] | None) -> Any:
        if type(items) not in (list, tuple) or len(items) < _LONG:
            return items
        if last is not None and len(last[0]) == len(items) and all(map(operator.is_, last[0], items)):
            self._last[id(items)] = last
            return last[1]
        try:
            if _is_immutable(items):
                self._last[id(items)] = last = list(items), PackedList(items)
                return last[1]
            if is_plain(items, builtin_only=True) and _packs_well(items):
                return PackedList(items)
        except (pickle.PicklingError, AttributeError):
            pass  # it holds something that only the full pickler can send
        return items
