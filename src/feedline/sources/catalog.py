"""The files of a source, and the count of each one's records: from an index where there is one, or by reading the file.

An index is looked for when the source is made, in the folders that its `files` name. A URL that the index tells of is
taken on trust, with no request, and is checked when it is read. A listed or local file has a known size, and
counts as indexed only if that agrees.
"""

import glob
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, StoreError
from feedline.sources.files import (
    File,
    Location,
    Locations,
    Options,
    RemoteFile,
    any_remote,
    as_of_now,
    each,
    is_url,
    matches,
    patterns_in,
    without_secrets,
)
from feedline.sources.index_file import Entry, Index, index_in, load_index
from feedline.sources.retries import Refused
from feedline.sources.stores import Store, open_store

QUIET_SECONDS = 3.0  # of counting, before it is reported

_MOST_FOLDERS = 32  # in which an index is looked for
_UNKNOWN = -1

logger = logging.getLogger("feedline")


class _Folder(NamedTuple):
    """One that has an index."""

    name: str  # as the user wrote it, with its last slash
    shown: str  # as the names of its files begin
    store: Store | None
    path: str  # as the paths of its files begin
    numbers: dict[str, int]  # of their entries, by name


class Catalog:
    """Keeps the counts from pass to pass, for as long as each file stays the same.

    Args:
        files: As they were found.
        index: What is known of them, if anything.
        numbers: That of each file's entry in the index.
    """

    def __init__(self, files: list[File], index: Index | None = None, numbers: list[int] | None = None) -> None:
        self.files, self.index = files, index or Index.of([])
        self._numbers = numbers or [_UNKNOWN] * len(files)

    @property
    def is_complete(self) -> bool:
        """Whether `counted` would read no file."""
        return _UNKNOWN not in self._numbers

    def compressions(self, compression_of: Callable[[File], str | None]) -> list[str | None]:
        """That of each file. `compression_of` is asked only for those that the index doesn't tell of."""
        unknown = [file for file, number in zip(self.files, self._numbers) if number == _UNKNOWN]
        found, told = iter(each(compression_of, unknown, any_remote(unknown))), self.index.compressions
        return [next(found) if number == _UNKNOWN else told[number] or None for number in self._numbers]

    def refresh(self) -> list[File]:
        """The files as they are now. What was known of one that has changed is forgotten."""
        files = as_of_now(self.files)
        for place, (old, new) in enumerate(zip(self.files, files)):
            if new is not old and new != old:
                self._numbers[place] = _UNKNOWN
        self.files = files
        return files

    def counted(self, count: Callable[[File], Entry], skip_damaged: bool) -> Index:
        """An entry for each of `files`, in order. `count` reads a file that has none."""
        places = [place for place, number in enumerate(self._numbers) if number == _UNKNOWN]
        if unknown := list(dict.fromkeys(self.files[place] for place in places)):
            advice = "With `feedline index FILES` this is done once, and not by every rank of every job."
            entries = count_each(count, unknown, skip_damaged, advice)
            numbers = dict(zip(unknown, itertools.count(len(self.index.names))))
            self.index = Index.joined([self.index, Index.of(entries)])
            for place in places:
                self._numbers[place] = numbers[self.files[place]]
        self.index = self.index.take(np.array(self._numbers, np.int64))
        self._numbers = list(range(len(self.files)))
        for file, damage in itertools.compress(zip(self.files, self.index.damages), self.index.damages):
            if not skip_damaged:
                raise DataError(f"{file.name} was damaged when it was indexed ({damage}). Pass skip_damaged=True.")
            logger.warning("leaving out %s, which is damaged: %s", file.name, damage)
        return self.index


def find_catalog(
    kind: str | None,
    locations: Locations,
    options: Options,
    given: Location | None = None,
    find: Callable[[str, Options], Sequence[File]] = matches,
) -> Catalog:
    """The files of a source, with what the indexes beside them say.

    Args:
        kind: The format, as an index names it. With None, no index is looked for.
        locations: The source's `files`.
        options: Its `storage_options`.
        given: Its `index`, if that doesn't lie beside the files.
        find: Gives the files for one path, glob or URL.
    """
    patterns = patterns_in(locations)
    index, folders = _find_indexes(kind, patterns, options, given)
    sizes = index.file_sizes.tolist()
    # No block of an empty or damaged file is ever read, so nothing would tell that it has been replaced.
    checked_sizes = np.where(index.block_counts > 0, index.file_sizes.astype(np.int64), _UNKNOWN).tolist()
    trusted = [_on_trust(pattern, folders, checked_sizes) for pattern in patterns]
    unknown = [pattern for pattern, known in zip(patterns, trusted) if known is None]
    found = iter(each(lambda pattern: find(pattern, options), unknown, any(map(is_url, unknown))))
    pairs: list[tuple[File, int]] = []
    for known in trusted:
        if known is None:
            pairs += [(file, _entry_number(file, folders, sizes)) for file in next(found)]
        else:
            pairs.append(known)
    files, numbers = [file for file, _ in pairs], [number for _, number in pairs]
    if given is not None and kind is not None and max(numbers) == _UNKNOWN:
        raise DataError(
            f"{without_secrets(os.fspath(given))} tells of none of these files, such as {files[0].name}, "
            f"as {kind} files of their size. Run `feedline index` on them."
        )
    return Catalog(files, index, numbers)


