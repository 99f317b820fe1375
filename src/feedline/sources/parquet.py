"""`fl.parquet`: a file's footer lists its row groups, and pyarrow decodes each as one block.

The footer also gives each group's size once decoded, from which a shuffle's window follows. So a change to `_size`
changes the order, and needs a new version of `Order`. `_size_in_format_1` decides the members of splits, for ever.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.arguments import whole_number
from feedline.errors import DataError, require
from feedline.ops.base import Context
from feedline.order.blocks import SHUFFLE_BYTES, Windows
from feedline.plan.pipeline import Pipeline
from feedline.sources.arrow_shapes import cannot_hold_null, is_text
from feedline.sources.catalog import Catalog, find_catalog
from feedline.sources.fetched_groups import Fetched, FetchedGroups, Span
from feedline.sources.files import File, Location, Locations, Options, RemoteFile, any_remote, nothing_in
from feedline.sources.filters import Filters
from feedline.sources.index_file import Entry, parquet_entry
from feedline.sources.nulls import Fill
from feedline.sources.partitions import PartitionValue, TableFile, partitions_in, table_files
from feedline.sources.records import MOST_LOCAL_FILES, IndexedFiles, Reading, label_of
from feedline.sources.row_groups import VALUE_BYTES, Catalogue, Group, GroupFormat, Request, RowGroups, opening
from feedline.sources.rows import FileTable
from feedline.sources.shard_cache import ShardCache

_FOOTER_BYTES = 4 << 20  # as stored; parsed, they take several times that
_NANOSECOND_RANGE = np.datetime64("1677-09-21T00:12:44"), np.datetime64("2262-04-11T23:47:15")
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # in bytes; the other types take 8
_FLOATS = re.compile("float|double")  # in the name of a type, at any depth
_MOST_FLOATS = 4  # among the columns that filters test, up to which the footer rules out row groups
_INDEX_BYTES = 4  # at most, for a value that is stored as its place in a dictionary
_OBJECT_BYTES = 56  # of a Python string and a reference to it, besides its text


def parquet(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    fill: Fill = None,
    filters: Any = None,
    shuffle_bytes: int = SHUFFLE_BYTES,
    split_by: Literal["rows", "row_groups"] | None = None,
    max_row_group_bytes: int = 2 << 30,
    storage_options: Options = None,
    index: Location | None = None,
    cache: ShardCache | None = None,
    skip_damaged: bool = False,
) -> Pipeline:
    """Each row of Parquet files, as a dict.

    In a folder, names that begin with `.` or `_` are left out, and so are `.md`, `.txt`, `.json` and `.yaml` files. A
    partition column is int64 if all its values are whole numbers with no leading zero, and otherwise text.

    Tensors of Arrow, Hugging Face and Ray keep their shape and dtype. pyarrow 27's `from_numpy_ndarray` records rotated
    axes backwards, so give that a contiguous array. A time that its type can't hold is a `DataError`. Sizes are judged
    by the footers, which undercount strings in the `DELTA_BYTE_ARRAY` encoding.

    Args:
        files: A path, a glob, a URL, a list of these, or a folder, whose `key=value` folders are columns too.
        columns: Those to read, in place of all.
        fill: What replaces nulls: a dict with a value for some columns, or one value for all columns of its kind.
        filters: The rows to keep, as pyarrow takes them: `[("year", ">=", 2020)]`, or an expression.
        shuffle_bytes: How much decoded data a process holds. A shuffle mixes that much at a time, or two row groups.
        split_by: Whether `.split` draws its parts from all "rows" at once, or from each of the "row_groups". Without
            it, data over 256 MiB is split by row groups.
        max_row_group_bytes: A larger row group is refused before it is read.
        storage_options: For fsspec.
        index: The file that `feedline index` wrote, if it doesn't lie beside these.
        cache: Keeps what is downloaded, for later epochs.
        skip_damaged: Go on past a damaged file or row group, with a warning.
    """
    require("pyarrow.parquet", "parquet")
    if split_by not in (None, "rows", "row_groups"):
        raise ValueError(f'split_by must be "rows" or "row_groups", not {split_by!r}')
    budget = whole_number("shuffle_bytes", shuffle_bytes)
    kind = Parquet(budget, split_by, whole_number("max_row_group_bytes", max_row_group_bytes))
    request, how = Request.of(columns, fill, filters), Reading(cache, skip_damaged)
    catalog, found = _find(files, storage_options, index, skip_damaged)
    catalogue = Catalogue(kind, found, request)
    label, portable = label_of("parquet", catalogue.files), request.state_name("parquet")
    return Pipeline(
        _ParquetFiles(
            label,
            catalogue.current,
            portable=portable,
            budget=max(1, budget),
            groups=catalogue,
            catalog=catalog,
            how=how,
        )
    )


def _find(files: Locations, options: Options, index: Location | None, skip: bool) -> tuple[Catalog, list[TableFile]]:
    """The files, with what an index says of them. With `skip`, those that are damaged are left out."""
    shown: dict[str, list[str]] = {}

    def find(pattern: str, options: Options) -> list[File]:
        found = table_files(pattern, options)
        shown.update({each.file.path: each.shown for each in found})
        return [each.file for each in found]

    catalog = find_catalog("parquet", files, options, index, find)
    if (skip or catalog.is_complete) and any(damages := catalog.counted(count_rows, skip).damages):
        sound = [number for number, damage in enumerate(damages) if not damage]
        if not sound:
            raise nothing_in(catalog.files, "sound rows")
        catalog = Catalog([catalog.files[number] for number in sound], catalog.index, sound)
    return catalog, [TableFile(file, partitions_in(file.path), shown.get(file.path, [])) for file in catalog.files]


def count_rows(file: File) -> Entry:
    """Reads a file's footer, for its entry in an index. The entry has no name."""
    with reading(file, "footer") as reader:
        groups = list(map(reader.metadata.row_group, range(reader.metadata.num_row_groups)))
        schema = reader.schema_arrow
        exact = {field.name for field in schema if cannot_hold_null(field.type)}
        nulls = [field.name for field in schema if str(field.type) == "null"]
        for leaf, (name, *_) in enumerate(reader.reader.column_paths):
            if name in exact and any(_has_nulls(group.column(leaf)) for group in groups):
                nulls.append(name)
        return parquet_entry("", file.size or 0, [group.num_rows for group in groups], nulls)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ParquetFiles(IndexedFiles):
    groups: Catalogue
    catalog: Catalog
    how: Reading

    def table_for(self, context: Context) -> FileTable:
        groups, catalog, kind = self.groups, self.catalog, self.groups.kind
        assert isinstance(kind, Parquet)
        is_remote = any_remote(groups.files)
        dear = (is_remote or len(groups.files) > MOST_LOCAL_FILES) if context.dear is None else context.dear
        if not (dear or is_remote or self.how.skip_damaged):
            return super().table_for(context)
        # Filters and the members of a split depend on more than an index has.
        if dear and catalog.is_complete and groups.request.filters is None and not context.demand.split:
            files = catalog.refresh()
            index = catalog.counted(count_rows, self.how.skip_damaged)
            if index.counts.any():
                return FetchedGroups.of_index(groups, kind.spans, context, self.how, files, index)
        return FetchedGroups.of_footers(groups, kind.spans, context, self.how, dear)


