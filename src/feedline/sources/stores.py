"""Requests to remote stores: what a file is like now, what a folder holds, and ranges of bytes.

`Store` goes through any file system of fsspec's. `WebStore` makes its HTTP requests itself, on fsspec's session, since
it must see their headers and keep the part of a body that came before a cut. All requests go through `retries.py`.
"""

import asyncio
import contextlib
import datetime
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from feedline.errors import DataError, StoreError, require
from feedline.sources.retries import Refused, ShortAnswer, longest_silence, retried, scrubbed, within
from feedline.tasks.timeout import TIMEOUT

Options = Mapping[str, Any] | None
Result = TypeVar("Result")

REQUEST_BYTES = 8 << 20  # from this size on, a request's latency hardly counts

# Each fsspec file system has its own word for a file's version.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")
_LISTING_STORES = {"hf", "gs", "gcs"}  # they list a whole folder to tell of one file in it
_LISTING_SECONDS = 60
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)?")
_tokens = itertools.count()


class Status(NamedTuple):
    """What a store says of a file. None is for what it doesn't tell."""

    size: int | None
    version: object
    is_folder: bool = False

    def contradicts(self, other: "Status") -> bool:
        return any(None not in pair and pair[0] != pair[1] for pair in zip(self, other))


def open_store(url: str, options: Options) -> tuple["Store", str]:
    """The store of a URL, and the path within it.

    Args:
        url: Any that fsspec knows.
        options: The `storage_options` of its file system.
    """
    system, path = require("fsspec", "remote").url_to_fs(url, **(options or {}))
    is_web = url.startswith(("http://", "https://"))
    return (WebStore if is_web else Store)(system), path


def changed(name: str) -> DataError:
    return DataError(f"{name} has changed since this pass began. Change files only between passes.")


