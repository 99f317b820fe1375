"""Files that Arrow decodes a group of rows at a time: what `fl.parquet` and `fl.arrow` have in common.

A `GroupFormat` lists the groups of a file and decodes one. The `Catalogue` keeps those lists from pass to pass, and
gives each pass a `RowGroups` table. That adds the partition columns to a decoded group, applies `filters` and `fill`,
and leaves the rest to the block reader (`block_table.py`).
"""

import abc
import bisect
import contextlib
import copy
import itertools
import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.data.columns import Column, Ragged, Struct
from feedline.errors import DataError, require
from feedline.plan.pipeline import Pipeline
from feedline.sources import nulls, untyped
from feedline.sources.arrow_columns import from_arrow
from feedline.sources.arrow_shapes import cannot_hold_null, has_dtype, is_list, without_views
from feedline.sources.block_table import BlockTable
from feedline.sources.files import File, LocalFile, Locations, Options, any_remote, as_of_now, each, nothing_in
from feedline.sources.filters import Filters
from feedline.sources.partitions import PartitionValue, TableFile, find_table_files, typed_partitions
from feedline.sources.records import indexed
from feedline.sources.rows import column_names

logger = logging.getLogger("feedline")

VALUE_BYTES = 8  # of a partition's value, or of a reference to a Python object

_LOOK_BYTES, _MOST_LOOKS = 64 << 20, 64  # of groups that are decoded before the first batch, to look for nulls
_MODEL_FILES = 8  # that are asked for the type of a column which has none in the first
_THRASHING = 100  # times that each group has been decoded, on average


@contextlib.contextmanager
def opening(file: File, place: str, format_name: str) -> Iterator[Any]:
    """The file as pyarrow reads it. What pyarrow raises on the way becomes a `DataError` that names the place."""
    library = require("pyarrow", "parquet")
    local = isinstance(file, LocalFile)
    with library.OSFile(file.path) if local else library.PythonFile(_Ranges(file), "r") as opened:
        try:
            yield opened
        except (library.ArrowException, OSError, UnicodeError, OverflowError) as error:
            if isinstance(error, (ConnectionError, TimeoutError, MemoryError)) or getattr(error, "errno", None):
                raise
            file.check_unchanged()
            raise DataError(f"{file.name}, {place}: it is truncated, corrupt or not {format_name} ({error})") from error
    if local:  # each read of a remote file has been checked
        file.check_unchanged()


class _Ranges:
    """A remote file for pyarrow, which asks for just the ranges that it needs."""

    closed = False

    def __init__(self, file: File) -> None:
        if file.size is None:
            raise DataError(f'the size of {file.name} is unknown. Put "simplecache::" before its URL to download it.')
        self._file, self._size, self._position = file, file.size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        start, size = self._position, max(0, min(size, self._size - self._position))
        self._position += size
        return self._file.read([start], [size])[0] if size else b""

    def close(self) -> None:
        self.closed = True


class Group(NamedTuple):
    """Rows that are decoded together. It is plain data, as no object of pyarrow's is sent to a worker."""

    file: File
    number: int
    rows: int
    size: int  # about, of the wanted columns once decoded
    partitions: dict[str, PartitionValue]  # the columns that the file's path gives
    nulls: tuple[str, ...] = ()  # the wanted columns that are known to have some
    address: Any = None  # whatever else its format needs to decode it
    kept: int = -1  # how many rows pass the filters, once the catalogue has counted them
    tested: Sequence[str] = ()  # the columns that the filters read
    doubts: tuple[str, ...] = ()  # the wanted lists that may have nulls. Parquet counts an empty list as one.
    model: bytes = b""  # the table's types, if its file lacks some: see `untyped.py`


@dataclass(frozen=True)
class Request:
    """The user's arguments that decide the samples."""

    columns: list[str] | None
    fill: nulls.Fill
    filters: Filters | None

    @classmethod
    def of(cls, columns: Sequence[str] | None, fill: nulls.Fill, filters: Any) -> Self:
        return cls(column_names(columns), nulls.checked_fill(fill), None if filters is None else Filters(filters))

    def state_name(self, source: str) -> str:
        return source if self.filters is None else f"{source}(filters={self.filters.text})"


class GroupFormat(abc.ABC):
    """It travels to the workers."""

    @abc.abstractmethod
    def schema(self, file: File) -> Any:
        """As Arrow's."""

    @abc.abstractmethod
    def groups(self, file: File, columns: list[str], partitions: dict[str, PartitionValue]) -> tuple[Any, list[Group]]:
        """The file's schema and its groups, with the sizes of those of `columns` that it stores."""

    @abc.abstractmethod
    def read(self, group: Group, columns: list[str]) -> Any:
        """An Arrow table of these columns, whose values have been checked."""

    def may_pass(self, groups: list[Group], schema: Any, filters: Filters) -> list[Group]:
        """Without those groups of one file that are known to have no row which passes."""
        return groups

    def table(self, groups: list[Group], request: Request) -> "RowGroups":
        return RowGroups(self, groups, request)