@contextlib.contextmanager
def reading(file: File, place: str, metadata: Any = None, **options: Any) -> Iterator[Any]:
    """pyarrow's reader of the file. With the `metadata` of an earlier one, it needn't parse the footer again."""
    reader = require("pyarrow.parquet", "parquet").ParquetFile
    with opening(_with_footer(file), place, "Parquet") as opened:
        yield reader(opened, metadata=metadata, pre_buffer=False, page_checksum_verification=True, **options)


def _with_footer(file: File) -> File:
    """That of a remote file is fetched now, in one request."""
    return Fetched.of(file) if isinstance(file, RemoteFile) and file.size is not None else file


class _Address(NamedTuple):
    coded: list[str]  # the text columns that are stored as a dictionary, and are held as one
    size_in_format_1: int


class Parquet(GroupFormat):
    def __init__(self, budget: int, split_by: str | None, limit: int) -> None:
        self.budget, self.split_by, self.limit = budget, split_by, limit
        self._footers: dict[File, Any] = {}  # or a shuffled pass would parse one for each of its row groups
        self._footer_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Parquet, (self.budget, self.split_by, self.limit)

    def schema(self, file: File) -> Any:
        with reading(file, "footer") as reader:
            return reader.schema_arrow

    def groups(self, file: File, columns: list[str], partitions: dict[str, PartitionValue]) -> tuple[Any, list[Group]]:
        with reading(file, "footer") as reader:
            metadata, schema, wanted = reader.metadata, reader.schema_arrow, set(columns)
            paths = {leaf: path for leaf, path in enumerate(reader.reader.column_paths) if path[0] in wanted}
            stored = list(map(metadata.row_group, range(metadata.num_row_groups)))
            if not _counts_are_sound(metadata, stored):
                raise DataError(f"{file.name}, footer: it is corrupt, as its counts of rows don't add up")
            texts = {field.name for field in schema if is_text(field.type)}
            from_path = len(wanted & (partitions.keys() - schema.names))
            groups = []
            for number, group in enumerate(stored):
                chunks = [(path, group.column(leaf)) for leaf, path in paths.items()]
                coded = [path[0] for path, chunk in chunks if path[0] in texts and _is_coded(chunk)]
                size = sum(_size(chunk, group.num_rows, path[0] in coded, len(path) > 1) for path, chunk in chunks)
                old_size = sum(_size_in_format_1(chunk, group.num_rows) for _, chunk in chunks)
                address = _Address(coded, old_size + VALUE_BYTES * group.num_rows * from_path)
                gaps = tuple(path[0] for path, chunk in chunks if _has_nulls(chunk))
                groups.append(Group(file, number, group.num_rows, size, {}, gaps, address))
        for group in groups:
            if group.address.size_in_format_1 > self.limit:
                raise DataError(
                    f"{file.name}, row group {group.number}: its {group.address.size_in_format_1:,} bytes are over the "
                    f"limit of {self.limit:,}. Choose fewer columns, write smaller row groups, or raise "
                    "max_row_group_bytes."
                )
        return schema, groups

    def may_pass(self, groups: list[Group], schema: Any, filters: Filters) -> list[Group]:
        """By the least and greatest values in the footer, and by the file's partition.

        Those values leave NaN out. So Arrow is asked again for each way in which the tested floats could be NaN.
        """
        library, datasets = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
        floats = [field for field in map(schema.field, groups[0].tested) if _FLOATS.search(str(field.type))]
        if len(floats) > _MOST_FLOATS or any(str(field.type) not in ("float", "double") for field in floats):
            return groups
        known = [datasets.field(key) == value for key, value in groups[0].partitions.items() if value is not None]
        cases = [functools.reduce(operator.and_, known, datasets.scalar(True))]
        for field in floats:
            cases += [case & (datasets.field(field.name) == library.scalar(np.nan, field.type)) for case in cases]
        numbers = set()
        with opening(_with_footer(groups[0].file), "footer", "Parquet") as opened:
            for case in cases:
                fragment = datasets.ParquetFileFormat().make_fragment(opened, partition_expression=case)
                numbers |= {group.id for group in fragment.subset(filters.expression, schema).row_groups}
        return [group for group in groups if group.number in numbers]

    def read(self, group: Group, columns: list[str]) -> Any:
        file = group.file
        coded = [name for name in group.address.coded if name in columns]
        with reading(file, f"row group {group.number}", self._footers.get(file), read_dictionary=coded) as reader:
            self._keep_footer(file, reader.metadata)
            table = reader.read_row_group(group.number, columns, use_threads=False)
            table.validate(full=True)
            _check_old_timestamps(group, reader, table)
            return table

    def spans(self, group: Group, columns: list[str]) -> list[Span]:
        """Where the chunks of these columns lie."""
        with reading(group.file, "footer", self._footers.get(group.file)) as reader:
            self._keep_footer(group.file, reader.metadata)
            stored, wanted, spans = reader.metadata.row_group(group.number), set(columns), []
            for leaf, path in enumerate(reader.reader.column_paths):
                if path[0] in wanted:
                    chunk = stored.column(leaf)
                    start = chunk.data_page_offset
                    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                        start = chunk.dictionary_page_offset
                    spans.append((start, start + chunk.total_compressed_size))
            return spans

    def _keep_footer(self, file: File, footer: Any) -> None:
        if file not in self._footers:
            if self._footer_bytes > _FOOTER_BYTES:
                self._footers, self._footer_bytes = {}, 0
            # What is held of a fetched file is not to be kept alive with its footer.
            self._footers[replace(file, held=()) if isinstance(file, Fetched) else file] = footer
            self._footer_bytes += footer.serialized_size

    def table(self, groups: list[Group], request: Request) -> RowGroups:
        return _ParquetRows(self, groups, request)


