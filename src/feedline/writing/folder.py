"""The folder that shards are written to, local or remote. Each file appears in it whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Callable
from typing import Any

from feedline.sources.files import Location, Options, is_url, read_bytes, url_within, without_secrets
from feedline.sources.stores import open_store

# These show an object only once all of it has been uploaded, and rename one by copying it.
_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "oss"})


class Folder:
    """It travels to the workers as its location and options, and each of them connects for itself."""

    def __init__(self, location: Location, options: Options) -> None:
        location = os.fspath(location)
        self.is_remote, self.options = is_url(location), options
        self.location = location.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(location))

    def __str__(self) -> str:
        return without_secrets(self.location)

    def path(self, name: str) -> str:
        """The path or the URL of a file in it."""
        return url_within(self.location, name) if self.is_remote else os.path.join(self.location, name)

    def make(self) -> None:
        """Creates it, if it is not there. It never creates a bucket."""
        if not self.is_remote:
            os.makedirs(self.location, exist_ok=True)
        elif not self._is_object_store():
            self._request("", lambda system, path: system.makedirs(path, exist_ok=True))

    def sizes(self) -> dict[str, int]:
        """The size of each file in it, by name."""
        try:
            if self.is_remote:
                store, path = open_store(self.location, self.options)
                listed = store.search(path, lambda system: system.ls(path, detail=True))
                return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listed}
            with os.scandir(self.location) as entries:
                return {entry.name: _size(entry) for entry in entries}
        except FileNotFoundError:
            return {}

    def read(self, name: str) -> bytes | None:
        """The contents of a file, or None if there is none."""
        try:
            return read_bytes(self.path(name), self.options)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, name: str, contents: bytes | memoryview) -> None:
        """Stores a file. Where it is written under another name first, `final_name` knows that name."""
        if self.is_remote and self._is_object_store():
            self._request(name, lambda system, path: system.pipe_file(path, bytes(contents)))
            return
        draft = f".{name}.{secrets.token_hex(4)}.partial"  # readers pass over hidden files
        try:
            if self.is_remote:
                self._request(draft, lambda system, path: system.pipe_file(path, bytes(contents)))
                self._request(draft, lambda system, path: system.mv(path, path.removesuffix(draft) + name))
            else:
                with open(self.path(draft), "xb") as file:
                    file.write(contents)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(self.path(draft), self.path(name))
        except BaseException:
            if not self.is_remote:  # a store that is down would take as long again to fail. The next run removes it.
                self.remove(draft)
            raise

    def remove(self, name: str) -> None:
        """Removes a file, if it is still there."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                self._request(name, lambda system, path: system.rm_file(path))
            else:
                os.remove(self.path(name))

    def _request(self, name: str, request: Callable[[Any, str], object]) -> None:
        """Calls `request(fsspec's file system, the file's path in it)`, with retries and a time limit."""
        store, path = open_store(self.path(name), self.options)
        store.call(path, lambda system: request(system, path))

    def _is_object_store(self) -> bool:
        return self.location.partition("://")[0] in _OBJECT_STORES


def final_name(name: str) -> str:
    """The name that a draft of `Folder.put` was to get. Any other name stays as it is."""
    return name[1:].rsplit(".", 2)[0] if name.startswith(".") and name.endswith(".partial") else name


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except FileNotFoundError:  # a broken link, or a draft that has just been renamed
        return 0
