"""Shared memory that has no name in any file system, and so can't outlive the processes that use it.

It is a memfd on Linux, an unlinked temporary file on macOS, and a mapping of the paging file on Windows. Each system
has the same three names: one process makes a `SharedMemory` and sends its handle; the other calls `attach`, and then
`release` on the handle. A mapping lasts for as long as any view of it, whatever becomes of the handle.
"""

import ctypes
import errno
import functools
import logging
import mmap
import os
import struct
import sys
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import linux
from feedline.ipc.interrupts import uninterrupted

ALIGNMENT = 64

Handle = int | str  # a file descriptor, or on Windows the name of a mapping

_REFUSALS = (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL)  # of a system call, by an old kernel or a sandbox


def address_of(buffer: Any) -> int:
    """Where the first byte of an object with a buffer lies in this process."""
    return np.frombuffer(buffer, np.uint8).ctypes.data


def round_up(size: int) -> int:
    """To where the next aligned array may begin."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Private memory, uninitialised."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


def private_copy(data: bytes | memoryview) -> NDArray[np.uint8]:
    """An aligned, writable copy of the bytes."""
    copy = aligned_bytes(len(data))
    copy.data[:] = data
    return copy


def anonymous_file() -> int:
    """The descriptor of a file with no name: in memory where the system allows it, or else a temporary one."""
    if linux.AVAILABLE and hasattr(linux.libc(), "memfd_create"):
        try:
            return linux.memory_file()
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


if sys.platform == "win32":

    class SharedMemory:
        """Memory that this process made and can hand to another."""

        def __init__(self, size: int) -> None:
            self.size = size
            self.handle: Handle = f"feedline-{os.urandom(16).hex()}"
            mapping = mmap.mmap(-1, size + 1, self.handle)
            mapping[size] = 1
            self.view = memoryview(mapping)[:size]

    def attach(handle: Handle, size: int, private: bool = False) -> memoryview:
        """Map shared memory. What this process writes to a private view, no other sees."""
        access = _private_access(size) if private else mmap.ACCESS_WRITE
        mapping = mmap.mmap(-1, size + 1, str(handle), access)
        if not mapping[size]:  # its maker has died, and opening the name has made a blank one
            raise EOFError
        return memoryview(mapping)[:size]

    def _private_access(size: int) -> int:
        """Copy-on-write if the machine can afford it, and otherwise read-only, which costs nothing.

        Windows charges a copy-on-write view in full to each process, even if nothing is ever written to it.
        """
        if size <= _uncommitted_memory() // 4:
            return mmap.ACCESS_COPY
        _warn_of_read_only_arrays(size)
        return mmap.ACCESS_READ

    @functools.cache
    def _warn_of_read_only_arrays(size: int) -> None:
        logging.getLogger("feedline").warning(
            "the dataset's large arrays are read-only in this worker, as Windows can't set %d MB aside for each "
            "worker's changes. If your code writes to a sample, copy it first, or enlarge the paging file.",
            size >> 20,
        )

    def _uncommitted_memory() -> int:
        layout = struct.Struct("<I28xQ24x")  # of a MEMORYSTATUSEX: its size, and ullAvailPageFile
        status = ctypes.create_string_buffer(layout.pack(layout.size, 0))
        if not ctypes.WinDLL("kernel32", use_last_error=True).GlobalMemoryStatusEx(status):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(layout.unpack_from(status)[1])

    def release(handle: Handle) -> None:
        """A name holds nothing."""

else:

    class SharedMemory:
        """Memory that this process made and can hand to another. Its view stays valid when it is dropped."""

        @uninterrupted()
        def __init__(self, size: int) -> None:
            self.size = size
            descriptor = anonymous_file()
            self.handle: Handle = descriptor
            weakref.finalize(self, os.close, descriptor).atexit = False
            os.ftruncate(descriptor, size)
            self.view = attach(descriptor, size)

    @uninterrupted()
    def attach(handle: Handle, size: int, private: bool = False) -> memoryview:
        """Map it, copy-on-write if `private`. Not by `mmap.mmap`, which holds a descriptor for each mapping."""
        libc = linux.libc()
        libc.mmap.restype = ctypes.c_void_p
        access, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = libc.mmap(None, ctypes.c_size_t(size), access, sharing, handle, ctypes.c_int64(0))
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"can't map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size)).atexit = False
        return memoryview(memory).cast("B")

    def release(handle: Handle) -> None:
        """Let go of a handle that another process sent."""
        os.close(int(handle))
