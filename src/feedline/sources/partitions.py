"""A table that is stored as a folder: which of its files hold rows, and the columns that their paths give.

Hive, Spark, pandas and pyarrow leave a partition column out of the files, and write it in the names of their folders,
as in `year=2024/part-0.parquet`.
"""

import json
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import NamedTuple

from feedline.errors import DataError
from feedline.sources.files import (
    File,
    LocalFile,
    Locations,
    Options,
    RemoteFile,
    each,
    find_each,
    is_url,
    matches,
    without_secrets,
)
from feedline.sources.folders import walk, walk_remote
from feedline.sources.stores import open_store

PartitionValue = int | str | None

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")  # only what an int64 gives back as it was written
_NOT_ROWS = (".md", ".txt", ".json", ".yaml", ".yml", ".crc", "_$folder$")
_BOOKKEEPING = re.compile(r"_(?:SUCCESS|(?:common_)?metadata|(?:started|committed)_\w+)")
_MAPPED = re.compile(r"cache-.*\.arrow")  # what `datasets` leaves beside the rows after a `.map` or a `.shuffle`
_STATE = "state.json"  # where `datasets` lists the shards of a folder
# These keep files whose rows have been deleted or replaced, and only their log says which.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class TableFile(NamedTuple):
    file: File
    partitions: dict[str, str]  # every key=value folder in its path
    shown: list[str]  # the keys below the folder that was named, which are columns without being asked for


def find_table_files(locations: Locations, options: Options) -> list[TableFile]:
    """As `find_files`, but a folder stands for the files of rows under it, in sorted order."""
    return find_each(locations, lambda pattern: table_files(pattern, options))


def table_files(pattern: str, options: Options) -> list[TableFile]:
    try:
        files = matches(pattern, options)
    except IsADirectoryError:
        return _folder_files(pattern, options)
    with_rows = [file for file in files if not _BOOKKEEPING.fullmatch(os.path.basename(file.path))]
    return [TableFile(file, partitions_in(file.path), []) for file in with_rows or files]


def _folder_files(folder: str, options: Options) -> list[TableFile]:
    def counts(name: str) -> bool:
        if name in _LOGS:
            raise DataError(
                f"{without_secrets(folder)} holds a {_LOGS[name]} table, whose files may keep rows that were deleted. "
                "List its current files with that format's own library, and pass the list."
            )
        if name == "dataset_dict.json":
            raise DataError(f"{without_secrets(folder)} holds all splits of a dataset. Name the folder of one of them.")
        if _MAPPED.fullmatch(name):
            return False
        if name.startswith("_"):
            return "=" in name  # a partition column's name may begin so
        return not name.startswith(".")

    files: Sequence[File]
    if is_url(folder):
        store, top = open_store(folder, options)
        listed = walk_remote(store, top, counts)[1]
        top = top.rstrip("/")

        def remote_file(path: str) -> File:
            return RemoteFile.at(store, f"{top}/{path}", listed[path])

        inner = _with_rows(list(listed), remote_file)
        files = each(remote_file, inner, None in listed.values())
    else:
        top = os.path.expanduser(folder)

        def local_file(path: str) -> File:
            return LocalFile.at(os.path.join(top, path))

        inner = _with_rows([os.path.relpath(os.path.join(*found), top) for found in walk(top, counts)], local_file)
        files = list(map(local_file, inner))
    if not files:
        raise DataError(f"there are no Parquet files, nor Arrow files, in the folder {without_secrets(folder)}")
    return [TableFile(file, partitions_in(file.path), list(partitions_in(path))) for file, path in zip(files, inner)]


def _with_rows(paths: list[str], file_at: Callable[[str], File]) -> list[str]:
    """Any other name counts, as Hive gives its files no suffix. The order is the same on every system."""
    saved = {os.path.dirname(path): _shards_in(file_at(path)) for path in paths if os.path.basename(path) == _STATE}

    def has_rows(path: str) -> bool:
        folder, name = os.path.split(path)
        if shards := saved.get(folder):
            return name in shards
        return not name.lower().endswith(_NOT_ROWS)

    return sorted(filter(has_rows, paths), key=_with_slashes)


def _shards_in(state: File) -> set[str]:
    """Those that `datasets` saved last. It leaves the shards of an earlier save in the folder."""
    try:
        return {shard["filename"] for shard in json.loads(b"".join(state.pieces()))["_data_files"]}
    except (LookupError, TypeError, ValueError):  # it is some other program's
        return set()


def _with_slashes(path: str) -> str:
    return path.replace(os.sep, "/")


def partitions_in(path: str) -> dict[str, str]:
    """The `key=value` folders in a path."""
    found: dict[str, str] = {}
    if "=" not in path:
        return found
    for folder in _with_slashes(without_secrets(path)).split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if key and equals:
            found[urllib.parse.unquote(key)] = urllib.parse.unquote(value)
    return found


def typed_partitions(files: Sequence[TableFile]) -> list[dict[str, PartitionValue]]:
    """Each file's partition values. A column is of integers if it is in every file, and otherwise of text."""
    texts = {
        key
        for file in files
        for key, value in file.partitions.items()
        if value != _NULL and not _WHOLE.fullmatch(value)
    }

    def typed(key: str, value: str) -> PartitionValue:
        if value == _NULL:
            return None
        return value if key in texts else int(value)

    return [{key: typed(key, value) for key, value in file.partitions.items()} for file in files]
