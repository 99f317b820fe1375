"""Finds the table for each `.cache()` of a plan, filling those that don't exist yet."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from feedline.caching import disk
from feedline.caching.memory import MemoryCache
from feedline.caching.table import Cached
from feedline.pipeline.compiler import Cache, Plan

# Live loaders share a table, so the parts of a split need one between them. It goes with the last.
_tables: weakref.WeakValueDictionary[tuple[Cache, str], Cached] = weakref.WeakValueDictionary()


def tables_for(plan: Plan, elements: Callable[[Plan], Iterable[Any]]) -> dict[Cache, Cached]:
    tables = {cache: _table_for(cache, upstream, elements) for cache, upstream in plan.caches}
    files = [table.path for table in tables.values() if isinstance(table, disk.DiskCache)]
    if len(set(files)) < len(files):
        raise ValueError(f"two caches would be one file in {files[0].parent}: give each its own folder or version")
    return tables


def _table_for(cache: Cache, upstream: Plan, elements: Callable[[Plan], Iterable[Any]]) -> Cached:
    program = upstream.program
    sizes = [[source.length for source in program.sources], [stream.shard_count for stream in program.streams]]
    outline = [upstream.flow.length, *sizes, cache.selection]
    if upstream.deal.world > 1:
        outline.append(list(upstream.deal))
    if (table := _tables.get((cache, repr(outline)))) is None:
        if cache.folder is None:
            table = MemoryCache(elements(upstream))
        else:
            path = disk.file_for(cache.folder, cache.version, outline)
            if not path.exists():
                disk.write(path, cache.version, elements(upstream))
            table = disk.DiskCache(path)
        _tables[cache, repr(outline)] = table
    return table
