"""Shuffled tables to batches, beside pyarrow, pandas, Polars, Hugging Face `datasets` and Ray Data.

The peers shuffle only within a row group, a chunk, a buffer or a file. feedline mixes more at a time, and decodes data
that fits in its `shuffle_bytes` only once. The files are in the page cache. "10x" lists the same files ten times.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Epochs, Target, Workload, grid
from benchmarks.support.ours import feedline
from benchmarks.support.storage import FOLDER, kept

FILES = 5

Columns = Callable[[np.random.Generator, int], dict[str, Any]]


def numbers(rng: np.random.Generator, rows: int, count: int) -> dict[str, Any]:
    """As in a log of clicks: a third are measurements, and the rest are the ids of categories."""
    dense = {f"x{place}": np.log1p(rng.geometric(0.01, rows)).astype(np.float32) for place in range(count // 3)}
    sparse = {f"c{place}": rng.integers(0, 10_000, rows, dtype=np.int32) for place in range(count - len(dense))}
    return dense | sparse


def mixed(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """Of 39 columns, 8 have nulls, 3 are strings and 2 are lists of up to 16 ids."""
    import pyarrow as pa

    columns = numbers(rng, rows, 34)
    for name in list(columns)[7:15]:
        columns[name] = pa.array(columns[name], mask=rng.random(rows) < 0.05)
    words = pa.array([f"word{number}" for number in range(5000)])
    columns |= {f"s{place}": words.take(rng.integers(0, len(words), rows)) for place in range(3)}
    for place in range(2):
        offsets = np.concatenate([[0], rng.integers(0, 17, rows).cumsum()]).astype(np.int32)
        columns[f"l{place}"] = pa.ListArray.from_arrays(offsets, rng.integers(1, 50_000, offsets[-1], dtype=np.int32))
    return columns


def readings(rng: np.random.Generator, rows: int, count: int) -> dict[str, Any]:
    decimals = {f"x{place}": rng.normal(size=rows).round(3) for place in range(count // 2)}
    return decimals | {f"c{place}": rng.integers(0, 1000, rows) for place in range(count - len(decimals))}


@dataclass(frozen=True)
class Table:
    """Files whose rows have an `id` besides `columns`."""

    name: str
    kind: str
    columns: Columns
    rows: int
    batch_size: int
    group_rows: int = 100_000
    times: int = 1
    paths: Sequence[str] = ()

    def __len__(self) -> int:
        return self.rows * self.times

    def written(self) -> "Table":
        parts = enumerate(np.array_split(np.arange(self.rows, dtype=np.int32), FILES))
        paths = [kept(f"tables/{self.name}-{self.rows}-{n}.{self.kind}", partial(self._write, ids)) for n, ids in parts]
        return replace(self, paths=paths * self.times)

    def _write(self, ids: np.ndarray, path: str) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        table = pyarrow.table({"id": ids, **self.columns(np.random.default_rng(ids[0]), len(ids))})
        if self.kind == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=self.group_rows)
        else:
            pyarrow.csv.write_csv(table, path)


def pipeline(fl: Any, table: Table) -> Any:
    if table.name == "mixed":
        return fl.parquet(table.paths, fill=0).shuffle().batch(table.batch_size, pad=0)
    return getattr(fl, table.kind)(table.paths).shuffle().batch(table.batch_size)


def cut(columns: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    for start in range(0, len(columns["id"]), size):
        yield {name: column[start : start + size] for name, column in columns.items()}


def as_numpy(column: Any) -> Any:
    """With nulls filled, strings as a list, and lists padded to the longest."""
    import pyarrow as pa

    column = column.combine_chunks() if column.num_chunks > 1 else column.chunk(0)
    if pa.types.is_string(column.type):
        return column.to_numpy(zero_copy_only=False).tolist()
    if not pa.types.is_list(column.type):
        return (column.fill_null(0) if column.null_count else column).to_numpy()
    lengths, values = np.diff(column.offsets), column.flatten().to_numpy()
    padded = np.zeros((len(lengths), lengths.max()), values.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def with_pyarrow(table: Table, *, threads: bool) -> Epochs:
    """Row groups in a random order, each shuffled within itself. Batches are views."""
    import pyarrow.parquet as pq

    rng, files = np.random.default_rng(0), list(map(pq.ParquetFile, table.paths))
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]

    def batches() -> Iterator[dict[str, Any]]:
        for place in rng.permutation(len(groups)):
            file, number = groups[place]
            rows = file.read_row_group(number, use_threads=threads)
            rows = rows.take(rng.permutation(len(rows)))
            yield from cut(dict(zip(rows.column_names, map(as_numpy, rows.columns))), table.batch_size)

    return Epochs(batches)


def shuffled_frame(frame: Any, size: int) -> Iterator[dict[str, Any]]:
    return cut({name: column.to_numpy() for name, column in frame.sample(frac=1).items()}, size)


def with_pandas(table: Table, *, chunk: int) -> Epochs:
    """In chunks of so many batches, each shuffled within itself."""
    import pandas as pd

    def batches() -> Iterator[dict[str, Any]]:
        for path in table.paths:
            for frame in pd.read_csv(path, chunksize=chunk * table.batch_size):
                yield from shuffled_frame(frame, table.batch_size)

    return Epochs(batches)


def with_pandas_in_memory(table: Table) -> Epochs:
    """It reads the files once and keeps them, as feedline does with a table that fits in `shuffle_bytes`."""
    import pandas as pd

    frame = pd.concat([pd.read_csv(path, engine="pyarrow") for path in table.paths], ignore_index=True)
    return Epochs(lambda: shuffled_frame(frame, table.batch_size))


def with_polars(table: Table) -> Epochs:
    """A file at a time, each shuffled within itself."""
    import polars

    def batches() -> Iterator[dict[str, Any]]:
        for path in table.paths:
            frame = getattr(polars, f"read_{table.kind}")(path).sample(fraction=1, shuffle=True)
            yield from cut({column.name: column.to_numpy() for column in frame}, table.batch_size)

    return Epochs(batches)


def with_datasets(table: Table) -> Epochs:
    """Streaming. Shuffling its own copy of the files is 40 times slower."""
    import datasets

    rows = datasets.load_dataset("parquet", data_files=table.paths, streaming=True, cache_dir=FOLDER / "datasets")
    rows = rows["train"].with_format("arrow")

    def batches() -> Iterator[dict[str, Any]]:
        for batch in rows.shuffle(buffer_size=10_000).iter(table.batch_size):
            yield dict(zip(batch.column_names, map(as_numpy, batch.columns)))

    return Epochs(batches)


def with_ray(table: Table, *, buffer: int) -> Epochs:
    import ray.data

    ray.init(num_cpus=CORES, include_dashboard=False, ignore_reinit_error=True, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    rows = ray.data.read_parquet(table.paths, shuffle="files")
    return Epochs(lambda: rows.iter_batches(batch_size=table.batch_size, local_shuffle_buffer_size=buffer))


def check(table: Table, batches: list[dict[str, Any]]) -> None:
    """Some rows of the first batch are the file's, as Python reads them from pyarrow."""
    import pyarrow.dataset

    batch, wanted = batches[0], batches[0]["id"][:8].tolist()
    files = pyarrow.dataset.dataset(table.paths[:FILES], format=table.kind)
    for row in files.to_table(filter=pyarrow.dataset.field("id").isin(wanted)).to_pylist():
        for name, written in row.items():
            given = batch[name][wanted.index(row["id"])]
            if isinstance(written, list):
                given = given[given != 0].tolist()
            assert given == (0 if written is None else written), f"{name} of row {row['id']} is {given}, not {written}"


