"""The files in a cache's folder: which one a pipeline may use, and why the others don't serve.

A file is named KEY-GENERATION-TAG.feedline, or .incomplete if it lacks samples that failed. It is never replaced,
since another job may be reading it: a file that has been found wrong is outranked by one of the next generation.
Where the folder has the very same elements already, a small KEY-GENERATION-TAG.link names that file instead.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from feedline.caching import disk
from feedline.caching.computing import MOST_SPOTS, Upstream
from feedline.caching.disk import DiskCache
from feedline.caching.inputs import Inputs
from feedline.caching.key import Key, differences
from feedline.caching.named_files import Versions
from feedline.caching.records import checksum
from feedline.caching.table import MissingRow
from feedline.data.failures import Failed
from feedline.errors import DataError

_NAME = re.compile(r"(?P<key>[0-9a-f]{24})-(?P<generation>\d+)-[0-9a-f]{12}\.(?P<kind>feedline|incomplete|link)")
_MOST_COMPARED = 50  # files, to find the one that is most like a new key

logger = logging.getLogger("feedline")


class CacheFolder:
    """As one key sees it."""

    def __init__(self, path: Path, key: Key) -> None:
        self._path, self._key = path, key
        self._generation = 1  # of the next file
        self._own: list[Path] = []  # the latest first
        names = [_NAME.fullmatch(file.name) for file in path.glob(f"{key.digest}-*")]
        for name in sorted(
            filter(None, names), key=lambda name: (int(name["generation"]), name["kind"] != "incomplete")
        ):
            self._own.insert(0, path / name.string)
            self._generation = int(name["generation"]) + 1

    def find(self, versions: Versions, upstream: Upstream) -> DiskCache | str | None:
        """The file to use; or else words for why the folder's files don't serve; or None if it has none."""
        changes = []
        for path in self._own:
            about = disk.footer(path)
            inputs, file = Inputs(*about["inputs"]), path.with_name(about.get("same_as", path.name))
            if not file.exists():
                continue
            if (change := inputs.change(versions)) is None:
                table = DiskCache(file)
                table.inputs = inputs
                return _spot_check(table, upstream) or table
            changes.append(change)
        if changes:
            return changes[0]
        return self._why_no_other()

    def _footers(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Of the latest files that hold elements."""
        others = sorted([*self._path.glob("*.feedline"), *self._path.glob("*.incomplete")], key=_age)
        for path in others[:_MOST_COMPARED]:
            with contextlib.suppress(DataError, OSError):  # it is damaged or gone
                yield path, disk.footer(path)

    def _why_no_other(self) -> str | None:
        comparisons, others = [], []
        for path, about in self._footers():
            if "parts" in about:
                comparisons.append((differences(about["parts"], self._key.parts), path))
            else:
                others.append(path)
        if comparisons:
            names, path = min(comparisons, key=lambda comparison: len(comparison[0]))
            return f"the file most like it, {path.name}, differs in {', '.join(names[:3])}"
        if others:
            return (
                f"{others[0].name} doesn't say what it was made from, as no file of format 1 does. "
                "feedline.load(path) still reads such a file"
            )
        return None

    def write(
        self, elements: Iterable[Any], missing_rows: dict[int, MissingRow], finish: Callable[[], Inputs], may_link: bool
    ) -> tuple[DiskCache, bool]:
        """The table, and whether the folder had it already. `missing_rows` may grow as the elements are made."""
        with disk.draft_in(self._path) as draft:
            contents, inputs = draft.write(elements), finish()
            about: dict[str, Any] = {"parts": self._key.parts, "inputs": inputs}
            missing = [[row, hole.failure_count, hole.bookmark.to_json()] for row, hole in missing_rows.items()]
            held = {"contents": contents, "missing": missing}
            stem = f"{self._key.digest}-{self._generation}-{inputs.digest[:12]}"
            twin = next((path for path, other in self._footers() if held.items() <= other.items()), None)
            if twin is None or twin.stem == stem:  # the latter is from a job that filled it at the same time
                name = f"{stem}.feedline"
                if missing_rows:  # another job's file of this generation may lack other samples
                    name = f"{self._key.digest}-{self._generation}-{os.urandom(6).hex()}.incomplete"
                return DiskCache(draft.publish(name, {**about, **held})), False
        if may_link:
            with disk.draft_in(self._path) as link:
                link.publish(f"{stem}.link", {**about, "same_as": twin.name})
        table = DiskCache(twin)
        table.inputs = inputs
        return table, True


def _age(path: Path) -> float:
    try:
        return -path.stat().st_mtime
    except OSError:
        return 0


def _spot_check(table: DiskCache, upstream: Upstream) -> str | None:
    """Computes a few elements again, in case they depend on something that the key can't see."""
    if upstream.plan.caches:  # an earlier cache would have to be filled first
        return None
    rows = upstream.spots(len(table), min(MOST_SPOTS, -(-len(table) // 16)))
    found = _recomputed(table, rows, upstream)
    unlike = [row for row in found if found[row] != table.checksums[row]]
    if not unlike:
        return None
    again = _recomputed(table, rows, upstream)
    if stable := [row for row in unlike if again.get(row) == found[row]]:
        return f"element {stable[0]} comes out otherwise than it is in {table.path.name}, though its key is the same"
    logger.warning("%s can't be checked, as the code before .cache() gives other results each time", table.path)
    return None


def _recomputed(table: DiskCache, rows: list[int], upstream: Upstream) -> dict[int, int]:
    found = {}
    with contextlib.suppress(Exception):  # a failure now says nothing against what was stored
        for row, element in zip(rows, upstream.some(rows)):
            if type(element) is not Failed and row not in table.missing_rows:
                found[row] = checksum(element, table.classes, may_pickle=False)
            elif not upstream.plan.seekable:  # the rest may have shifted
                break
    return found
