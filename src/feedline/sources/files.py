"""Paths, globs and URLs become files that can be read in ranges, and that tell when they have changed."""

import abc
import contextlib
import errno
import glob
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar, Self, TypeVar

from feedline.errors import DataError, require

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]
Options = Mapping[str, Any] | None

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_BLOCK = 8 << 20

_REQUESTS_AT_ONCE = 16
_WEB = ("http://", "https://")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SECRETS = re.compile(r"(?<=://)[^/@]*:[^/@]*@|\?.*=.*")  # a password, or the query of a signed URL
# Each fsspec file system has its own word for a file's version.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class File(abc.ABC):
    """A file as it was at one moment."""

    name: str  # for messages
    path: str
    size: int | None  # a web server may not tell
    version: Any

    request_bytes: ClassVar[int]  # cost about as much to read as one more request does

    @abc.abstractmethod
    def now(self) -> Self:
        """This file as it is now."""

    @abc.abstractmethod
    def open(self, reading_ahead: bool = True) -> IO[bytes]: ...

    @abc.abstractmethod
    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """A request for each range."""

    def read(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """These ranges, in rising order, of this version of the file."""
        first, span = starts[0], starts[-1] + sizes[-1] - starts[0]
        if span >= min(sum(sizes) + self.request_bytes * (len(sizes) - 1), REMOTE_BLOCK):
            return self._fetch(starts, sizes)
        [joined] = self._fetch([first], [span])
        return [joined[start - first : start - first + size] for start, size in zip(starts, sizes)]

    def check_unchanged(self) -> None:
        if self.now() != self:
            raise self._changed()

    def _changed(self) -> DataError:
        return DataError(f"{self.name} has changed since this pass began. Change files only between passes.")


@dataclass(frozen=True)
class LocalFile(File):
    request_bytes = 14 << 10

    @classmethod
    def at(cls, path: str) -> Self:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise _folder_error(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is a pipe or a device, which can't be read again. Read it with fl.stream.")
        return cls(path, os.path.join(os.getcwd(), path), status.st_size, status.st_mtime_ns)

    def now(self) -> Self:
        return replace(self.at(self.path), name=self.name)

    def open(self, reading_ahead: bool = True) -> IO[bytes]:
        return open(self.path, "rb")

    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        # Opening costs microseconds, and leaves no descriptor to run out of or to close.
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            pieces = list(map(_pread, itertools.repeat(descriptor), sizes, starts))
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version) or sum(map(len, pieces)) != sum(sizes):
            raise self._changed()
        return pieces


def _seek_and_read(descriptor: int, size: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


_pread: Callable[[int, int, int], bytes] = getattr(os, "pread", _seek_and_read)


@dataclass(frozen=True)
class RemoteFile(File):
    system: Any  # of fsspec; it travels as its options, and each process connects anew

    request_bytes = 64 << 10

    @classmethod
    def at(cls, system: Any, path: str) -> Self:
        system.invalidate_cache(path)
        info, name = system.info(path), without_secrets(system.unstrip_protocol(path))
        if info["type"] == "directory":
            raise _folder_error(name)
        return cls(name, path, info["size"], next((info[word] for word in _VERSIONS if info.get(word)), None), system)

    def now(self) -> Self:
        return self.at(self.system, self.path)

    def open(self, reading_ahead: bool = True) -> IO[bytes]:
        block = REMOTE_BLOCK if reading_ahead else 1 << 10
        if self.path.startswith(_WEB):
            block = 0  # one request for all of it, so that the server needn't serve ranges
        opened: IO[bytes] = self.system.open(self.path, "rb", block_size=block)
        return opened

    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        ends = [start + size for start, size in zip(starts, sizes)]
        pieces: list[Any] = self.system.cat_ranges([self.path] * len(starts), starts, ends, on_error="return")
        self.check_unchanged()
        for piece, size in zip(pieces, sizes):
            if isinstance(piece, Exception):
                raise piece
            if len(piece) != size:
                raise DataError(
                    f"the server of {self.name} gave {len(piece):,} bytes for a range of {size:,}. If it serves no "
                    'ranges, pass stream=True, or put "simplecache::" before the URL to download the file.'
                )
        return pieces


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    return _SECRETS.sub("", location) if is_url(location) else location


def file_system(url: str, options: Options) -> tuple[Any, str]:
    """The fsspec file system of a URL, with nothing remembered of its listings, and the path within it."""
    system, path = require("fsspec", "remote").url_to_fs(url, **(options or {}))
    system.invalidate_cache()
    return system, path


def find_files(locations: Locations, options: Options) -> list[File]:
    """The files in the order given, with the matches of each glob sorted."""
    return find_each(locations, lambda pattern: matches(pattern, options))


def find_each(locations: Locations, find: Callable[[str], Sequence[Result]]) -> list[Result]:
    """What `find` gives for each path, glob or URL, once ranges are expanded."""
    if isinstance(locations, (str, os.PathLike)):
        locations = [locations]
    given: list[Any] = (
        list(locations) if isinstance(locations, Iterable) and not hasattr(locations, "read") else [locations]
    )
    if not all(isinstance(location, (str, os.PathLike)) for location in given):
        raise TypeError(f"files must be a path, a glob, a URL or a list of them, not {locations!r:.200}")
    if not given:
        raise ValueError("the list of files is empty")
    names = list(map(os.fspath, given))
    if isinstance(locations, (set, frozenset)):  # its order differs from run to run
        names.sort()
    patterns = [pattern for name in names for pattern in _expand_ranges(name)]
    found = each(find, patterns, any(map(is_url, patterns)))
    return list(itertools.chain.from_iterable(found))


def _expand_ranges(pattern: str) -> Iterator[str]:
    """`shard-{08..10}.tar`, as a shell and WebDataset read it."""
    if (found := _RANGE.search(pattern)) is None or os.path.exists(pattern):
        yield pattern
        return
    first, last = int(found[1]), int(found[2])
    step, width = 1 if first <= last else -1, min(len(found[1]), len(found[2]))
    for number in range(first, last + step, step):
        yield from _expand_ranges(f"{pattern[: found.start()]}{number:0{width}}{pattern[found.end() :]}")


def matches(pattern: str, options: Options) -> Sequence[File]:
    files = _remote_matches(pattern, options) if is_url(pattern) else _local_matches(os.path.expanduser(pattern))
    if not files:
        raise FileNotFoundError(errno.ENOENT, "No file matches", without_secrets(pattern))
    return files


def _local_matches(pattern: str) -> Sequence[File]:
    if os.path.exists(pattern) or not glob.has_magic(pattern):  # a real name may hold brackets
        return [LocalFile.at(pattern)]
    return [LocalFile.at(path) for path in sorted(glob.glob(pattern, recursive=True)) if not os.path.isdir(path)]


def _remote_matches(url: str, options: Options) -> Sequence[File]:
    system, pattern = file_system(url, options)
    if not glob.has_magic(without_secrets(pattern) if pattern.startswith(_WEB) else pattern):
        return [RemoteFile.at(system, pattern)]
    if "*" not in pattern:
        with contextlib.suppress(FileNotFoundError):
            return [RemoteFile.at(system, pattern)]
    paths = [
        path
        for path, info in sorted(system.glob(pattern, detail=True).items())
        if info["type"] != "directory" and _hidden_parts(path) <= _hidden_parts(pattern)
    ]
    return each(lambda path: RemoteFile.at(system, path), paths, at_once=True)


def _hidden_parts(path: str) -> int:
    """A match with more of them than its pattern is one that a local glob leaves out."""
    return f"/{path}".count("/.")


def _folder_error(name: str) -> OSError:
    return IsADirectoryError(f"{name} is a folder. Name its files with a glob, such as {name.rstrip('/') + '/*'!r}")


def nothing_in(files: Sequence[File], what: str) -> DataError:
    return DataError(f"there are no {what} in {files[0].name}{' or the other files' * (len(files) > 1)}")


def any_remote(files: Iterable[File]) -> bool:
    return RemoteFile in map(type, files)


def as_of_now(files: Sequence[File]) -> list[File]:
    return each(lambda file: file.now(), files, any_remote(files))


def each(function: Callable[[Item], Result], items: Sequence[Item], at_once: bool) -> list[Result]:
    """`at_once` overlaps the calls, for those that wait on a network."""
    if not at_once or len(items) < 2:
        return list(map(function, items))
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # an error or Ctrl-C needn't wait for the others
