"""All that is particular to Linux. Elsewhere, and with FEEDLINE_PORTABLE=1, the portable POSIX path does without.

Most functions here can be called on any system. Where Linux can't be asked, as in a sandbox without `/proc`, they do
nothing or give the cautious answer.
"""

import contextlib
import ctypes
import functools
import math
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

AVAILABLE = sys.platform == "linux" and not os.environ.get("FEEDLINE_PORTABLE")

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MARGIN = 2 << 30
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_POPULATE_READ = 22
_FUTEX_CALLS = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221", "s390x": "238"}
_FUTEX_WAITS, _FUTEX_COMMAND, _FUTEX_PRIVATE = (0, 9), 0x7F, 0x80


@functools.cache
def libc() -> ctypes.CDLL:
    """The C library, on any POSIX system."""
    return ctypes.CDLL(None, use_errno=True)


def memory_file() -> int:
    """A file in memory that has no name, and that the size of /dev/shm doesn't limit."""
    descriptor: int = libc().memfd_create(b"feedline", 1)  # MFD_CLOEXEC; some builds of Python lack the wrapper
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    if AVAILABLE:
        libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def dying_on_hangup(pipe: int) -> Iterator[None]:
    """Have the kernel kill this process if the pipe's other end closes while nothing here is watching it."""
    if not AVAILABLE:
        yield
        return
    import fcntl

    flags = fcntl.fcntl(pipe, fcntl.F_GETFL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(pipe, fcntl.F_SETFL, flags)


def safe_to_fork() -> bool:
    """Whether a copy of this process would inherit neither another thread's locks nor a shared file position."""
    try:
        if not AVAILABLE or len(os.listdir("/proc/self/task")) != 1:
            return False
        descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return False
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # one of them was the listing's own
            status = os.fstat(descriptor)
            if descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink:
                return False
    return True


class Waits(NamedTuple):
    """The threads of a process, each asleep on a lock or a condition with no time limit."""

    are_private: bool  # only a thread of that process could wake any of them
    details: tuple[tuple[str, str], ...]  # these change whenever one wakes


def endless_waits(pid: int, counts_polling: bool) -> Waits | None:
    """None if any thread is running, or waiting for something else, or if that can't be seen.

    With `counts_polling`, a process's only thread also counts if it waits for a span of time, again and again, for
    another thread. Python's own waits name a deadline instead.
    """
    if not AVAILABLE:
        return None
    futex, operations, details = _FUTEX_CALLS.get(os.uname().machine), [], []
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        for thread in threads:
            call = (thread / "syscall").read_text()
            number, *arguments = call.split()
            if number != futex:
                return None
            operation, time_limit = int(arguments[1], 16), int(arguments[3], 16)
            if counts_polling and len(threads) == 1 and time_limit and operation == _FUTEX_PRIVATE:
                return Waits(True, ((arguments[0], ""),))
            if operation & _FUTEX_COMMAND not in _FUTEX_WAITS or time_limit:
                return None
            operations.append(operation)
            details.append((call, (thread / "status").read_text().partition("voluntary_ctxt_switches")[2]))
    except OSError:
        return None
    return Waits(all(operation & _FUTEX_PRIVATE for operation in operations), tuple(details))


def post_semaphore(address: int) -> None:
    """Release the POSIX semaphore at this address, whoever took it."""
    libc().sem_post(ctypes.c_void_p(address))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large sample's pages to the kernel, only to fault them in again."""
    if AVAILABLE and (mallopt := getattr(libc(), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def populate(address: int, size: int) -> None:
    """Map the pages of shared memory in one call, and not by a fault for each. Kernels before 5.14 ignore this."""
    if AVAILABLE:
        libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_READ)


def is_unwritten(address: int, size: int) -> bool:
    """Whether a copy-on-write mapping is known to have no page of its own."""
    if not AVAILABLE:
        return False
    page = os.sysconf("SC_PAGE_SIZE")
    try:
        with open("/proc/self/pagemap", "rb") as file:
            file.seek(address // page * 8)
            entries = np.frombuffer(file.read(-(-size // page) * 8), np.uint64)
    except OSError:
        return False
    present_swapped_shared = entries >> np.uint64(61)
    return bool(entries.size) and not ((present_swapped_shared & 1 == 0) & (present_swapped_shared != 0)).any()


def queue_clock() -> Callable[[], float]:
    """A clock of the seconds for which this thread has been kept waiting for a CPU. It stands still if unknown."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY) if AVAILABLE else None
    except OSError:
        descriptor = None
    return float if descriptor is None else lambda: int(os.pread(descriptor, 99, 0).split()[1]) / 1e9


def private_memory(pid: int | None) -> int | None:
    """The bytes that a process shares with no other."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines() if AVAILABLE else []
    except OSError:
        return None
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty:")) or None


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each cgroup that limits this process, and whether it is of version 1."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield (root / controller if controllers else root) / group, bool(controllers)


def cpu_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The CPUs' worth of time that this process's cgroups allow."""
    quota = math.inf
    for folder, old in _cgroups("cpu", root, membership):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if old else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # no limit here, or "max"
            allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def free_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP, summary: Path = Path("/proc/meminfo")) -> float:
    """The bytes left until the machine, or a cgroup of this process, has only a margin: a tenth, or 2 GB."""
    free = math.inf
    with contextlib.suppress(OSError, KeyError):
        sizes = _table(summary)
        free = sizes["MemAvailable:"] * 1024 - min(sizes["MemTotal:"] * 1024 / 10, _MARGIN)
    for folder, old in _cgroups("memory", root, membership):
        names = ["memory.limit_in_bytes", "memory.usage_in_bytes"] if old else ["memory.max", "memory.current"]
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit, used = (int((folder / name).read_text()) for name in names)
            sizes, prefix = _table(folder / "memory.stat"), "total_" * old
            cached = sizes[f"{prefix}inactive_file"] + sizes[f"{prefix}active_file"]  # which the kernel can drop
            free = min(free, limit - min(limit / 10, _MARGIN) - used + cached)
    return free


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def unnamed_file(folder: Path) -> int | None:
    """A new file in the folder that vanishes with this process unless it is given a name."""
    if AVAILABLE and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not every file system has them
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def give_name(unnamed: int, path: Path) -> None:
    """Link a file from `unnamed_file` into its folder."""
    os.link(f"/proc/self/fd/{unnamed}", path, src_dir_fd=unnamed)  # the unused descriptor makes it follow the link