class Store:
    """It travels as the file system's options, and each process connects anew."""

    downloads_at_once = 16  # each has a time limit as a whole, which more of them would overrun on a slow line

    def __init__(self, system: Any) -> None:
        self.timeout = TIMEOUT.get()
        self.token = next(_tokens)  # tells it from the other stores of this process
        protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        self.lists_folders = bool(protocols & _LISTING_STORES)
        self._recipe = system.__reduce__()
        self._systems = {os.getpid(): system}
        self._listings: dict[str, tuple[float, dict[str, Status]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_systems": {}, "_listings": {}}

    @property
    def system(self) -> Any:
        if os.getpid() not in self._systems:
            make, arguments = self._recipe
            self._systems[os.getpid()] = make(*arguments)
        return self._systems[os.getpid()]

    def name_of(self, path: str) -> str:
        """The URL, without its secrets."""
        return scrubbed(self.system.unstrip_protocol(path))

    def call(self, path: str, request: Callable[[Any], Result]) -> Result:
        """What `request(system)` gives, with retries and a time limit. `path` is for messages."""
        system, seconds = self.system, longest_silence(self.timeout)
        return retried(lambda: within(seconds, lambda: request(system)), self.name_of(path), self.timeout)

    def search(self, path: str, request: Callable[[Any], Result]) -> Result:
        """As `call`, for a search that takes any number of requests. Only the client's own limits apply to each."""
        self.system.invalidate_cache()
        return retried(lambda: request(self.system), self.name_of(path), self.timeout)

    def status(self, path: str) -> Status:
        if self.lists_folders:
            listed_at, listing = self._listings.get(folder := path.rpartition("/")[0], (0, None))
            if listing is None or time.monotonic() > listed_at + _LISTING_SECONDS:
                listing = self.listing(folder)
            if path in listing:
                return listing[path]
        self.system.invalidate_cache(path)
        return _status_of(self.call(path, lambda system: system.info(path)))

    def listing(self, folder: str) -> dict[str, Status]:
        """What the folder holds now. It is empty if the folder can't be listed."""
        self.system.invalidate_cache(folder)
        found = {}
        with contextlib.suppress(FileNotFoundError, PermissionError):
            infos = self.call(folder, lambda system: system.ls(folder, detail=True))
            found = {info["name"]: _status_of(info) for info in infos if not info.get("islink")}
        if self.lists_folders:
            self._listings[folder] = time.monotonic(), found
        return found

    def glob(self, pattern: str) -> dict[str, Status | None]:
        """The files that match, each with its status if the listing tells it."""
        found = self.search(pattern, lambda system: system.glob(pattern, detail=True))
        return {path: listed_status(info) for path, info in found.items() if info["type"] != "directory"}

    def pieces(self, path: str, known: Status, start: int, stop: int | None) -> Generator[bytes, None, None]:
        """The file's bytes from `start` up to `stop`, or to its end. It raises if the file is not as `known`."""
        stop = known.size if stop is None else stop
        if stop is None:
            yield self.call(path, lambda system: system.cat_file(path))
            return
        for begin in range(start, stop, REQUEST_BYTES):
            piece = self._range(path, known, begin, min(begin + REQUEST_BYTES, stop))
            self.expect(path, known)
            yield piece

    def expect(self, path: str, known: Status) -> None:
        if self.status(path).contradicts(known):
            raise changed(self.name_of(path))

    def _range(self, path: str, known: Status, start: int, stop: int) -> bytes:
        def request(system: Any) -> bytes:
            data: bytes = system.cat_file(path, start=start, end=stop)
            if len(data) != stop - start:
                self.expect(path, known)
                raise ShortAnswer(f"{len(data):,} bytes came for a range of {stop - start:,}")
            return data

        try:
            return self.call(path, request)
        except Refused:
            self.expect(path, known)  # a range is refused if the file has shrunk
            raise


def listed_status(info: Mapping[str, Any]) -> Status | None:
    """From an entry of one of fsspec's listings. That of a link, or of a page of links, doesn't tell."""
    return None if info["size"] is None or info.get("islink") else _status_of(info)


def _status_of(info: Mapping[str, Any]) -> Status:
    version = next((info[word] for word in ("Last-Modified", *_VERSIONS) if info.get(word)), None)
    if isinstance(version, datetime.datetime):  # some file systems list a number, and give a time for one file
        version = version.timestamp()
    return Status(info["size"], version, info["type"] == "directory")


class WebStore(Store):
    """HTTP. Each answer tells which version of the file it is of, so no request is made only to check that."""

    downloads_at_once = 32  # only silence is limited here

    def name_of(self, path: str) -> str:
        return scrubbed(path)

    def listing(self, folder: str) -> dict[str, Status]:
        return {}  # a page of links tells no sizes

    def glob(self, pattern: str) -> dict[str, Status | None]:
        found = self.search(pattern, lambda system: system.glob(pattern, detail=True, on_error="raise"))
        return {path: None for path, info in found.items() if info["type"] != "directory"}

    def status(self, path: str) -> Status:
        async def look() -> Status:
            async with await self._send("HEAD", path, {}) as response:
                if response.ok and (found := _told_by(response)).size is not None:
                    return found
                if response.status in (404, 429, 503):
                    response.raise_for_status()
            async with await self._send("GET", path, {}) as response:  # a signed URL serves only one method
                response.raise_for_status()
                return _told_by(response)

        return retried(lambda: self._run(look()), self.name_of(path), self.timeout)

    def pieces(self, path: str, known: Status, start: int, stop: int | None) -> Generator[bytes, None, None]:
        with contextlib.closing(_Download(self, path, known, start, stop)) as download:
            while not download.is_complete:  # each piece is progress, so the retries begin afresh
                yield retried(lambda: self._run(download.next_piece()), self.name_of(path), self.timeout)

    def _run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.system.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def _send(self, method: str, path: str, headers: dict[str, str]) -> Any:
        """The response, once its headers have come."""
        system, options = self.system, {"allow_redirects": True, **self.system.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        # By default aiohttp ends a request after five minutes, however well it is going.
        options["timeout"] = require("aiohttp", "remote").ClientTimeout(total=None)
        options.setdefault("read_bufsize", 1 << 20)
        async with asyncio.timeout(longest_silence(self.timeout)):
            session = await system.set_session()
            return await session.request(method, system.encode_url(path), **options)


def _told_by(response: Any) -> Status:
    headers, size = response.headers, None
    if response.status == 206:
        span = _CONTENT_RANGE.match(headers.get("Content-Range", ""))
        size = int(span[2]) if span and span[2] else None
    elif headers.get("Content-Encoding", "identity") == "identity":
        size = response.content_length
    # The time comes first, as the mirrors behind one address give other ETags for equal bytes.
    return Status(size, headers.get("Last-Modified") or headers.get("ETag"))


class _Download:
    """A range of a file over HTTP. After a fault, the next call asks for the rest, from the byte that was reached."""

    def __init__(self, store: WebStore, path: str, known: Status, start: int, stop: int | None) -> None:
        self._store, self._path, self._known, self._start = store, path, known, start
        self._at, self._stop = start, known.size if stop is None else stop
        self._piece_bytes = 1 << 18 if stop is None else stop - start  # a stream is handed on as it comes
        self._response: Any = None
        self._unwanted = 0  # bytes at the front of the answer, from a server that ignored the range
        self.is_complete = self._at == self._stop

    async def next_piece(self) -> bytes:
        # Fresh pages are dear. Each chunk is freed once it is in here, and `getvalue` makes no copy.
        piece = io.BytesIO(bytes(min(self._piece_bytes, 2 * REQUEST_BYTES)))
        try:
            if self._response is None:
                await self._ask()
            await self._receive(piece)
        except Exception:
            self._hang_up()
            if not piece.tell():
                raise
        piece.truncate()
        return piece.getvalue()

    async def _ask(self) -> None:
        name, headers = self._store.name_of(self._path), {}
        if self._stop is not None and (self._at, self._stop) != (0, self._known.size):
            headers["Range"] = f"bytes={self._at}-{self._stop - 1}"
        response = self._response = await self._store._send("GET", self._path, headers)
        if response.status == 416 or (response.ok and _told_by(response).contradicts(self._known)):
            raise changed(name)
        response.raise_for_status()
        span = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        if response.status == 206 and span and int(span[1]) != self._at:
            raise ShortAnswer(f"the answer began at byte {span[1]}, and not at {self._at}")
        self._unwanted = 0 if response.status == 206 else self._at
        if self._unwanted and self._start:
            raise StoreError(
                f"the server of {name} gave the whole file for a range of it. If it serves no ranges, pass "
                'stream=True, or put "simplecache::" before the URL to download the file.'
            )

    async def _receive(self, piece: io.BytesIO) -> None:
        goal, seconds = self._at + self._piece_bytes, longest_silence(self._store.timeout)
        while self._at < goal and not self.is_complete:
            async with asyncio.timeout(seconds):
                chunk = await self._response.content.readany()
            if not chunk and self._stop is not None:
                raise ShortAnswer(f"the answer ended at byte {self._at:,} of {self._stop:,}")
            self.is_complete = not chunk
            chunk, self._unwanted = chunk[self._unwanted :], max(0, self._unwanted - len(chunk))
            if self._stop is not None and self._at + len(chunk) >= self._stop:
                chunk, self.is_complete = chunk[: self._stop - self._at], True
            self._at += piece.write(chunk)
        if self.is_complete:
            self._hang_up()

    def _hang_up(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.release()  # which keeps the connection for the next request, if all of the answer has come

    def close(self) -> None:
        if self._response is not None:
            self._store.system.loop.call_soon_threadsafe(self._hang_up)
