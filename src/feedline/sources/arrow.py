"""`fl.arrow`: Arrow's IPC files, in the stream form that `datasets` saves and in the file form, also called Feather.

Neither has a list of its batches' lengths, so a first walk over the file finds them. Neighbouring batches then make
one group. A group of a stream is a range of its bytes, which pyarrow reads behind the stream's schema and dictionaries.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from feedline.arguments import whole_number
from feedline.errors import require
from feedline.order.blocks import SHUFFLE_BYTES
from feedline.plan.pipeline import Pipeline
from feedline.sources.arrow_shapes import is_list
from feedline.sources.files import File, LocalFile, Locations, Options
from feedline.sources.nulls import Fill
from feedline.sources.partitions import PartitionValue
from feedline.sources.row_groups import Group, GroupFormat, opening, table_source

_MAGIC = b"ARROW1"  # how the file form begins
_GROUP_BYTES = 4 << 20  # of all its columns. This decides the order of a shuffle, so it must not change.

Span = tuple[int, int]


def arrow(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    fill: Fill = None,
    filters: Any = None,
    shuffle_bytes: int = SHUFFLE_BYTES,
    storage_options: Options = None,
) -> Pipeline:
    """Each row of Arrow IPC or Feather files, as a dict with the same values as `fl.parquet` gives.

    A first walk over each file finds its batches, which reads all of a remote or compressed file.

    Args:
        files: A path, a glob, a URL, a list of these, or a folder, such as one that `Dataset.save_to_disk` wrote.
        columns: Those to read, in place of all.
        fill: What replaces nulls: a dict with a value for some columns, or one value for all columns of its kind.
        filters: The rows to keep, as pyarrow takes them: `[("year", ">=", 2020)]`, or an expression.
        shuffle_bytes: How much decoded data a process holds. A shuffle mixes that much at a time.
        storage_options: For fsspec.
    """
    require("pyarrow", "parquet")
    budget = whole_number("shuffle_bytes", shuffle_bytes)
    return table_source("arrow", Ipc(), files, columns, fill, filters, budget, storage_options)


class _Address(NamedTuple):
    span: Span  # in a stream its bytes, and in a file the numbers of its batches
    before: tuple[Span, ...] | None  # in a stream: the schema, and the earlier batches that brought dictionaries


class Ipc(GroupFormat):
    def schema(self, file: File) -> Any:
        with opening(file, "schema", "Arrow") as opened:
            return _reader(opened).schema

    def groups(self, file: File, columns: list[str], partitions: dict[str, PartitionValue]) -> tuple[Any, list[Group]]:
        with opening(file, "list of batches", "Arrow") as opened, _mapped(file, opened) as source:
            reader = _reader(source)
            places = {name: place for place, name in enumerate(reader.schema.names) if name in columns}
            batches = _file_batches(reader) if hasattr(reader, "get_batch") else _stream_batches(reader, source)
            return reader.schema, list(_grouped(file, batches, places))

    def read(self, group: Group, columns: list[str]) -> Any:
        library, (span, before) = require("pyarrow", "parquet"), group.address
        with opening(group.file, f"row group {group.number}", "Arrow") as opened:
            if before is None:
                reader = _reader(opened)
                batches = list(map(reader.get_batch, range(*span)))
            else:
                spans = [*before, span]
                parts = group.file.read([start for start, _ in spans], [stop - start for start, stop in spans])
                batches = list(_reader(library.BufferReader(b"".join(parts))))[len(before) - 1 :]
            whole = library.Table.from_batches(batches)
            table = whole.select(columns)
            table.validate(full=True)
            if table.num_columns < whole.num_columns:  # a view would keep the other columns in memory
                table = library.table([library.concat_arrays(each.chunks) for each in table.columns], table.schema)
            return table


def _reader(source: Any) -> Any:
    ipc = require("pyarrow.ipc", "parquet")
    is_file_form = source.read(len(_MAGIC)) == _MAGIC
    source.seek(0)
    return (ipc.open_file if is_file_form else ipc.open_stream)(source, options=ipc.IpcReadOptions(use_threads=False))


def _mapped(file: File, opened: Any) -> contextlib.AbstractContextManager[Any]:
    """A walk over a mapped file reads only the heads of its batches, unless they are compressed."""
    if not isinstance(file, LocalFile):
        return contextlib.nullcontext(opened)
    mapped: contextlib.AbstractContextManager[Any] = require("pyarrow", "parquet").memory_map(file.path)
    return mapped


def _file_batches(reader: Any) -> Iterator[tuple[Any, _Address]]:
    for number in range(reader.num_record_batches):
        yield reader.get_batch(number), _Address((number, number + 1), None)


def _stream_batches(reader: Any, source: Any) -> Iterator[tuple[Any, _Address]]:
    start, seen, at_first = source.tell(), 0, 0
    before: tuple[Span, ...] = ((0, start),)
    for batch in reader:
        span, stats = (start, source.tell()), reader.stats
        yield batch, _Address(span, before)
        if brought := stats.num_dictionary_batches - seen:
            at_first = at_first or brought
            replaces_all = brought == at_first and not stats.num_dictionary_deltas
            before = (before[0], span) if replaces_all else (*before, span)
        start, seen = span[1], stats.num_dictionary_batches


def _grouped(file: File, batches: Iterable[tuple[Any, _Address]], places: dict[str, int]) -> Iterator[Group]:
    """`places` are those of the wanted columns."""
    group, number, stored = None, 0, 0
    for batch, address in batches:
        if group is None:
            group, stored = Group(file, number, 0, 0, {}, (), address), 0
        arrays = {name: batch.column(place) for name, place in places.items()}
        group = group._replace(
            rows=group.rows + batch.num_rows,
            size=group.size + sum(array.get_total_buffer_size() for array in arrays.values()),
            nulls=tuple(name for name, array in arrays.items() if name in group.nulls or _has_nulls(array)),
            address=group.address._replace(span=(group.address.span[0], address.span[1])),
        )
        if (stored := stored + batch.get_total_buffer_size()) >= _GROUP_BYTES:
            yield group
            group, number = None, number + 1
    if group is not None:
        yield group


def _has_nulls(array: Any) -> bool:
    return bool(array.null_count or (is_list(array.type) and array.values.null_count))
