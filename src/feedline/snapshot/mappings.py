"""Arrays and tensors that lie in a mapped file or in shared memory: a worker maps the same, and nothing is copied.

A copy would be wrong as well as slow, since the program may rely on seeing what other processes write.

An array travels as a `Mapping` and its own place in that. To find the mapping, the chain of `base` objects is followed
to the memory's owner. A memmap, a shared tensor and `multiprocessing`'s memory say themselves what they are. A bare
`mmap` or a tensor from `from_numpy` doesn't, and is looked up by its address: in `/proc/self/maps` on Linux, and
elsewhere among the owners that the garbage collector knows.
"""

import bisect
import contextlib
import ctypes
import functools
import mmap
import operator
import os
import stat
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from feedline import frameworks, linux
from feedline.frameworks import Storage
from feedline.introspection.objects import holders_of
from feedline.ipc.memory import address_of
from feedline.pickling.pickler import Reduced
from feedline.snapshot import lending
from feedline.snapshot.lending import Descriptor, Loan

T = TypeVar("T")

C_DATA: Any = ctypes.c_int.__mro__[-2]  # the base of all ctypes' objects

_STRIDED_BASE: Any = type(as_strided(np.zeros(1)).base)  # what stands between sliding windows and their array
_SHARED_MEMORY_FOLDER = "/dev/shm/"
# Shared by the kernel's account, but nobody's data: memory that is pinned for a GPU, and the batches of a loader.
_NOT_THE_USERS = ("/dev/zero", "/memfd:feedline")
_UNREACHABLE = "it lies in an mmap that only a fork could share; use a multiprocessing.RawArray, a memmap or a copy"


class Mapping:
    """Memory that begins at `start` here. It unpickles as the same memory, in an object that has a buffer."""

    def __init__(self, start: int, rebuild: Callable[..., Any], *arguments: object, is_file: bool = False) -> None:
        self.start, self.is_file, self._reduced = start, is_file, (rebuild, arguments)

    def __reduce__(self) -> Reduced:
        return self._reduced


def reduce_array(array: NDArray[Any]) -> Reduced:
    """An array that is mapped or shared, however it was sliced, maps the same again. Others are NotImplemented."""
    if array.base is None or not array.size or array.dtype.hasobject or (mapping := mapping_of(array)) is None:
        return NotImplemented
    _keep(array, mapping)
    layout = array.shape, array.dtype, mapping, array.ctypes.data - mapping.start, array.strides
    return _view_of, (type(array), array.flags.writeable, *layout)


def _keep(obj: object, mapping: Mapping) -> None:
    """Or `multiprocessing` might give the block to another value while workers use it."""
    if not mapping.is_file:
        lending.keep(getattr(_owner_of(obj), "_wrapper", mapping))


def _view_of(kind: Any, writeable: bool, shape: Any, dtype: Any, memory: Any, offset: int, strides: Any) -> Any:
    """In a worker: the array, over the memory that its `Mapping` has become."""
    buffer = memory
    if writeable and memoryview(memory).readonly:  # it is a tensor's, which can't be marked read-only
        buffer = _bytes_at(address_of(memory), len(memory), memory)
    array = np.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    if kind is np.memmap:
        array.__array_finalize__(memory)
    array.flags.writeable = writeable
    return array


def reduce_c_data(obj: Any) -> Reduced:
    """A `RawValue` or `RawArray`, or another of ctypes' objects in shared memory."""
    mapping = mapping_of(obj)
    if mapping is None:
        return NotImplemented
    _keep(obj, mapping)
    return _c_data, (type(obj), mapping, ctypes.addressof(obj) - mapping.start)


def _c_data(kind: Any, memory: Any, offset: int) -> Any:
    return kind.from_buffer(memory, offset)


def reduce_c_type(kind: Any) -> Reduced:
    """The types of a `RawArray` and of a `RawValue`, which have no name to import, or one in the script."""
    if not issubclass(kind, C_DATA):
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


def mapping_of(obj: object) -> Mapping | None:
    """Where an array or one of ctypes' objects lies, unless that is in this process's private memory."""
    owner = _owner_of(obj)
    if type(owner) is np.ndarray:
        return None
    if (storage := frameworks.storage_of(owner)) is not None:
        return _of_storage(storage)
    if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
        return _of_memmap(owner) or _find(owner.ctypes.data)
    if isinstance(owner, C_DATA):
        if hasattr(owner, "_wrapper"):
            (arena, _, _), _ = owner._wrapper._state
            return _of_arena(arena)
        return None
    if isinstance(owner, mmap.mmap):
        return _of_mmap(owner)
    return None


