"""Parquet files: their columns, and the row groups that their footers list."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from feedline.errors import DataError, require
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.description import Pipeline
from feedline.sources.files import File, Locations, Options, any_remote, as_of_now, each, find_files, nothing_in
from feedline.sources.records import indexed
from feedline.sources.row_groups import Group, RowGroups, reading
from feedline.sources.rows import column_names

_VALUE_BYTES = 8  # what a value takes at least once decoded, however well it was compressed


def parquet(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    shuffle_bytes: int = 256 << 20,
    max_row_group_bytes: int = 2 << 30,
    storage_options: Options = None,
) -> Pipeline:
    """Each row as a dict of all its columns, or of those in `columns`.

    shuffle_bytes: how much decoded data a worker holds. A shuffle mixes that much at a time, or two row groups.
    """
    require("pyarrow.parquet", "parquet")
    budget = whole_number("shuffle_bytes", shuffle_bytes)
    limit = whole_number("max_row_group_bytes", max_row_group_bytes)
    catalogue = _Catalogue(find_files(files, storage_options), column_names(columns), budget, limit)
    return indexed("parquet", catalogue.files, catalogue.current)


class _Catalogue:
    """Keeps the files' row groups from pass to pass, for as long as each file stays the same."""

    def __init__(self, files: list[File], columns: list[str] | None, budget: int, limit: int) -> None:
        self.files, self.wants_all, self.budget, self.limit = files, columns is None, budget, limit
        with reading(files[0], "footer") as reader:
            self.columns: list[str] = columns or reader.schema_arrow.names
        self._groups = {files[0]: self._read_groups(files[0])}

    def current(self) -> RowGroups:
        files, known = as_of_now(self.files), self._groups
        found = each(lambda file: known.get(file) or self._read_groups(file), files, any_remote(files))
        self._groups = dict(zip(files, found))
        if not any(found):
            raise nothing_in(files, "rows")
        return RowGroups(list(itertools.chain.from_iterable(found)), self.columns, self.budget)

    def _read_groups(self, file: File) -> list[Group]:
        with reading(file, "footer") as reader:
            metadata, names = reader.metadata, reader.schema_arrow.names
            counts, wanted = Counter(names), set(self.columns)
            if any(counts[name] != 1 for name in wanted) or (self.wants_all and len(names) > len(wanted)):
                raise DataError(
                    f"{file.name} has the columns {names}, not one each of {self.columns}. "
                    "Choose some that every file has with columns=[...]."
                )
            leaves = [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in wanted]
            stored = list(map(metadata.row_group, range(metadata.num_row_groups)))
            groups = [Group(file, number, group.num_rows, _size(group, leaves)) for number, group in enumerate(stored)]
        if sum(group.rows for group in groups) != metadata.num_rows or any(group.rows < 0 for group in groups):
            raise DataError(f"{file.name}, footer: it is corrupt, as its counts of rows don't add up")
        for group in groups:
            if group.size > self.limit:
                raise DataError(
                    f"{file.name}, row group {group.number}: its {group.size:,} bytes are over the limit of "
                    f"{self.limit:,}. Choose fewer columns, write smaller row groups, or raise max_row_group_bytes."
                )
        return [group for group in groups if group.rows]


def _size(group: Any, leaves: list[int]) -> int:
    chunks = map(group.column, leaves)
    return sum(
        max(chunk.total_uncompressed_size, _VALUE_BYTES * max(chunk.num_values, group.num_rows)) for chunk in chunks
    )
