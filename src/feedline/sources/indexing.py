"""Makes the index of some shards, for `feedline index`: each file is read once. `index_file.py` has the format."""

import contextlib
import os
import re
from collections.abc import Callable

from feedline.errors import DataError
from feedline.sources.catalog import common_folder, count_each, folder_of
from feedline.sources.files import File, Location, Locations, Options, find_files, patterns_in, without_secrets
from feedline.sources.framing import MAX_RECORD_BYTES, Format
from feedline.sources.index_file import Entry, index_in, load_index, save_index
from feedline.sources.jsonl import JsonLines
from feedline.sources.parquet import count_rows
from feedline.sources.partitions import find_table_files
from feedline.sources.record_blocks import count_records
from feedline.sources.stores import open_store
from feedline.sources.tfrecord import TFRecord
from feedline.sources.webdataset import Tar

_FORMATS: dict[str, Callable[[int], Format]] = {
    "tar": Tar,
    "tfrecord": lambda limit: TFRecord(None, limit),
    "jsonl": lambda limit: JsonLines(None, "utf-8", limit, is_one_file=False),
}
_NAMES = {
    "parquet": r"\.(parquet|parq|pq)$",
    "tar": r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$",
    "tfrecord": r"[._-]tfrec",
    "jsonl": r"\.(jsonl|ndjson|json)(\.\w+)?$",
}


def entry_of(file: File, kind: str, name: str, max_record_bytes: int = MAX_RECORD_BYTES) -> Entry:
    """Reads a file for its entry. Of Parquet it reads only the footer.

    Args:
        file: A shard.
        kind: Its format.
        name: What the index is to call it.
        max_record_bytes: A larger record is taken for damage.
    """
    if file.size is None:
        raise DataError(f"the server of {file.name} doesn't tell its size, so it can only be streamed")
    if kind != "parquet":
        return count_records(_FORMATS[kind](max_record_bytes), file)._replace(name=name)
    return count_rows(file)._replace(name=name)


def make_index(
    files: Locations,
    format: str | None = None,
    *,
    output: Location | None = None,
    skip_damaged: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> tuple[str, list[Entry]]:
    """Writes the index of some shards, as `feedline index` does. What an index there says of other files is kept.

    Args:
        files: As a source takes them. A folder stands for the shards under it.
        format: "tar", "tfrecord", "jsonl" or "parquet". Without it, each file's name must tell.
        output: Where to write. By default it is `_feedline.index`, in the folder that holds all the files.
        skip_damaged: A damaged file is recorded as such, and doesn't end the work.
        max_record_bytes: A larger record is taken for damage.
        storage_options: For fsspec.

    Returns:
        Where the index lies, and what it says of each of these files.
    """
    if format not in (None, *_NAMES):
        raise ValueError(f"the format must be one of {', '.join(_NAMES)}, not {format!r}")
    kind, options = format, storage_options
    patterns = patterns_in(files)
    try:
        found, folder = find_files(patterns, options), common_folder(map(folder_of, patterns))
    except IsADirectoryError:
        if len(patterns) > 1:
            raise
        found = [each.file for each in find_table_files(patterns, options)]
        kind, folder = kind or _kind_of_folder(found), patterns[0].rstrip("/") + "/"
    location = index_in(folder) if output is None else os.fspath(output)
    if location.startswith(("http://", "https://")):
        raise ValueError("a web server can't be written to. Pass --output, and then put that file beside the shards.")
    names, kinds = _names_within(folder, found, options), [kind or _kind_of(file) for file in found]
    about = dict(zip(found, zip(kinds, names)))
    counted = count_each(lambda file: entry_of(file, *about[file], max_record_bytes), found, skip_damaged, "")
    entries = [entry._replace(name=name, kind=of) for entry, name, of in zip(counted, names, kinds)]
    merged = {}
    with contextlib.suppress(FileNotFoundError, DataError):
        merged = {entry.name: entry for entry in load_index(location, options).entries()}
    merged.update({entry.name: entry for entry in entries})
    save_index(location, list(merged.values()), options)
    return without_secrets(location), entries


def _names_within(folder: str, files: list[File], options: Options) -> list[str]:
    if "://" in folder:
        top = open_store(folder, options)[1].rstrip("/") + "/"
        paths = [file.path.partition("?")[0] for file in files]
    else:
        top = os.path.join(os.getcwd(), os.path.expanduser(folder)).replace(os.sep, "/")
        paths = [file.path.replace(os.sep, "/") for file in files]
    if not all(path.startswith(top) for path in paths) or len(set(paths)) < len(set(files)):
        raise ValueError("one index tells of files under one folder, by their names: index each folder's on their own")
    return [path.removeprefix(top) for path in paths]


def _kind_of(file: File) -> str:
    for kind, pattern in _NAMES.items():
        if re.search(pattern, os.path.basename(file.name), re.IGNORECASE):
            return kind
    raise ValueError(f"the name of {file.name} doesn't tell its format. Pass --format, one of {', '.join(_NAMES)}.")


def _kind_of_folder(files: list[File]) -> str | None:
    """Hive gives its Parquet files no suffix. With None, each file's name tells."""
    has_suffixes = any(re.search(pattern, file.name) for pattern in _NAMES.values() for file in files[:1])
    return None if has_suffixes else "parquet"
