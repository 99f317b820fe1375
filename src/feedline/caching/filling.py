"""Finds the table for each `.cache()` of a plan, filling those that don't exist yet."""

import contextlib
import hashlib
import json
import weakref
from pathlib import Path
from typing import Any

from feedline.caching import disk
from feedline.caching.memory import MemoryCache
from feedline.caching.portrait import portrait, shard_names
from feedline.caching.spot_check import Elements, file_that_fits
from feedline.caching.table import Cached
from feedline.pipeline.compiler import Cache, Plan

# Live loaders share a table, so the parts of a split need one between them. It goes with the last.
_tables: weakref.WeakValueDictionary[tuple[Cache, str], Cached] = weakref.WeakValueDictionary()


def tables_for(plan: Plan, elements: Elements) -> dict[Cache, Cached]:
    tables = {cache: _table_for(cache, upstream, elements) for cache, upstream in plan.caches}
    files = [table.path for table in tables.values() if isinstance(table, disk.DiskCache)]
    if len(set(files)) < len(files):
        raise ValueError(f"two caches would be one file in {files[0].parent}: give each its own folder or version")
    return tables


def _table_for(cache: Cache, upstream: Plan, elements: Elements) -> Cached:
    program = upstream.program
    sizes = [[source.length for source in program.sources], [stream.shard_count for stream in program.streams]]
    outline = [upstream.flow.length, *sizes, cache.selection]
    if upstream.deal.world > 1:
        outline.append(list(upstream.deal))
    if (table := _tables.get((cache, repr(outline)))) is None:
        if cache.folder is None:
            table = MemoryCache(elements(upstream))
        else:
            table = _on_disk(cache.folder, cache.version, outline, upstream, elements)
        _tables[cache, repr(outline)] = table
    return table


def _digest(value: Any, size: int) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=size).hexdigest()


def _on_disk(folder: Path, version: str, outline: Any, upstream: Plan, elements: Elements) -> Cached:
    """The name says what the cache holds, so a file is never replaced under a job that is reading it."""
    stem = _digest([version, outline], 12)  # which is the whole name of the earliest files
    family = f"{stem}-{_digest(shard_names(upstream), 4)}"
    path = folder / f"{family}-{portrait(upstream)}.feedline"
    note = path.with_suffix(".same")  # names the file of another portrait that was found to hold these elements
    if path.exists():
        return disk.DiskCache(path)
    if note.exists() and (noted := folder / note.read_text()).is_file():
        return disk.DiskCache(noted)
    others = [*folder.glob(f"{stem}.feedline"), *sorted(folder.glob(f"{family}-*.feedline"))]
    found, is_checked = file_that_fits(others, upstream, elements)
    if found is None:
        disk.write(path, version, elements(upstream))
    elif is_checked:
        with contextlib.suppress(OSError):  # in a folder that is read-only, each run checks anew
            note.write_text(found.name)
    return disk.DiskCache(found or path)
