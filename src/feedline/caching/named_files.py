"""The local files that the values before a cache name, such as a list of images or the path of a file of labels."""

import glob
import os
import re
import stat
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

Versions = dict[str, list[int]]  # the size and the time of modification of each file

_LONGEST_NAME = 1024
_MOST_FOLDERS = 8
_MOST_RECORDED = 200
_EXTENSION = re.compile(r"\.\w{1,12}$")


def looks_like_file(text: str) -> bool:
    """Spares the file system a question about each sentence of a corpus, and each word of a vocabulary."""
    if len(text) > _LONGEST_NAME or "\n" in text or "\0" in text or "://" in text:
        return False
    return "/" in text or os.sep in text or ("." in text and _EXTENSION.search(text) is not None)


class NamedFiles:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._settings: set[str] = set()  # strings that are too few to be samples, and may be folders or patterns

    def note(self, strings: Sequence[str], are_few: bool) -> None:
        self._names.update(filter(looks_like_file, strings))
        if are_few:
            self._settings.update(text for text in strings if len(text) <= _LONGEST_NAME and "\n" not in text)

    def note_path(self, path: str) -> None:
        self._names.add(path)

    def versions(self) -> Versions:
        """Of the names that are files now, or patterns of files: alone, or joined to a folder that is named too."""
        folders = sorted(name for name in self._settings if name.strip("./\\") and os.path.isdir(name))
        patterns = [name for name in self._names & self._settings if "*" in os.path.basename(name)]
        relative = [name for name in self._names if not os.path.isabs(name)]
        paths = set(self._names)
        for folder in ["", *folders[:_MOST_FOLDERS]]:
            paths.update(os.path.join(folder, name) for name in relative)
            for pattern in patterns:
                paths.update(glob.glob(os.path.join(glob.escape(folder), pattern)))
        return _versions(paths)


def _versions(paths: Iterable[str]) -> Versions:
    found, here = {}, os.getcwd()
    for path in paths:
        if path.endswith(".py"):  # code is known by what it does, so that a comment in the script changes nothing
            continue
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            found[os.path.join(here, path)] = [status.st_size, status.st_mtime_ns]
    return found


class Inputs(NamedTuple):
    """The named files as they were when a cache was filled."""

    digest: str
    outputs: list[str]  # those that the filling changed, as a log would be. They are not watched.
    some: Versions  # enough to say, in most cases, which one has changed

    @classmethod
    def between(cls, before: Versions, after: Versions) -> "Inputs":
        outputs = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
        watched = _without(before, set(outputs))
        return cls(_digest(watched), outputs, dict(watched[:_MOST_RECORDED]))

    def change(self, now: Versions) -> str | None:
        """Words for what has changed, if anything has."""
        if _digest(_without(now, set(self.outputs))) == self.digest:
            return None
        for path, version in self.some.items():
            if path not in now:
                return f"{path} is gone"
            if now[path] != version:
                return f"{path} has changed"
        return "one of the files that it names is new or has changed"


def _without(versions: Versions, outputs: Container[str]) -> list[tuple[str, list[int]]]:
    return sorted(item for item in versions.items() if item[0] not in outputs)


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