class _ParquetRows(RowGroups):
    """Adds the windows that states of format 1 have, and that the members of a split follow from."""

    def __init__(self, kind: Parquet, groups: list[Group], request: Request) -> None:
        super().__init__(kind, groups, request)
        sizes = [group.address.size_in_format_1 for group in groups]

        def is_too_large(budget: int) -> bool:
            return request.filters is None and sum(sizes) > budget and max(2, budget // max(sizes)) < len(sizes)

        by_groups = kind.split_by == "row_groups" if kind.split_by else is_too_large(kind.budget)
        self._is_in_doubt = kind.split_by is None and by_groups != is_too_large(SHUFFLE_BYTES)
        if by_groups:
            windows = Windows(self.blocks.edges, max(2, kind.budget // max(sizes)))
            self.blocks = replace(self.blocks, format_1=windows)

    def check_splittable(self) -> None:
        if self._is_in_doubt:
            own, usual = ("row_groups", "rows") if self.blocks.format_1 else ("rows", "row_groups")
            raise ValueError(
                f"the members of a .split() of {self.files[0].name} must not depend on shuffle_bytes. Pass "
                f"split_by={own!r} to fl.parquet for those that feedline 0.3 chose with this shuffle_bytes, or "
                f"split_by={usual!r} for those that the default gives."
            )


def _is_coded(chunk: Any) -> bool:
    """Whether its values are only places in a dictionary. A writer turns to plain values once that grows too large."""
    return bool(chunk.has_dictionary_page) and _data_bytes(chunk) <= _INDEX_BYTES * chunk.num_values + 1024


def _data_bytes(chunk: Any) -> int:
    """As stored, without the dictionary."""
    return int(chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset))


def _size(chunk: Any, rows: int, is_coded: bool, is_nested: bool) -> int:
    """About how many bytes one column of a row group takes once it is decoded."""
    values, stored = max(chunk.num_values, rows), chunk.total_uncompressed_size
    offsets = VALUE_BYTES * rows * is_nested
    if is_coded:
        dictionary = max(0, stored - _data_bytes(chunk))
        return int(_INDEX_BYTES * values + stored + _OBJECT_BYTES * min(values, dictionary // 8))
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return int(offsets + stored + 4 * values)
    return int(offsets + _WIDTHS.get(chunk.physical_type, 8) * values)


def _size_in_format_1(chunk: Any, rows: int) -> int:
    return int(max(chunk.total_uncompressed_size, VALUE_BYTES * max(chunk.num_values, rows)))


def _has_nulls(chunk: Any) -> bool:
    return bool(chunk.is_stats_set and chunk.statistics.has_null_count and chunk.statistics.null_count)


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


def _check_old_timestamps(group: Group, reader: Any, table: Any) -> None:
    """pyarrow reads Spark's INT96 times as nanoseconds, and wraps those that don't fit: the year 9999 becomes 1816."""
    suspects = {field.name for field in table.schema if str(field.type).startswith("timestamp[ns")}
    if not suspects:
        return
    names = [leaf.path for leaf in reader.schema if leaf.physical_type == "INT96" and leaf.path in suspects]
    if not names:
        return
    place = f"row group {group.number}"
    with reading(group.file, place, reader.metadata, coerce_int96_timestamp_unit="s") as coarse_reader:
        coarse = coarse_reader.read_row_group(group.number, names, use_threads=False)
    for name in names:
        seconds = coarse.column(name).to_numpy()
        wrapped = seconds[(seconds < _NANOSECOND_RANGE[0]) | (seconds > _NANOSECOND_RANGE[1])]
        if len(wrapped):
            raise DataError(
                f"{group.file.name}, {place}: column {name!r} has the time {wrapped[0]}, which doesn't fit the "
                "nanoseconds that its type, INT96, counts. Choose the other columns with columns=[...], or write "
                "microseconds, as Spark does with spark.sql.parquet.outputTimestampType=TIMESTAMP_MICROS."
            )
