"""A folder of downloaded blocks that the processes of one machine share: `fl.ShardCache`, and its temporary twin.

A block is one file, written under another name and then renamed, so a kill leaves no half of one. Whoever makes a block
holds a lock for it, and the others wait and then map the file. A lock only spares work: the system releases it when its
holder dies, and if it can't be had, the block is made twice. When the folder is full, the blocks that were used longest
ago are removed.
"""

import contextlib
import logging
import mmap
import os
import re
import stat
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import IO

import numpy as np
import xxhash

from feedline.arguments import whole_number
from feedline.sources.files import File, Location, RemoteFile, with_version
from feedline.sources.stores import REQUEST_BYTES

Parts = Sequence[bytes | memoryview]

_SUBFOLDER = "feedline-blocks-1"  # with the version of its format
_OURS = re.compile(r"[0-9a-f]{32}(\.lock|\.[0-9a-f]{8}\.part)?")
_MAPPED_BYTES = 256 << 10  # a smaller block is read, since each mapping keeps a descriptor open
_KEPT_SHARE = 0.9  # of the limit, after a clearing, so that the folder isn't listed for every block
_LOCK_SECONDS = 60

# It outlives a worker that is killed. Renaming comes first, so that no other worker can add to what is being removed.
_SWEEPER = """import os, shutil, sys
sys.stdin.read()
doomed = f"{sys.argv[1]}.{os.getpid()}"
if os.path.isdir(sys.argv[1]):
    os.rename(sys.argv[1], doomed)
    shutil.rmtree(doomed, ignore_errors=True)
"""

logger = logging.getLogger("feedline")


class ShardCache:
    """Keeps what is downloaded of remote shards on a local disk, for later epochs and jobs. Ranks may share it.

    Args:
        folder: Where to keep it. feedline makes a subfolder there, and touches nothing else.
        max_bytes: How much to keep at most. What was used longest ago goes first.
    """

    is_temporary = False

    def __init__(self, folder: Location, max_bytes: int) -> None:
        self.path = os.path.join(os.path.abspath(os.path.expanduser(folder)), _SUBFOLDER)
        self.max_bytes = whole_number("max_bytes", max_bytes, least=1)
        self._has_warned = False
        self._make_folder()

    def __repr__(self) -> str:
        return f"ShardCache({os.path.dirname(self.path)!r}, max_bytes={self.max_bytes})"

    def get(self, key: Sequence[object], make: Callable[[], Parts], timeout: float) -> Parts:
        """Internal: the block that `key` names. If it isn't here, `make` gives it, unless another process does."""
        path = os.path.join(self.path, xxhash.xxh3_128_hexdigest(ascii(key).encode()))
        if (found := self._read(path)) is not None:
            return found
        with contextlib.suppress(OSError):  # writing will fail too, and say so
            self._make_folder()
        with _locked(f"{path}.lock", min(timeout / 2, _LOCK_SECONDS)):
            try:
                if (found := self._read(path)) is not None:
                    return found
                parts = make()
                self._write(path, parts)
            finally:
                _remove(f"{path}.lock")
        return self._read(path, check=False) or parts  # mapped, it takes no memory of this process's own

    def pieces(self, file: File) -> Generator[bytes, None, None]:
        """Internal: as `file.pieces()`, for a file that is streamed."""
        if isinstance(remote := with_version(file), RemoteFile) and remote.version is not None and remote.size:
            for start in range(0, remote.size, REQUEST_BYTES):
                size = min(REQUEST_BYTES, remote.size - start)
                key = *remote.identity(), start
                [piece] = self.get(key, lambda: remote.read([start], [size]), remote.store.timeout)  # noqa: B023
                yield from (bytes(piece[begin : begin + (1 << 18)]) for begin in range(0, size, 1 << 18))
        else:
            yield from file.pieces()

    def _make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def _read(self, path: str, check: bool = True) -> Parts | None:
        """A file holds the parts, then their sizes, their number and a checksum of all that, as 64-bit numbers."""
        try:
            with open(path, "rb") as opened:
                is_large = os.fstat(opened.fileno()).st_size >= _MAPPED_BYTES
                data = memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) if is_large else opened.read())
        except OSError:
            return None
        # After a loss of power, a file may have its name and not its bytes.
        if check and not self.is_temporary and xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
            _remove(path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        count = int.from_bytes(data[-16:-8], "little")
        ends = np.frombuffer(data[-16 - 8 * count : -16], "<i8").cumsum().tolist()
        return [data[start:end] for start, end in zip([0, *ends], ends)]

    def _write(self, path: str, parts: Parts) -> None:
        parts = [*parts, np.array([*map(len, parts), len(parts)], "<i8").tobytes()]
        draft, digest = f"{path}.{os.urandom(4).hex()}.part", xxhash.xxh3_64()
        try:
            with contextlib.ExitStack() as stack:
                if (opened := self._make_room(draft, sum(map(len, parts)) + 8)) is None:
                    return
                stack.enter_context(opened)
                for part in parts:
                    opened.write(part)
                    if not self.is_temporary:
                        digest.update(part)
                opened.write(digest.digest())
            os.replace(draft, path)
        except OSError as error:
            _remove(draft)
            if not self._has_warned and not isinstance(error, FileNotFoundError):  # that is only another's clearing
                self._has_warned = True
                logger.warning("blocks can't be kept in %s, so they may be downloaded again: %s", self.path, error)

    def _make_room(self, draft: str, size: int) -> IO[bytes] | None:
        """The draft, opened with its full size, so that it counts from now on. None if the block can never fit."""
        if size > self.max_bytes:
            return None
        # The tally only ever errs upwards, and each clearing sets it right.
        tally = os.path.join(self.path, "bytes")
        with _locked(tally, _LOCK_SECONDS), open(tally, "r+b") as counter:
            used = int.from_bytes(counter.read(8), "little") + size
            if used > self.max_bytes or used == size:
                used = self._clear(int(self.max_bytes * _KEPT_SHARE) - size, self.max_bytes - size) + size
            counter.seek(0)
            counter.write(used.to_bytes(8, "little"))
            counter.flush()
            opened = open(draft, "wb")  # noqa: SIM115
            opened.truncate(size)
            return opened

    def _clear(self, goal: int, most: int) -> int:
        """If the files take over `most` bytes, the oldest are removed down to `goal`. It gives what they then take."""
        found = []
        with os.scandir(self.path) as listing:
            for entry in listing:
                with contextlib.suppress(OSError):
                    if _OURS.fullmatch(entry.name):
                        found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in found)
        if used > most:
            for _, size, path in sorted(found):
                if used > goal and _remove(path):
                    used -= size
        return used


