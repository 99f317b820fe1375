"""Lists the files under a folder, local or remote, and never passes over a part that can't be listed."""

import errno
import os
from collections.abc import Callable, Iterator

from feedline.errors import DataError
from feedline.sources.stores import Status, Store, listed_status


def is_folder(path: str) -> bool:
    """Raises for a broken link, whatever its name: it may stand for a whole folder on a disk that is not mounted."""
    if not os.path.exists(path):
        raise DataError(f"{path} is a link to nothing. Mend it or remove it.")
    return os.path.isdir(path)


def walk(folder: str, counts: Callable[[str], bool], above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The folder and name of each file, through links. Files and folders whose name doesn't count are left out.

    `os.walk` would pass over an unreadable folder, and go round a loop.
    """
    real = os.path.realpath(folder)
    if real in above:
        raise DataError(f"{folder} is a link to a folder that holds it")
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if counts(entry.name)]
    for entry in entries:
        if entry.is_dir() or (entry.is_symlink() and is_folder(entry.path)):
            yield from walk(entry.path, counts, (*above, real))
        else:
            yield folder, entry.name


def walk_remote(store: Store, top: str, counts: Callable[[str], bool]) -> tuple[list[str], dict[str, Status | None]]:
    """The folders and the files under `top`, as paths within it. Each file has its status, if the listing tells it."""
    found = store.search(top, lambda system: system.find(top, withdirs=True, detail=True))
    if not found:
        raise FileNotFoundError(errno.ENOENT, "No files under", store.name_of(top))
    folders, files = [], {}
    for path, info in found.items():
        inner = path.removeprefix(top).strip("/")
        if not inner or not all(map(counts, inner.split("/"))):
            continue
        if info["type"] == "directory" or path.endswith("/"):  # on S3, an empty object may mark a folder
            folders.append(inner)
        elif info.get("islink") and info["type"] != "file" and not store.system.isfile(path):
            raise DataError(f"{store.name_of(path)} is a link that a URL can't follow. Mend it, or use a local path.")
        else:
            files[inner] = listed_status(info)
    return folders, files
