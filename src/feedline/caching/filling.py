"""Finds the table for each `.cache()` of a plan as a pass begins, and fills those that are missing or out of date.

It looks among the tables that live loaders hold, and then in the cache's folder. A table that lacks rows, because their
samples failed, has those tried again.
"""

import logging
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from feedline.caching.computing import RunPass, Upstream
from feedline.caching.folder import CacheFolder
from feedline.caching.inputs import Inputs, InputWatch
from feedline.caching.key import Key, Parts, differences, key_of
from feedline.caching.memory import MemoryCache
from feedline.caching.table import CacheTable, MissingRow, WithFailures
from feedline.data.failures import Failed
from feedline.ops.cache import Cache
from feedline.plan.compiler import Plan

_MOST_ALIASES = 64
_IN_VAIN = (
    "%s was computed again and came out the same (%s). That takes as long whenever this changes. Give the code before "
    ".cache() only the values that it needs, as in functools.partial(resize, size=config.size), or use "
    "fl.Loader(..., frozen=True), which looks for changes only once."
)


class _Latest(NamedTuple):
    """What is remembered of a cache's last table."""

    parts: Parts
    inputs: Inputs
    contents: str | None


# Live loaders share a table, so the parts of a split need one between them. It goes with the last.
_tables: weakref.WeakValueDictionary[tuple[Cache, str], CacheTable] = weakref.WeakValueDictionary()
_latest: weakref.WeakKeyDictionary[Cache, _Latest] = weakref.WeakKeyDictionary()
_filled_in_vain: weakref.WeakSet[Cache] = weakref.WeakSet()  # the user has been told of these
# Code that runs in this process may change its own objects, as when it counts its calls or opens a file on first use.
# That is no reason to fill again, so the key after such a run stands for the key before it.
_aliases: dict[str, Key] = {}

logger = logging.getLogger("feedline")


def tables_for(plan: Plan, run: RunPass, setup: object) -> dict[Cache, CacheTable]:
    """An up-to-date table for each of the plan's caches.

    Args:
        plan: The plan of the pass that is about to begin.
        run: Makes a pass on the loader's workers.
        setup: The loader's `setup`, which counts in the key.
    """
    tables = {}
    for cache, upstream in plan.caches:
        if cache not in tables:
            tables[cache] = _table_for(cache, Upstream(upstream, run), setup)
    return tables


def _table_for(cache: Cache, upstream: Upstream, setup: object) -> CacheTable:
    key = key_of(cache, upstream.plan, setup)
    key = _aliases.get(key.digest, key)
    if key.opaque and cache.folder is not None and cache.version is None:
        kind = key.opaque[0]
        raise ValueError(
            f"the code before {cache.label} uses a {kind.__module__}.{kind.__qualname__}, whose state can't be seen, "
            "so a change in it would go unnoticed. Give a version, as in .cache(path, version='1'), and change that "
            "whenever this object or its data changes."
        )
    table = _Filler(cache, key, upstream).table()
    if upstream.has_run and (after := key_of(cache, upstream.plan, setup).digest) != key.digest:
        if len(_aliases) >= _MOST_ALIASES:
            del _aliases[next(iter(_aliases))]
        _aliases[after] = key
    return table


class _Filler:
    """Brings one cache up to date."""

    def __init__(self, cache: Cache, key: Key, upstream: Upstream) -> None:
        self._cache, self._key, self._upstream = cache, key, upstream
        self._watch, self._latest = InputWatch(key.files), _latest.get(cache)
        self._failed_elements: dict[int, Failed] = {}  # what this pass has in the place of the table's missing rows

    def table(self) -> CacheTable:
        """The table as this pass is to read it."""
        found = self._find()
        if not isinstance(found, CacheTable):
            table = self._fill(found)
        elif found.missing_rows:
            table = self._retry_missing(found)
        else:
            table = found
        _tables[self._cache, self._key.digest] = table
        _latest[self._cache] = _Latest(self._key.parts, table.inputs, table.contents)
        return WithFailures(table, self._failed_elements) if table.missing_rows else table

    def _find(self) -> CacheTable | str | None:
        """A table that is up to date; or else why there is none, if there has been one."""
        cache, key, change = self._cache, self._key, None
        table = _tables.get((cache, key.digest))
        if table is not None and (change := table.inputs.change(self._watch.named)) is None:
            return table
        if self._latest is not None and (names := differences(self._latest.parts, key.parts)):
            change = f"it differs from the last pass's in {', '.join(names[:3])}"
        if cache.folder is not None:
            found = CacheFolder(cache.folder, key).find(self._watch.named, self._upstream)
            return found if isinstance(found, CacheTable) else change or found
        return change

    def _fill(self, reason: str | None) -> CacheTable:
        """Compute every element. `reason` says why the last table won't do, if there was one."""
        if reason is None or self._cache in _filled_in_vain:
            logger.info("filling %s", self._cache.label)
        else:
            logger.warning("filling %s anew: %s", self._cache.label, reason)
        missing_rows: dict[int, MissingRow] = {}
        table, is_same = self._store(
            self._upstream.elements(missing_rows, self._cache.version is not None), missing_rows
        )
        if is_same and reason is not None and self._cache not in _filled_in_vain:
            _filled_in_vain.add(self._cache)
            logger.warning(_IN_VAIN, self._cache.label, reason)
        self._failed_elements = {
            row: missing.failed for row, missing in missing_rows.items() if missing.failed is not None
        }
        for path in table.inputs.outputs[:3]:
            logger.warning("%s changed while %s was filled, so it is taken for a log", path, self._cache.label)
        return table

    def _retry_missing(self, table: CacheTable) -> CacheTable:
        """Tries again the samples that failed, since a failure is never stored."""
        found = self._upstream.retry(table.missing_rows)
        self._failed_elements = {row: element for row, element in found.items() if type(element) is Failed}
        counts = {row: len(failed.failures) for row, failed in self._failed_elements.items()}
        if counts == {row: missing.failure_count for row, missing in table.missing_rows.items()}:
            return table
        if not self._upstream.plan.seekable:  # the elements after that sample may have moved
            return self._fill("a sample that had failed no longer does")
        missing_rows = {row: table.missing_rows[row]._replace(failure_count=count) for row, count in counts.items()}
        recovered = {row: element for row, element in found.items() if row not in missing_rows}
        elements = (recovered[row] if row in recovered else table[row] for row in range(len(table)))
        return self._store(elements, missing_rows, table.inputs)[0]

    def _store(
        self, elements: Iterable[Any], missing_rows: dict[int, MissingRow], *earlier: Inputs
    ) -> tuple[CacheTable, bool]:
        """The table, and whether it holds the very same as one before it."""

        def inputs() -> Inputs:
            before = [_latest[cache].inputs for cache, _ in self._upstream.plan.caches if cache in _latest]
            if self._latest is not None:  # the code may remember what it read for the last table
                before.append(self._latest.inputs._replace(outputs=[]))
            return self._watch.inputs(self._upstream.reads, [*earlier, *before])

        if self._cache.folder is not None:
            # The next run begins as this one did, so what changes between passes needs no link.
            return CacheFolder(self._cache.folder, self._key).write(
                elements, missing_rows, inputs, may_link=self._latest is None
            )
        table = MemoryCache(elements)
        table.inputs = inputs()
        table.missing_rows = {row: missing._replace(failed=None) for row, missing in missing_rows.items()}
        return table, self._latest is not None and self._latest.contents == table.contents