def peer(name: str, module: str, build: Callable[..., Any], best: dict[str, Any], **search: list[Any]) -> Contender:
    return Contender(name, build, imports=["pyarrow", module], best=[best], search=grid(**search) if search else ())


PYARROW = peer("pyarrow", "pyarrow.parquet", with_pyarrow, {"threads": True}, threads=[True, False])
PANDAS = peer("pandas", "pandas", with_pandas, {"chunk": 100}, chunk=[10, 100, 200])
IN_MEMORY = peer("pandas in memory", "pandas", with_pandas_in_memory, {})
POLARS = peer("Polars", "polars", with_polars, {})
DATASETS = peer("datasets", "datasets", with_datasets, {})
RAY = peer("Ray Data", "ray.data", with_ray, {"buffer": 100_000}, buffer=[20_000, 100_000])

NUMERIC = Table("numeric", "parquet", partial(numbers, count=39), 3_000_000, 8192)
MIXED = Table("mixed", "parquet", mixed, 3_000_000, 8192)
CSV = Table("readings", "csv", partial(readings, count=12), 1_000_000, 1024)
NARROW = Table("narrow", "parquet", partial(numbers, count=2), 10_000_000, 8192)
WIDE = Table("wide", "parquet", partial(numbers, count=399), 300_000, 1024, group_rows=10_000)


def workload(
    name: str, title: str, table: Table, *targets: tuple[Contender, float], also: Sequence[Contender] = ()
) -> Workload:
    return Workload(
        name,
        f"{title}, {len(table):,} rows, batch {table.batch_size:,}",
        table.written,
        [feedline(pipeline), *(contender for contender, _ in targets), *also],
        [Target(ratio, over=contender.name) for contender, ratio in targets],
        ids=itemgetter("id"),
        expected=lambda table: np.tile(np.arange(table.rows), table.times),
        check=check,
        first_epoch_counts=IN_MEMORY in also,
        unit="rows",
    )


WORKLOADS = [
    workload("parquet", "Parquet, 40 numeric columns", NUMERIC, (PYARROW, 1), (DATASETS, 3), (RAY, 3), also=[POLARS]),
    workload("parquet-mixed", "Parquet with nulls, strings and padded lists", MIXED, (PYARROW, 1)),
    workload("csv", "CSV, 13 columns", CSV, (PANDAS, 2), also=[IN_MEMORY, POLARS]),
    workload("parquet-10x", "Parquet, 40 numeric columns", replace(NUMERIC, times=10), (PYARROW, 1)),
    workload("csv-10x", "CSV, 13 columns", replace(CSV, times=10), (PANDAS, 2), also=[POLARS]),
    workload("parquet-narrow", "Parquet, 3 columns", NARROW, (PYARROW, 1)),
    workload("parquet-wide", "Parquet, 400 columns", WIDE, (PYARROW, 1)),
]
