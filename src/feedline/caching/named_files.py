"""The local files that the values before a cache name, such as a list of images or the path of a file of labels.

`reads.py` sees the files that Python opens. These may be opened by a library's own C code, or have been read already.
"""

import glob
import os
import re
import stat
from collections.abc import Iterable, Sequence

Versions = dict[str, list[int]]  # the size and the time of modification of each file

_LONGEST_NAME = 1024
_MOST_FOLDERS = 8
_EXTENSION = re.compile(r"\.\w{1,12}$")


def looks_like_file(text: str) -> bool:
    """Spares the file system a question about each sentence of a corpus, and each word of a vocabulary."""
    if len(text) > _LONGEST_NAME or "\n" in text or "\0" in text or "://" in text:
        return False
    return "/" in text or os.sep in text or ("." in text and _EXTENSION.search(text) is not None)


class NamedFiles:
    """Collects the strings and paths that a `Fingerprinter` meets, and later asks which of them are files."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._settings: set[str] = set()  # strings that are too few to be samples, and may be folders or patterns

    def note(self, strings: Sequence[str], are_few: bool) -> None:
        """Keep those that may name a file. With `are_few`, they are settings and not samples."""
        self.names.update(filter(looks_like_file, strings))
        if are_few:
            self._settings.update(text for text in strings if len(text) <= _LONGEST_NAME and "\n" not in text)

    def note_path(self, path: str) -> None:
        self.names.add(path)

    def versions(self) -> Versions:
        """Of the names that are files now, or patterns of files: alone, or joined to a folder that is named too."""
        folders = sorted(name for name in self._settings if name.strip("./\\") and os.path.isdir(name))
        patterns = [name for name in self.names & self._settings if "*" in os.path.basename(name)]
        relative = [name for name in self.names if not os.path.isabs(name)]
        paths = set(self.names)
        for folder in ["", *folders[:_MOST_FOLDERS]]:
            paths.update(os.path.join(folder, name) for name in relative)
            for pattern in patterns:
                paths.update(glob.glob(os.path.join(glob.escape(folder), pattern)))
        # Code is known by what it does, so that a comment in the script changes nothing.
        return versions_of(path for path in paths if not path.endswith(".py"))


def versions_of(paths: Iterable[str]) -> Versions:
    """Of those that are regular files, by absolute path."""
    found, here = {}, os.getcwd()
    for path in paths:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            found[os.path.join(here, path)] = [status.st_size, status.st_mtime_ns]
    return found