def _on_trust(pattern: str, folders: list[_Folder], sizes: list[int]) -> tuple[File, int] | None:
    for folder, shown, store, path, numbers in folders:
        if store is not None and pattern.startswith(folder):
            name = pattern[len(folder) :]
            plain_name = name.partition("?")[0]
            if (number := numbers.get(plain_name)) is not None and sizes[number] != _UNKNOWN:
                return RemoteFile(shown + plain_name, path + name, sizes[number], None, store, True), number
    return None


def _entry_number(file: File, folders: list[_Folder], sizes: list[int]) -> int:
    path = file.path.partition("?")[0] if isinstance(file, RemoteFile) else file.path.replace(os.sep, "/")
    for folder in folders:
        number = folder.numbers.get(path.removeprefix(folder.path))
        if number is not None and sizes[number] == file.size:
            return number
    return _UNKNOWN


def count_each(count: Callable[[File], Entry], files: Sequence[File], skip_damaged: bool, advice: str) -> list[Entry]:
    """The entry of each file. If that takes long, it reports how far it has got, with the `advice`."""
    began, done, lock = time.monotonic(), itertools.count(1), threading.Lock()
    next_report = QUIET_SECONDS

    def count_one(file: File) -> Entry:
        nonlocal next_report
        try:
            entry = count(file)
        except DataError as error:
            if not skip_damaged:
                raise
            entry = Entry("", "", file.size or 0, [], [], [], damage=str(error).replace("\0", ""))
        with lock:
            number, seconds = next(done), time.monotonic() - began
            if seconds >= next_report and number < len(files):
                next_report = seconds + min(max(seconds, QUIET_SECONDS), 30)
                logger.warning("counted the records of %d of %d files in %d s. %s", number, len(files), seconds, advice)
        return entry

    return each(count_one, files, any_remote(files))


def folder_of(pattern: str) -> str:
    """The folder that holds all that a path, glob or URL may match, with its last slash. It is "" for the current."""
    fixed = pattern.partition("?")[0] if is_url(pattern) else pattern.replace(os.sep, "/")
    if magic := glob.magic_check.search(fixed):  # type: ignore[attr-defined]
        fixed = fixed[: magic.start()]
    return fixed[: fixed.rfind("/") + 1]


def common_folder(folders: Iterable[str]) -> str:
    common = os.path.commonprefix(list(folders))  # noqa: RUF071  # URLs are no paths, and the cut is made below
    return common[: common.rfind("/") + 1]


def _find_indexes(
    kind: str | None, patterns: list[str], options: Options, given: Location | None
) -> tuple[Index, list[_Folder]]:
    """All the indexes as one, and the folders that they tell of."""
    parts, folders = [], []
    # A query that isn't a signature may be all that tells two URLs apart.
    are_told_apart = len({pattern.partition("?")[0] for pattern in patterns}) == len(set(patterns))
    if kind is not None and are_told_apart:
        names = _candidates(kind, patterns)
        if given is None:
            found = each(lambda name: _index_if_any(name, options), names, any(map(is_url, names)))
        else:
            found = [load_index(os.fspath(given), options)] * len(names)
        for name, index in zip(names, found):
            if index is not None:
                if index not in parts:  # one that was given serves every folder
                    parts.append(index)
                first = sum(len(part.names) for part in parts[:-1])
                numbered = zip(index.names, index.kinds, itertools.count(first))
                folders.append(_located(name, options, {name: number for name, of, number in numbered if of == kind}))
    return Index.joined(parts or [Index.of([])]), folders


def _candidates(kind: str, patterns: list[str]) -> list[str]:
    above = {pattern[: pattern.rfind("/") + 1] if "?" not in pattern else pattern for pattern in patterns}
    names = set(map(folder_of, patterns if os.sep != "/" else above))
    common = common_folder(names)
    if len(names) > _MOST_FOLDERS:
        names.clear()
    if common or not any(map(is_url, patterns)):
        names.add(common)
    if kind == "parquet" and len(patterns) <= _MOST_FOLDERS:  # which takes folders
        names.update(
            f"{each}/" for each in patterns if not glob.has_magic(each) and not each.endswith((".parquet", "/"))
        )
    return sorted((name for name in names if "::" not in name and not name.endswith("://")), reverse=True)


def _index_if_any(folder: str, options: Options) -> Index | None:
    try:
        return load_index(index_in(folder), options)
    except DataError as error:  # an index only saves time
        logger.warning("going on without an index: %s", error)
    except OSError as error:
        if isinstance(error, StoreError) and not isinstance(error, Refused):
            raise
    return None


def _located(name: str, options: Options, numbers: dict[str, int]) -> _Folder:
    if is_url(name):
        store, path = open_store(name, options)
        return _Folder(name, store.name_of(path).rstrip("/") + "/", store, path.rstrip("/") + "/", numbers)
    return _Folder(name, name, None, os.path.join(os.getcwd(), os.path.expanduser(name)).replace(os.sep, "/"), numbers)
