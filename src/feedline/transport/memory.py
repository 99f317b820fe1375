"""Shared memory that has no name in any file system, and so can't outlive the processes that use it."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import linux
from feedline.transport.interrupts import uninterrupted

ALIGNMENT = 64

Handle = int | str  # a file descriptor, or on Windows the name of a mapping


def address_of(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def round_up(size: int) -> int:
    """To where the next aligned array may begin."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Private memory, uninitialised."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + size]


def private_copy(data: bytes | memoryview) -> NDArray[np.uint8]:
    copy = aligned_bytes(len(data))
    copy.data[:] = data
    return copy


def anonymous_file() -> int:
    if linux.AVAILABLE:
        return linux.memory_file()
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


if sys.platform == "win32":

    class Segment:
        """Memory that this process made and can hand to another."""

        def __init__(self, size: int) -> None:
            self.size = size
            self.handle: Handle = f"feedline-{os.urandom(16).hex()}"
            mapping = mmap.mmap(-1, size + 1, self.handle)
            mapping[size] = 1
            self.view = memoryview(mapping)[:size]

    def attach(handle: Handle, size: int, private: bool = False) -> memoryview:
        mapping = mmap.mmap(-1, size + 1, str(handle), mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
        if not mapping[size]:  # its maker has died, and opening the name has made a blank one
            raise EOFError
        return memoryview(mapping)[:size]

    def release(handle: Handle) -> None:
        """A name holds nothing."""

else:

    class Segment:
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
        """Map a segment, shared or copy-on-write. Not by `mmap.mmap`, which holds a descriptor for each mapping."""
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
