"""The snapshot for threads that only gather arrays: a copy of each array that the user could change in mid-pass.

Threads see the user's live objects, but a pass is to see its data as it was when the pass began. Arrays that are
read-only, or that lie in a file, are used as they are.

A copy is kept for the next pass, which hashes the array and copies it again only if it has changed. Hashing moves a
third of the bytes that copying does.
"""

import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import linux
from feedline.data.copying import copy_value
from feedline.snapshot.shared_arrays import digest_of
from feedline.tasks.program import Program
from feedline.tasks.substitution import with_sources

_WORTH_ASKING = 64 << 20  # bytes, from which on it asks how much memory is free


class _Copy(NamedTuple):
    array: NDArray[Any]
    digest: bytes | None  # of its contents, if they are nothing but bytes


class ArrayCopies:
    """Keeps its memory from pass to pass, as writing to new memory takes several times as long."""

    def __init__(self) -> None:
        self._spare: list[_Copy] = []
        self._copies: dict[int, tuple[NDArray[Any], _Copy]] = {}  # each original and its copy, by id

    def take(self, program: Program, settle: Callable[[], None]) -> Program:
        """The program over copies of its arrays. `settle` returns when nothing reads the last copies any more."""
        if self._spare:
            settle()
        try:
            tables = [source for source in program.sources if source.tabular]
            return with_sources(program, {each: each.reading(each.data.with_arrays(self._snapshot)) for each in tables})
        finally:
            self._spare, self._copies = [copy for _, copy in self._copies.values()], {}

    def _snapshot(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array itself if nothing can write to its memory, and otherwise a copy."""
        owner, is_writable = array, array.flags.writeable
        base: Any = array.base
        while base is not None and not isinstance(base, (mmap.mmap, bytes)):
            if isinstance(base, np.ndarray):
                owner, is_writable = base, is_writable or base.flags.writeable
            elif not hasattr(base, "base"):  # a tensor or the like, which has its own ways to write
                is_writable = True
            base = getattr(base, "base", None)
        if isinstance(base, mmap.mmap) or not is_writable:  # a file is read where it lies, as by a worker process
            return array
        if array.dtype == object:
            return np.fromiter(copy_value(array.ravel().tolist()), object, array.size).reshape(array.shape)
        if array.nbytes > owner.nbytes and owner.flags.c_contiguous:  # it overlaps itself, as sliding windows do
            offset = array.ctypes.data - owner.ctypes.data
            return np.ndarray(array.shape, array.dtype, self._copy(owner), offset, array.strides)
        return self._copy(array)

    def _copy(self, array: NDArray[Any]) -> NDArray[Any]:
        if id(array) not in self._copies:
            copy = self._room_for(array)
            can_hash = array.flags.c_contiguous and not array.dtype.hasobject
            if not (can_hash and copy.digest is not None and copy.digest == digest_of(array)):
                np.copyto(copy.array, array)
                # The copy's digest, since another thread may be changing the array.
                copy = copy._replace(digest=digest_of(copy.array) if can_hash else None)
            self._copies[id(array)] = array, copy
        return self._copies[id(array)][1].array

    def _room_for(self, array: NDArray[Any]) -> _Copy:
        """One of the last pass's copies if its shape fits, or else new memory."""
        for index, spare in enumerate(self._spare):
            if (spare.array.shape, spare.array.dtype) == (array.shape, array.dtype):
                return self._spare.pop(index)
        if array.nbytes >= _WORTH_ASKING and array.nbytes > linux.free_memory():
            raise MemoryError(
                f"a pass reads a copy of its arrays, and there is no room for one of {array.nbytes / 1e9:.1f} GB. If "
                "you don't change them during a pass, have them read in place with workers=fl.Threads(4)."
            )
        return _Copy(np.empty(array.shape, array.dtype), None)
