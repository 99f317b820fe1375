"""Parquet files: their columns, and the row groups that their footers list."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from feedline.arguments import whole_number
from feedline.errors import DataError, require
from feedline.plan.pipeline import Pipeline
from feedline.sources.files import File, Locations, Options, any_remote, as_of_now, each, nothing_in
from feedline.sources.partitions import TableFile, find_table_files, typed_partitions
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

    files: may also be a folder. The `key=value` folders under it give each row its partition columns.
    shuffle_bytes: how much decoded data a worker holds. A shuffle mixes that much at a time, or two row groups.
    """
    require("pyarrow.parquet", "parquet")
    budget = whole_number("shuffle_bytes", shuffle_bytes)
    limit = whole_number("max_row_group_bytes", max_row_group_bytes)
    catalogue = _Catalogue(find_table_files(files, storage_options), column_names(columns), budget, limit)
    return indexed("parquet", catalogue.files, catalogue.current, max(1, budget))


class _Catalogue:
    """Keeps the files' row groups from pass to pass, for as long as each file stays the same."""

    def __init__(self, found: list[TableFile], columns: list[str] | None, budget: int, limit: int) -> None:
        self.files = [entry.file for entry in found]
        self.wants_all, self.budget, self.limit = columns is None, budget, limit
        self._partitions = dict(zip((file.path for file in self.files), typed_partitions(found)))
        first = self.files[0]
        if columns is None:
            with reading(first, "footer") as reader:
                stored: list[str] = reader.schema_arrow.names
            shown = dict.fromkeys(key for entry in found for key in entry.shown)
            columns = stored + [key for key in shown if key not in stored]
        self.columns = columns
        self._groups = {first: self._read_groups(first)}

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
            # Some writers also keep a partition column in the file, with its own type.
            partitions = {key: value for key, value in self._partitions[file.path].items() if key not in names}
            self._check_columns(file, names, list(partitions))
            wanted = set(self.columns)
            leaves = [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in wanted]
            stored = list(map(metadata.row_group, range(metadata.num_row_groups)))
            if not _counts_are_sound(metadata, stored):
                raise DataError(f"{file.name}, footer: it is corrupt, as its counts of rows don't add up")
            partitions = {key: value for key, value in partitions.items() if key in wanted}
            groups = []
            for number, group in enumerate(stored):
                size = _size(group, leaves) + _VALUE_BYTES * group.num_rows * len(partitions)
                groups.append(Group(file, number, group.num_rows, size, partitions))
        for group in groups:
            if group.size > self.limit:
                raise DataError(
                    f"{file.name}, row group {group.number}: its {group.size:,} bytes are over the limit of "
                    f"{self.limit:,}. Choose fewer columns, write smaller row groups, or raise max_row_group_bytes."
                )
        return [group for group in groups if group.rows]

    def _check_columns(self, file: File, stored: list[str], partitions: list[str]) -> None:
        counts = Counter(stored + partitions)
        has_more = self.wants_all and not set(stored) <= set(self.columns)
        if has_more or any(counts[name] != 1 for name in self.columns):
            raise DataError(
                f"{file.name} has the columns {stored + partitions}, not one each of {self.columns}. "
                "Choose some that every file has with columns=[...]."
            )


def _counts_are_sound(metadata: Any, groups: list[Any]) -> bool:
    """Some old writers get the file's total wrong. The row groups' counts then hold, if their columns bear them out."""
    counts = [group.num_rows for group in groups]
    if any(count < 0 for count in counts):
        return False
    if sum(counts) == metadata.num_rows:
        return True
    for leaf in range(metadata.num_columns):
        is_list = metadata.schema.column(leaf).max_repetition_level > 0
        for group in groups:
            values = group.column(leaf).num_values
            if values != group.num_rows and not (is_list and 0 < group.num_rows < values):
                return False
    return bool(groups)


def _size(group: Any, leaves: list[int]) -> int:
    chunks = map(group.column, leaves)
    return sum(
        max(chunk.total_uncompressed_size, _VALUE_BYTES * max(chunk.num_values, group.num_rows)) for chunk in chunks
    )
