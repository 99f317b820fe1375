"""Paths, globs and URLs become files that can be read in ranges, and that tell when they have changed.

A `File` is a value: a path, with the size and version that it had when it was looked at. Reading it raises if they are
no longer so. `stores.py` makes the requests for remote ones.
"""

import abc
import collections
import contextlib
import errno
import functools
import glob
import itertools
import os
import pickle
import re
import stat
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from feedline.errors import DataError, StoreError
from feedline.sources.retries import abandoned, scrubbed
from feedline.sources.stores import REQUEST_BYTES, Status, Store, changed, open_store
from feedline.sources.stores import Options as Options
from feedline.tasks.timeout import TIMEOUT

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]

Item = TypeVar("Item")
Result = TypeVar("Result")

INDEX_NAME = "_feedline.index"
REQUESTS_AT_ONCE = 16

_REMEMBERED_FILES = 512
_WORTH_A_LISTING = 32  # files of one folder
_WEB = ("http://", "https://")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


@dataclass(frozen=True)
class File(abc.ABC):
    """A file as it was at one moment."""

    name: str  # for messages
    path: str = field(repr=False)  # a URL may hold a secret
    size: int | None  # a web server may not tell
    version: Any

    request_bytes: ClassVar[int]  # cost about as much to read as one more request does

    @abc.abstractmethod
    def now(self) -> Self:
        """This file as it is now."""

    @abc.abstractmethod
    def pieces(self) -> Generator[bytes, None, None]:
        """All of this version of the file, a piece at a time."""

    @abc.abstractmethod
    def beginning(self, size: int) -> bytes:
        """The first `size` bytes, or all of a shorter file. Its server needn't serve ranges."""

    @abc.abstractmethod
    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """A request for each range."""

    def read(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """These ranges, in rising order, of this version of the file."""
        first, span = starts[0], starts[-1] + sizes[-1] - starts[0]
        if span >= min(sum(sizes) + self.request_bytes * (len(sizes) - 1), REQUEST_BYTES):
            return self._fetch(starts, sizes)
        [joined] = self._fetch([first], [span])
        return [joined[start - first : start - first + size] for start, size in zip(starts, sizes)]

    def check_unchanged(self) -> None:
        if self.now() != self:
            raise changed(self.name)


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
        whole_path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        return cls(path, whole_path, status.st_size, status.st_mtime_ns)

    def now(self) -> Self:
        status = os.stat(self.path)
        if (status.st_size, status.st_mtime_ns) == (self.size, self.version):
            return self
        return replace(self.at(self.path), name=self.name)

    def pieces(self) -> Generator[bytes, None, None]:
        with open(self.path, "rb") as opened:
            while piece := opened.read(1 << 18):
                self.check_unchanged()
                yield piece
        self.check_unchanged()

    def beginning(self, size: int) -> bytes:
        return self._fetch([0], [min(size, self.size or 0)])[0]

    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        # Opening costs microseconds, and leaves no descriptor to run out of or to close.
        with open(self.path, "rb", buffering=0) as opened:  # a bare descriptor would leak if Ctrl-C came just after
            pieces = list(map(_pread, itertools.repeat(opened.fileno()), sizes, starts))
            status = os.fstat(opened.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version) or sum(map(len, pieces)) != sum(sizes):
            raise changed(self.name)
        return pieces


def _seek_and_read(descriptor: int, size: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


_pread: Callable[[int, int, int], bytes] = getattr(os, "pread", _seek_and_read)


@dataclass(frozen=True)
class RemoteFile(File):
    store: Store = field(compare=False, repr=False)
    is_from_index: bool = False  # the store was not asked: the size is an index's, and there is no version

    request_bytes = 64 << 10

    @classmethod
    def at(cls, store: Store, path: str, status: Status | None = None) -> Self:
        """The store is asked, unless a listing has told the `status`."""
        size, version, is_folder = status or store.status(path)
        if is_folder:
            raise _folder_error(store.name_of(path))
        return cls(store.name_of(path), path, size, version, store)

    def now(self) -> Self:
        return self.at(self.store, self.path)

    def _asked_for(self) -> Self:
        with self._reading():
            current = self.now()
        if current.size != self.size:
            raise unlike_index(self, "its size differs")
        return current

    def identity(self) -> tuple[object, ...]:
        """Tells its bytes from any others, if it has a version. A URL's query may name the file, so it counts too."""
        return self.path, self.size, self.version

    def check_unchanged(self) -> None:
        with self._reading():
            self.store.expect(self.path, Status(self.size, self.version))

    def pieces(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        with self._reading():
            yield from self.store.pieces(self.path, Status(self.size, self.version), start, stop)

    def beginning(self, size: int) -> bytes:
        if self.size is not None:
            return b"".join(self.pieces(0, min(size, self.size)))
        found = b""
        with contextlib.closing(self.pieces()) as pieces:
            while len(found) < size and (piece := next(pieces, None)) is not None:
                found += piece
        return found[:size]

    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        def fetch(span: tuple[int, int]) -> bytes:
            start, size = span
            if size < 2 * REQUEST_BYTES:
                return b"".join(self.pieces(start, start + size))
            parts = range(start, start + size, REQUEST_BYTES)  # one connection is slower than several
            return b"".join(self._fetch(list(parts), [min(REQUEST_BYTES, parts.stop - begin) for begin in parts]))

        return each(fetch, list(zip(starts, sizes)), at_once=True)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A file that is gone or refused in the middle of a pass is the store's fault, and no bad sample."""
        try:
            yield
        except (FileNotFoundError, PermissionError) as error:
            raise StoreError(f"{self.name} can't be read: {error.strerror}") from None
        except DataError:
            if self.is_from_index:
                raise unlike_index(self, "its size differs") from None
            raise


class FileList(Sequence[File]):
    """Files that are quick to send to a worker, however many they are. The worker makes only those that it reads."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files: Sequence[File] | None = files
        self._count = len(files)
        self._stores: list[Store] = []
        self._packed: Any = None  # the pickled fields of all, in an array that the workers share
        self._rows: list[tuple[Any, ...]] = []

    def __getstate__(self) -> dict[str, Any]:
        if self._packed is None:
            numbers: dict[int, int] = {}  # of the stores, by their file systems

            def row(file: File) -> tuple[Any, ...]:
                if not isinstance(file, RemoteFile):
                    return file.name, file.path, file.size, file.version, None, False
                number = numbers.setdefault(id(file.store.system), len(numbers))
                if number == len(self._stores):
                    self._stores.append(file.store)
                return file.name, file.path, file.size, file.version, number, file.is_from_index

            self._packed = np.frombuffer(pickle.dumps(list(map(row, self))), np.uint8)
        return {**vars(self), "_files": None, "_rows": []}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[File]:
        return iter(self._files) if self._files is not None else super().__iter__()

    def __getitem__(self, number: Any) -> Any:
        if self._files is not None:
            return self._files[number]
        self._rows = self._rows or pickle.loads(self._packed.data)
        name, path, size, version, store, is_from_index = self._rows[number]
        if store is None:
            return LocalFile(name, path, size, version)
        return RemoteFile(name, path, size, version, self._stores[store], is_from_index)


def with_version(file: File) -> File:
    """The file with what its store says of it, if only an index has told of it so far."""
    return file._asked_for() if isinstance(file, RemoteFile) and file.is_from_index else file


class OncePerFile(Generic[Result]):
    """Remembers what a request gave for the latest files. Threads that want the same file wait for the first.

    A copy that is sent to another process is empty.
    """

    def __init__(self, ask: Callable[[File], Result]) -> None:
        self._ask, self._remembered = ask, functools.lru_cache(_REMEMBERED_FILES)(ask)
        self._locks = [threading.Lock() for _ in range(4 * REQUESTS_AT_ONCE)]

    def __reduce__(self) -> tuple[Any, ...]:
        return OncePerFile, (self._ask,)

    def __call__(self, number: int, file: File) -> Result:
        """`number` is the file's place in its source."""
        with self._locks[number % len(self._locks)]:
            return self._remembered(file)


def unlike_index(file: File, how: str) -> DataError:
    return DataError(
        f"{file.name} is not as it was when it was indexed: {how}. It is damaged, or has changed since. "
        "Restore it, or run `feedline index` again."
    )


def is_url(location: str) -> bool:
    return "://" in location


def url_within(folder: str, name: str) -> str:
    """The URL of a file in a folder. A web folder's query, which may sign all that is in it, stays at the end."""
    path, mark, query = folder.partition("?") if folder.startswith(_WEB) else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def without_secrets(location: str) -> str:
    return scrubbed(location) if is_url(location) else location


def read_bytes(location: str, options: Options = None) -> bytes:
    """All of a small file. Over HTTP that takes one request.

    Args:
        location: A path or a URL.
        options: The `storage_options` for a URL.
    """
    if not is_url(location):
        with open(os.path.expanduser(location), "rb") as opened:
            return opened.read()
    store, path = open_store(location, options)
    return b"".join(store.pieces(path, Status(None, None), 0, None))


def find_files(locations: Locations, options: Options) -> list[File]:
    """The files in the order given, with the matches of each glob sorted."""
    return find_each(locations, lambda pattern: matches(pattern, options))


def find_each(locations: Locations, find: Callable[[str], Sequence[Result]]) -> list[Result]:
    """What `find` gives for each path, glob or URL, once ranges are expanded."""
    patterns = patterns_in(locations)
    found = each(find, patterns, any(map(is_url, patterns)))
    return list(itertools.chain.from_iterable(found))


def patterns_in(locations: Locations) -> list[str]:
    """The user's `files` as a list of paths, globs and URLs, with ranges expanded."""
    if isinstance(locations, (str, os.PathLike)):
        locations = [locations]
    given: list[Any] = (
        list(locations) if isinstance(locations, Iterable) and not hasattr(locations, "read") else [locations]
    )
    if not all(isinstance(location, (str, os.PathLike)) for location in given):
        raise TypeError(f"files must be a path, a glob, a URL or a list of them, not {scrubbed(repr(locations)):.200}")
    if not given:
        raise ValueError("the list of files is empty")
    names = list(map(os.fspath, given))
    if isinstance(locations, (set, frozenset)):  # its order differs from run to run
        names.sort()
    return [pattern for name in names for pattern in _expand_ranges(name)]


def _expand_ranges(pattern: str) -> list[str]:
    """`shard-{08..10}.tar`, as a shell and WebDataset read it."""
    if (found := _RANGE.search(pattern)) is None or os.path.exists(pattern):
        return [pattern]
    first, last = int(found[1]), int(found[2])
    step, width = 1 if first <= last else -1, min(len(found[1]), len(found[2]))
    before, endings = pattern[: found.start()], _expand_ranges(pattern[found.end() :])
    return [f"{before}{number:0{width}}{ending}" for number in range(first, last + step, step) for ending in endings]


def matches(pattern: str, options: Options) -> Sequence[File]:
    files = _remote_matches(pattern, options) if is_url(pattern) else _local_matches(os.path.expanduser(pattern))
    if not files:
        raise FileNotFoundError(errno.ENOENT, "No file matches", without_secrets(pattern))
    return files


def _local_matches(pattern: str) -> Sequence[File]:
    if not glob.has_magic(pattern) or os.path.exists(pattern):  # a real name may hold brackets
        return [LocalFile.at(pattern)]
    paths = sorted(glob.glob(pattern, recursive=True))
    return [LocalFile.at(path) for path in paths if not (path.endswith(INDEX_NAME) or os.path.isdir(path))]


def _remote_matches(url: str, options: Options) -> Sequence[File]:
    store, pattern = open_store(url, options)
    if not glob.has_magic(without_secrets(pattern) if pattern.startswith(_WEB) else pattern):
        return [RemoteFile.at(store, pattern)]
    if "*" not in pattern:
        with contextlib.suppress(FileNotFoundError):
            return [RemoteFile.at(store, pattern)]
    found = store.glob(pattern)
    paths = [path for path in found if _hidden_parts(path) <= _hidden_parts(pattern) and not path.endswith(INDEX_NAME)]
    return each(lambda path: RemoteFile.at(store, path, found[path]), sorted(paths), None in found.values())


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
    """The files as a pass begins. Those that an index tells of are taken on trust, and checked as they are read."""
    timeout = TIMEOUT.get()
    folders: dict[str, list[RemoteFile]] = collections.defaultdict(list)
    for file in files:
        if type(file) is RemoteFile:
            file.store.timeout = timeout
            if not file.is_from_index:
                folders[file.name.rpartition("/")[0]].append(file)
    current: dict[File, File] = {}
    unlisted = []
    for members in folders.values():
        store, listing = members[0].store, {}
        if len(members) >= _WORTH_A_LISTING or store.lists_folders:
            listing = store.listing(members[0].path.rpartition("/")[0])
        for file in members:
            if file.path in listing:
                current[file] = RemoteFile.at(file.store, file.path, listing[file.path])
            else:
                unlisted.append(file)
    current.update(zip(unlisted, each(RemoteFile.now, unlisted, at_once=True)))
    files = [current.get(file, file) for file in files] if current else files
    return [file.now() if type(file) is LocalFile else file for file in files]


def each(function: Callable[[Item], Result], items: Sequence[Item], at_once: bool) -> list[Result]:
    """`at_once` overlaps the calls, for those that wait on a network."""
    if not at_once or len(items) < 2:
        return list(map(function, items))
    futures: list[Future[Result]] = [Future() for _ in items]
    calls = deque(zip(items, futures))
    is_over = threading.Event()
    callers = (*abandoned.get(), is_over)

    def work() -> None:
        abandoned.set(callers)
        while True:
            try:
                item, future = calls.popleft()
            except IndexError:
                return
            try:
                future.set_result(function(item))
            except BaseException as error:
                future.set_exception(error)

    # A `ThreadPoolExecutor` would keep the program from ending while a call retries, and refuses all work once the
    # main thread has ended.
    try:
        for _ in range(min(REQUESTS_AT_ONCE, len(items))):
            threading.Thread(target=work, name="feedline-request", daemon=True).start()
        return [future.result() for future in futures]
    finally:
        calls.clear()  # an error or Ctrl-C needn't wait for the others
        is_over.set()
