"""The files under a plan, for its saved state, and under each of its splits, whose parts must stay apart."""

import weakref
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.errors import DataError
from feedline.ops.base import Operator
from feedline.ops.split import Split, SplitInput
from feedline.plan.compiler import Plan
from feedline.plan.tree import operator_of, operators_in
from feedline.tasks.indexed import Table
from feedline.tasks.provenance import DataFiles

if TYPE_CHECKING:
    from feedline.sources.digests import Digest, FileSet

_first_seen: "weakref.WeakKeyDictionary[SplitInput, Digest]" = weakref.WeakKeyDictionary()


def files_of(plan: Plan) -> "FileSet | None":
    return _file_set(plan.files, [entry.data for entry in _entries(plan)])


def expect_splits_unchanged(plan: Plan) -> None:
    """A split by position checks its input's length itself. Files may also be rewritten with their rows reordered."""
    for entry in _entries(plan):
        split = operator_of(entry.pipeline)
        if isinstance(split, Split) and (files := _files_under(plan, set(operators_in(entry.pipeline)))) is not None:
            first = _first_seen.get(split.whole) or _first_seen.setdefault(split.whole, files.digest)
            if not files.is_untouched_since(first) and files.change_since(first) is not None:
                raise DataError(
                    "a file under .split() has been rewritten since a part was first read, so a sample that was "
                    "trained on could be used for validation. For data that changes, split by a key that each sample "
                    "keeps, as in .split([0.9, 0.1], key=lambda row: row['id'])."
                )


def _entries(plan: Plan) -> Iterator[Any]:
    """With those before its caches."""
    for entry in plan.entries:
        if entry.upstream is None:
            yield entry
        else:
            yield from _entries(entry.upstream)


def _files_under(plan: Plan, operators: Container[Operator]) -> "FileSet | None":
    """Without those that are samples themselves, as an image that is edited stays in its part."""
    found, sources = DataFiles(), {}
    for entry in _entries(plan):
        if entry.opened is not None and (operator := operator_of(entry.pipeline)) in operators:
            sources[operator] = entry  # once, though the plan may hold several parts
    for entry in sources.values():
        if entry.opened.files:
            found.indexed += entry.opened.files.indexed
            found.streamed += entry.opened.files.streamed
    return _file_set(found, [entry.data for entry in sources.values()])


def _file_set(found: DataFiles, sources: list[Any]) -> "FileSet | None":
    if not (found or any(isinstance(data, (np.ndarray, Table)) for data in sources)):
        return None
    from feedline.sources.digests import FileSet  # few need it, and importing feedline must be quick

    return FileSet(found, sources) or None