class TemporaryCache(ShardCache):
    """Lets the worker processes of a rank, which have one parent, download each block once between them.

    A worker that makes the folder first starts a small process, which removes it when that worker ends or drops this
    object. If others still want the folder then, one of them makes it again.
    """

    is_temporary = True

    def __init__(self, name: str, max_bytes: int) -> None:
        self.path = os.path.join(tempfile.gettempdir(), f"feedline-blocks-{os.getppid()}-{name}")
        self.max_bytes, self._has_warned, self._lock = max_bytes, False, threading.Lock()
        self._has_sweeper = False

    def get(self, key: Sequence[object], make: Callable[[], Parts], timeout: float) -> Parts:
        try:
            self._make_folder()
            status = os.lstat(self.path)
            is_ours = stat.S_ISDIR(status.st_mode) and (sys.platform == "win32" or status.st_uid == os.getuid())
        except OSError:
            is_ours = False
        return super().get(key, make, timeout) if is_ours else make()

    def _make_folder(self) -> None:
        with self._lock, contextlib.suppress(FileExistsError):
            if not os.path.lexists(self.path):
                if not self._has_sweeper:  # first, or a kill between the two would leave the folder for good
                    self._start_sweeper()
                os.mkdir(self.path, 0o700)

    def _start_sweeper(self) -> None:
        command, quiet = [sys.executable, "-I", "-S", "-c", _SWEEPER, self.path], subprocess.DEVNULL
        sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        weakref.finalize(self, sweeper.communicate)
        self._has_sweeper = True


def _remove(path: str) -> bool:
    try:
        os.remove(path)
    except OSError:  # it is gone already, or on Windows, another process has it mapped
        return False
    return True


@contextlib.contextmanager
def _locked(path: str, seconds: float) -> Iterator[None]:
    """Goes on without the lock after `seconds`, or where there is none to be had."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            opened = stack.enter_context(open(path, "ab"))
            if sys.platform != "win32":
                import fcntl

                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline:
                    try:
                        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        time.sleep(0.01)
                    else:
                        stack.callback(fcntl.flock, opened, fcntl.LOCK_UN)  # a fork may hold the descriptor too
                        break
        yield