def _of_storage(storage: Storage) -> Mapping | None:
    if any(framework.is_shared(storage) for framework in frameworks.imported()):
        return _once(id(storage), lambda: Mapping(storage.data_ptr(), bytes_of_storage, storage))
    # A tensor doesn't tell whose memory it was given by `from_numpy`, and there are too many to search for idly.
    return _find(storage.data_ptr()) if lending.current() else None


def _of_mmap(memory: mmap.mmap) -> Mapping | None:
    mapping = _find(address_of(memory), must_be_found=True)
    # Only Linux tells a private mapping from a shared one. On Windows, which has no fork, batches lie in such memory.
    if mapping is None and not _kernel_tells() and sys.platform != "win32" and not memoryview(memory).readonly:
        raise TypeError(_UNREACHABLE)
    return mapping


def _owner_of(obj: object) -> Any:
    """The object whose memory this one views, through any number of other views."""
    while True:
        if isinstance(obj, np.memmap) and isinstance(obj.base, mmap.mmap):
            return obj
        base = None
        if isinstance(obj, (np.ndarray, _STRIDED_BASE)):
            base = obj.base
        elif isinstance(obj, memoryview):
            with contextlib.suppress(ValueError):  # it was released
                base = obj.obj
        elif isinstance(obj, C_DATA) and not hasattr(obj, "_wrapper"):
            base = _base_of_c_data(obj)
        if base is None:
            return obj
        obj = base


def _base_of_c_data(obj: Any) -> Any:
    if obj._b_base_ is not None:
        return obj._b_base_
    held = obj._objects.values() if isinstance(obj._objects, dict) else [obj._objects]  # what `from_buffer` was given
    return next((view for view in held if isinstance(view, memoryview)), None)


def _once(key: Hashable, make: Callable[[], T]) -> T:
    """So that many views of one mapping share it in the worker too. What is made must hold what `key` is the id of."""
    lender = lending.current()
    return make() if lender is None else lender.remember(key, make)


def _bytes_at(address: int, size: int, owner: object) -> Any:
    """A buffer over raw memory, which keeps that memory's owner alive."""
    memory = (ctypes.c_ubyte * size).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memory


def bytes_of_storage(storage: Storage) -> Any:
    """A buffer over all the memory of a tensor."""
    return _bytes_at(storage.data_ptr(), storage.nbytes(), storage)


def _of_arena(arena: Any) -> Mapping:
    return _once(id(arena), lambda: Mapping(address_of(arena.buffer), getattr, arena, "buffer"))


def _of_memmap(whole: Any) -> Mapping | None:
    """The mapping of a whole memmap, if a worker that opens its file gets the same bytes."""

    def make() -> tuple[Any, Mapping | None]:
        if whole.mode == "c" or whole.filename is None or not _still_in_file(whole):
            return whole, None  # what it holds is not, or no longer, in a file of that name
        arguments = whole.filename, np.uint8, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
        return whole, Mapping(whole.ctypes.data, np.memmap, *arguments, is_file=True)

    return _once(id(whole), make)[1]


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


class _Region(NamedTuple):
    """A range of addresses that is not private. `describe(must_be_found)` says how a worker can map it."""

    start: int
    end: int
    describe: Callable[[bool], Mapping | None]


def _find(address: int, must_be_found: bool = False) -> Mapping | None:
    """By address, for memory whose owner is not known."""
    regions = _once("regions", lambda: sorted(_regions(), key=lambda region: region.start))
    index = bisect.bisect_right(regions, address, key=lambda region: region.start) - 1
    if index < 0 or address >= regions[index].end:
        return None
    region = regions[index]
    return _once(("region", region.start, must_be_found), lambda: region.describe(must_be_found))


def _kernel_tells() -> bool:
    return linux.AVAILABLE and os.path.exists("/proc/self/maps")


def _regions() -> Iterator[_Region]:
    if _kernel_tells():
        return _regions_by_the_kernel()
    return _regions_by_their_owners()