def table_source(
    name: str,
    kind: GroupFormat,
    files: Locations,
    columns: Sequence[str] | None,
    fill: nulls.Fill,
    filters: Any,
    shuffle_bytes: int,
    options: Options,
) -> Pipeline:
    """The pipeline for the arguments of `fl.arrow`."""
    request = Request.of(columns, fill, filters)
    catalogue = Catalogue(kind, find_table_files(files, options), request)
    return indexed(name, catalogue.files, catalogue.current, max(1, shuffle_bytes), request.state_name(name))


class Catalogue:
    """Keeps the files' groups from pass to pass, for as long as each file stays the same."""

    def __init__(self, kind: GroupFormat, found: list[TableFile], request: Request) -> None:
        self.kind, self.files, self.wants_all = kind, [entry.file for entry in found], request.columns is None
        self._partitions = {file.path: each for file, each in zip(self.files, typed_partitions(found)) if each}
        columns = request.columns
        if columns is None:
            stored: list[str] = kind.schema(self.files[0]).names
            shown = dict.fromkeys(key for entry in found for key in entry.shown)
            columns = stored + [key for key in shown if key not in stored]
        if isinstance(request.fill, Mapping) and (unknown := request.fill.keys() - columns):
            raise ValueError(f"fill names {sorted(unknown, key=str)}, but the columns are {columns}")
        self.columns, self.request = columns, replace(request, columns=columns)
        schema, groups = kind.groups(self.files[0], columns, self._partitions.get(self.files[0].path, {}))
        self._model = self._find_model(without_views(schema))
        self.first_groups = self._prepared(self.files[0], schema, groups)
        self._groups = {self.files[0]: self.first_groups}
        self._last: tuple[list[File], RowGroups] | None = None

    def _find_model(self, first: Any) -> bytes:
        """From the first file's schema, the paths of all files, and if need be the schemas of a few more."""
        library, schemas = require("pyarrow", "parquet"), [first]
        if any(untyped.is_untyped(field.type) for field in first if field.name in self.columns):
            others = self.files[: 0 : -max(1, len(self.files) // _MODEL_FILES)][:_MODEL_FILES]
            schemas += map(without_views, each(self.kind.schema, others, any_remote(others)))
        values: dict[str, PartitionValue] = {}
        for from_path in self._partitions.values():
            values = from_path | {key: value for key, value in values.items() if value is not None}
        for key, value in values.items():
            if key not in first.names:
                schemas[0] = schemas[0].append(library.field(key, _repeated(value, 1).type))
        return untyped.model_of(schemas, self.request.fill)

    def columns_that_refuse_nulls(self) -> set[str]:
        """The wanted columns of integers or flags that `fill` leaves as they are."""
        fields = (field for field in untyped.parsed(self._model) if cannot_hold_null(field.type))
        return {field.name for field in fields if nulls.fill_for(self.request.fill, field) is None} & {*self.columns}

    def current(self) -> "RowGroups":
        """The table of the files as they are now."""
        files, known = as_of_now(self.files), self._groups
        if self._last is None or self._last[0] != files:
            found = each(
                lambda file: known[file] if file in known else self.read_groups(file), files, any_remote(files)
            )
            self._groups = dict(zip(files, found))
            if not any(found):
                raise nothing_in(files, "rows that pass the filters" if self.request.filters else "rows")
            self._last = files, self.kind.table(list(itertools.chain.from_iterable(found)), self.request)
        return self._last[1]

    def without_files(self) -> Self:
        """A small copy for the workers, which can only `read_groups`."""
        twin = copy.copy(self)
        twin.files, twin._groups, twin._last = [], {}, None
        return twin

    def labels_of(self, file: File) -> dict[str, PartitionValue]:
        """The wanted columns that its path gives, if it stores the same ones as the first file."""
        unstored = self.first_groups[0].partitions if self.first_groups else self.columns
        from_path = self._partitions.get(file.path, {})
        return {key: value for key, value in from_path.items() if key in unstored and key in self.columns}

    def read_groups(self, file: File) -> list[Group]:
        """Those that have rows."""
        return self._prepared(file, *self.kind.groups(file, self.columns, self._partitions.get(file.path, {})))

    def _prepared(self, file: File, schema: Any, groups: list[Group]) -> list[Group]:
        from_path, schema = self._partitions.get(file.path, {}), without_views(schema)
        # Some writers also keep a partition column in the file, with its own type.
        partitions = {key: value for key, value in from_path.items() if key not in schema.names}
        self._check_columns(file, schema.names, list(partitions))
        wanted = len(partitions.keys() & self.columns)
        groups = [
            group._replace(partitions=partitions, size=group.size + VALUE_BYTES * group.rows * wanted, kept=group.rows)
            for group in groups
            if group.rows
        ]
        for key, value in partitions.items():
            schema = schema.append(require("pyarrow", "parquet").field(key, _repeated(value, 1).type))
        if any(map(untyped.is_untyped, schema.types)):
            blank = [field.name for field in schema if str(field.type) == "null" and field.name in self.columns]
            groups = [
                group._replace(model=self._model, nulls=tuple(dict.fromkeys([*group.nulls, *blank])))
                for group in groups
            ]
            schema = untyped.typed_schema(schema, self._model)
        if self.request.filters is not None and groups:
            groups = self._filtered(groups, schema, self.request.filters)
        return self._with_gaps(groups, schema)

    def _check_columns(self, file: File, stored: list[str], partitions: list[str]) -> None:
        counts = Counter(stored + partitions)
        has_more = self.wants_all and not set(stored) <= set(self.columns)
        if has_more or any(counts[name] != 1 for name in self.columns):
            raise DataError(
                f"{file.name} has the columns {stored + partitions}, not one each of {self.columns}. "
                "Choose some that every file has with columns=[...]."
            )

    def _filtered(self, groups: list[Group], schema: Any, filters: Filters) -> list[Group]:
        """Counts the rows that pass, so that a position is still a number. It decodes few columns of few groups."""
        tested, counted = filters.columns_in(schema), []
        for group in self.kind.may_pass([group._replace(tested=tested) for group in groups], schema, filters):
            table = _read(self.kind, group, tested)
            if kept := len(filters.rows(table, tested, group.rows)):
                counted.append(group._replace(kept=kept, size=group.size * kept // group.rows))
        return counted

    def _with_gaps(self, groups: list[Group], schema: Any) -> list[Group]:
        """Keeps only the nulls that stay None among numbers. A fill that doesn't suit its column is refused now."""
        library, gaps, doubts = require("pyarrow", "parquet"), set(), set()
        for name in {name for group in groups for name in group.nulls}:
            field = schema.field(name)
            value = nulls.fill_for(self.request.fill, field)
            if is_list(field.type):
                if value is None and has_dtype(field.type.value_type):
                    doubts.add(name)
            elif library.types.is_nested(field.type):
                continue  # its nulls may lie in any of its fields
            elif value is not None:
                nulls.filled(library.chunked_array([library.nulls(1, field.type)]), value, name)
            elif cannot_hold_null(field.type):
                gaps.add(name)
        return [
            group._replace(
                nulls=tuple(filter(gaps.__contains__, group.nulls)),
                doubts=tuple(filter(doubts.__contains__, group.nulls)),
            )
            for group in groups
        ]


def _read(kind: GroupFormat, group: Group, columns: Sequence[str]) -> dict[Any, Any]:
    """A chunked array for each name, whether the file stores it or its path gives it. Under `None` is their schema."""
    library = require("pyarrow", "parquet")
    fields, arrays = [], []
    if stored := [name for name in columns if name not in group.partitions]:
        table = kind.read(group, stored)
        if table.num_rows != group.rows:
            raise DataError(f"{_place(group)}: it is corrupt, with {table.num_rows} rows of {group.rows}")
        if (schema := without_views(table.schema)) != table.schema:
            table = table.cast(schema)
        fields, arrays = list(schema), table.columns
    for name in filter(group.partitions.__contains__, columns):
        arrays.append(_repeated(group.partitions[name], group.rows))
        fields.append(library.field(name, arrays[-1].type))
    schema = library.schema(fields)
    if group.model:
        schema = untyped.typed_schema(schema, group.model)
        arrays = list(map(untyped.typed_column, arrays, schema.types))
    return {None: schema, **dict(zip(schema.names, arrays))}


def _repeated(value: PartitionValue, count: int) -> Any:
    library = require("pyarrow", "parquet")
    return library.chunked_array([library.repeat(value, count)])


def _place(group: Group) -> str:
    return f"{group.file.name}, row group {group.number}"


def decode_group(kind: GroupFormat, group: Group, request: Request) -> Struct:
    """The rows that pass the filters, with their nulls filled."""
    names, rows = request.columns or [], None
    arrays = _read(kind, group, list(dict.fromkeys([*names, *group.tested])))
    if request.filters is not None and group.kept < group.rows:
        rows = request.filters.rows(arrays, group.tested, group.rows)
    return Struct([_column(group, arrays, name, rows, request.fill) for name in names], names)


def _column(group: Group, arrays: dict[Any, Any], name: str, rows: Any, fill: nulls.Fill) -> Column:
    if (value := group.partitions.get(name)) is not None:
        return np.full(group.kept, value, np.int64 if isinstance(value, int) else object)
    array, field = arrays.pop(name), arrays[None].field(name)
    if rows is not None:
        array = array.take(rows)
    if fill is not None and (value := nulls.fill_for(fill, field)) is not None:
        array = nulls.filled(array, value, name)
    return from_arrow(array, field, f"{_place(group)}: column {name!r}")


def _are_numbers(column: Column) -> bool:
    return type(column) is Ragged or (isinstance(column, np.ndarray) and not column.dtype.hasobject)


def _refuse_nulls(group: Group, names: Sequence[str]) -> None:
    """Raises for the first of these columns, if there is one."""
    if names:
        raise DataError(
            f"{_place(group)}: column {names[0]!r} has nulls, which a batch of its type can't hold. "
            f"Pass fill={{{names[0]!r}: 0}} or another value, leave those rows out with filters=, "
            "or replace None in a .map() before .batch()."
        )


class RowGroups(BlockTable):
    """The rows of some groups, none of which is empty."""

    def __init__(self, kind: GroupFormat, groups: list[Group], request: Request) -> None:
        super().__init__([group.kept for group in groups], [group.size for group in groups])
        self.kind, self.groups, self.request, self.names = kind, groups, request, request.columns or []
        self.files = list(dict.fromkeys(group.file for group in groups))
        # With no function of the user's either, this keeps the work on threads, which share what is decoded.
        self.runs_user_code = any_remote(self.files)
        self._decodes = 0
        self._looks: dict[Hashable, tuple[str, ...]] = {}  # what `_nulls_in` found, for later passes

    def key_values(self) -> list[object]:
        files = [(group.file.path, group.file.size, group.file.version, group.number) for group in self.groups]
        return [files, self.names, self.request.fill, self.request.filters]

    def labels(self) -> list[Any]:
        shown = ({key: value for key, value in group.partitions.items() if key in self.names} for group in self.groups)
        return list(filter(None, shown))

    def file_of(self, number: int) -> File:
        return self.groups[number].file

    def check_batchable(self, start: int, stop: int) -> None:
        if self.is_batched:
            self.check_nulls(start, stop)

    def check_nulls(self, start: int, stop: int) -> None:
        """Names a null in these rows.

        Where a footer tells of one, but not all of the group's rows are read, it looks at that column. It looks at
        only the first few such groups of remote files, and at the first few local ones whose lists may only be empty.
        """
        edges, room = self.blocks.edges.tolist(), _LOOK_BYTES
        for number in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            group = self.groups[number]
            low, high = max(0, start - edges[number]), min(group.kept, stop - edges[number])
            if high - low == group.rows:
                _refuse_nulls(group, group.nulls)
            is_local = isinstance(group.file, LocalFile)
            if room <= 0 and not is_local:
                continue
            if room <= 0 or not is_local:
                group = group._replace(doubts=())
            if group.doubts or (group.nulls and not is_local):
                room -= max(group.size, _LOOK_BYTES // _MOST_LOOKS)
            if group.nulls or group.doubts:
                look = number, low, high, group.doubts
                if look not in self._looks:
                    self._looks[look] = self._nulls_in(group, slice(low, high))
                _refuse_nulls(group, self._looks[look])

    def _nulls_in(self, group: Group, rows: slice) -> tuple[str, ...]:
        """Such a row is None, or a list where the others are arrays."""
        names = [*group.nulls, *group.doubts]
        try:
            table = decode_group(self.kind, group, replace(self.request, columns=names))
        except DataError:  # its rows will say so, and may be skipped
            return ()
        parts = (field[rows] for field in table.fields)
        return tuple(
            name
            for name, part in zip(names, parts)
            if not _are_numbers(part) and not {type(None), list}.isdisjoint(map(type, part))
        )

    def decode_block(self, number: int) -> Column:
        self._note_decode(self.groups[number])
        return decode_group(self.kind, self.groups[number], self.request)

    def _note_decode(self, group: Group) -> None:
        self._decodes += 1
        if self._decodes == _THRASHING * len(self.groups):
            logger.warning(
                "each row group of %s has been decoded many times over. Unless it is repeated that often, "
                "put .shuffle() right after the source, or raise shuffle_bytes.",
                group.file.name,
            )