def _regions_by_their_owners() -> Iterator[_Region]:
    """The collector knows every memmap, and all of multiprocessing's memory."""
    arena: Any = getattr(sys.modules.get("multiprocessing.heap"), "Arena", np.memmap)
    shared_memory: Any = getattr(sys.modules.get("multiprocessing.shared_memory"), "SharedMemory", np.memmap)
    for owner in holders_of(np.memmap, arena, shared_memory):
        mapping, size = None, 0
        kind = type(owner)
        if kind is np.memmap:
            if isinstance(owner.base, mmap.mmap) and owner.size:
                mapping, size = _of_memmap(owner), owner.nbytes
        elif kind is arena:
            mapping, size = _of_arena(owner), owner.size
        elif kind is shared_memory and owner.buf is not None:
            mapping, size = Mapping(address_of(owner.buf), _bytes_of_shared_memory, owner), owner.size
        if mapping is not None:
            yield _Region(mapping.start, mapping.start + size, functools.partial(_known, mapping))


def _known(mapping: Mapping, must_be_found: bool) -> Mapping:
    return mapping


def _bytes_of_shared_memory(memory: Any) -> Any:
    return _bytes_at(address_of(memory.buf), memory.size, memory)


class _KernelMapping(NamedTuple):
    """One line of `/proc/self/maps`, or several that continue each other."""

    start: int
    size: int
    writable: bool
    offset: int
    inode: int
    path: str


def _regions_by_the_kernel() -> Iterator[_Region]:
    with open("/proc/self/maps", "rb") as file:
        lines = [os.fsdecode(line) for line in file if b"s " in line[:40]]
    found: list[_KernelMapping] = []
    for line in lines:
        addresses, access, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        new = _KernelMapping(start, end - start, "w" in access, int(offset, 16), int(inode), "".join(path))
        if found and _continues(found[-1], new):  # `madvise` splits a mapping
            found[-1] = found[-1]._replace(size=found[-1].size + new.size)
        elif access.endswith("s"):
            found.append(new)
    for each in found:
        yield _Region(each.start, each.start + each.size, functools.partial(_describe, each))


def _continues(last: _KernelMapping, new: _KernelMapping) -> bool:
    return new == last._replace(start=last.start + last.size, size=new.size, offset=last.offset + last.size)


def _describe(found: _KernelMapping, must_be_found: bool) -> Mapping | None:
    """How a worker can map the same: by a file's name, or by a descriptor that is lent to it. None means a copy."""
    place = found.offset, found.size, found.writable
    has_name = _is_file_of(found, found.path)
    if has_name and not found.path.startswith(_SHARED_MEMORY_FOLDER):
        return Mapping(found.start, _map_file, found.path, *place, is_file=True)
    lender = lending.current()
    if lender is not None and lender.remote and not found.writable:
        return None  # a copy is as good
    if not found.path.startswith(_NOT_THE_USERS):
        # Python's mappings hold a descriptor, which serves also when the file has lost its name.
        for name in os.listdir("/proc/self/fd"):
            if _is_file_of(found, f"/proc/self/fd/{name}") and _has_access(name, found.writable):
                return Mapping(found.start, _map_loan, _Lent(int(name)), *place)
    if has_name:
        return Mapping(found.start, _map_file, found.path, *place)
    if must_be_found and found.writable:
        raise TypeError(_UNREACHABLE)
    return None


def _is_file_of(found: _KernelMapping, path: str) -> bool:
    """The device is not compared, as overlays and Btrfs report another than that of the mapping."""
    try:
        status = os.stat(path)
        name = os.readlink(path) if path.startswith("/proc/self/fd/") else path
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_ino == found.inode and name == found.path


def _has_access(descriptor: str, writable: bool) -> bool:
    mode = os.lstat(f"/proc/self/fd/{descriptor}").st_mode  # the link's permissions are those of the descriptor
    return bool(mode & stat.S_IRUSR and (mode & stat.S_IWUSR or not writable))


class _Lent:
    """Unpickles as the loan of a descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> Reduced:
        return Loan, tuple(lending.lend(self, lambda: Descriptor.duplicate(self._descriptor)))


def _map_loan(loan: Loan, *place: Any) -> mmap.mmap:
    return _map(loan.descriptor(), *place)


def _map_file(path: str, offset: int, size: int, writable: bool) -> mmap.mmap:
    return _map(os.open(path, os.O_RDWR if writable else os.O_RDONLY), offset, size, writable)


def _map(descriptor: int, offset: int, size: int, writable: bool) -> mmap.mmap:
    try:
        size = min(size, os.fstat(descriptor).st_size - offset)  # the kernel counts whole pages
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ, offset=offset)
    finally:
        os.close(descriptor)
