"""Shuffled tables to batches, beside pyarrow, pandas, Polars, Hugging Face `datasets` and Ray Data.

The peers shuffle only within a row group, a chunk or a buffer. feedline
mixes 256 MiB at a time, and decodes data that fits in that only once. The files are in the page cache. "Ten times the
size" lists the same files ten times.
"""

import itertools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Epochs, Target, Workload, grid
from benchmarks.support.ours import feedline

FOLDER = Path(tempfile.gettempdir(), "feedline-benchmark-tables")  # kept, as every contender's process needs the files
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


def texts(rng: np.random.Generator, rows: int, size: int) -> dict[str, Any]:
    letters = rng.integers(ord("a"), ord("z") + 1, rows * size, dtype=np.uint8).tobytes().decode()
    return {"text": [letters[start : start + size] for start in range(0, len(letters), size)]}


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

    @property
    def paths(self) -> list[str]:
        return [str(FOLDER / f"{self.name}-{self.rows}-{number}.{self.kind}") for number in range(FILES)] * self.times

    def __len__(self) -> int:
        return self.rows * self.times

    def written(self) -> "Table":
        FOLDER.mkdir(exist_ok=True)
        for path, ids in zip(self.paths, np.array_split(np.arange(self.rows, dtype=np.int32), FILES)):
            if not os.path.exists(path):
                unfinished = f"{path}.{os.getpid()}"
                self._write(unfinished, {"id": ids, **self.columns(np.random.default_rng(ids[0]), len(ids))})
                os.replace(unfinished, path)
        return self

    def _write(self, path: str, columns: dict[str, Any]) -> None:
        import pyarrow.csv
        import pyarrow.parquet

        table = pyarrow.table(columns)
        if self.kind == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=self.group_rows)
        elif self.kind == "csv":
            pyarrow.csv.write_csv(table, path)
        elif self.kind == "jsonl":
            Path(path).write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=1000)  # as `datasets` does


def pipeline(fl: Any, table: Table) -> Any:
    if table.name == "mixed":
        return fl.parquet(table.paths, fill=0).shuffle().batch(table.batch_size, pad=0)
    columns = ["id", *table.columns(np.random.default_rng(0), 1)] if table.kind == "jsonl" else None
    return getattr(fl, table.kind)(table.paths, columns).shuffle().batch(table.batch_size)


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


def with_pandas(table: Table, *, chunk: int | None) -> Epochs:
    """In chunks of so many batches, or with None, a file at a time through pyarrow. Each is shuffled within itself."""
    import pandas as pd

    def frames(path: str) -> Any:
        if chunk is None:
            return [pd.read_csv(path, engine="pyarrow")]
        return pd.read_csv(path, chunksize=chunk * table.batch_size)

    def batches() -> Iterator[dict[str, Any]]:
        for frame in itertools.chain.from_iterable(map(frames, table.paths)):
            shuffled = frame.sample(frac=1).items()
            columns = {name: each.tolist() if name == "text" else each.to_numpy() for name, each in shuffled}
            yield from cut(columns, table.batch_size)

    return Epochs(batches)


def with_pandas_in_memory(table: Table) -> Epochs:
    """It reads the files once and keeps them, as feedline does with a table that fits in `shuffle_bytes`."""
    import pandas as pd

    frame = pd.concat([pd.read_csv(path, engine="pyarrow") for path in table.paths], ignore_index=True)
    return Epochs(lambda: cut({name: each.to_numpy() for name, each in frame.sample(frac=1).items()}, table.batch_size))


def with_polars(table: Table) -> Epochs:
    """A file at a time, each shuffled within itself."""
    import polars

    def batches() -> Iterator[dict[str, Any]]:
        for path in table.paths:
            frame = getattr(polars, f"read_{table.kind}")(path).sample(fraction=1, shuffle=True)
            yield from cut({column.name: column.to_numpy() for column in frame}, table.batch_size)

    return Epochs(batches)


def with_datasets(table: Table, *, streaming: bool) -> Epochs:
    """Without `streaming` it first copies the files into Arrow files of its own, which is not timed."""
    import datasets

    datasets.disable_progress_bars()
    builder = "json" if table.kind == "jsonl" else table.kind
    cache = str(FOLDER / "datasets")
    rows = datasets.load_dataset(builder, data_files=table.paths, split="train", streaming=streaming, cache_dir=cache)
    rows, options = rows.with_format("arrow"), {"buffer_size": 10_000} if streaming else {"keep_in_memory": True}

    def batches() -> Iterator[dict[str, Any]]:
        for batch in rows.shuffle(**options).iter(table.batch_size):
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
    if table.kind == "arrow":
        files = pyarrow.dataset.dataset([pyarrow.ipc.open_stream(path).read_all() for path in table.paths[:FILES]])
    else:
        files = pyarrow.dataset.dataset(table.paths[:FILES], format=table.kind.replace("jsonl", "json"))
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
PANDAS_ARROW = peer("pandas-pyarrow", "pandas", with_pandas, {"chunk": None})
IN_MEMORY = peer("pandas in memory", "pandas", with_pandas_in_memory, {})
POLARS = peer("Polars", "polars", with_polars, {})
DATASETS = peer("datasets", "datasets", with_datasets, {"streaming": True}, streaming=[True, False])
RAY = peer("Ray Data", "ray.data", with_ray, {"buffer": 100_000}, buffer=[20_000, 100_000])

NUMERIC = Table("numeric", "parquet", partial(numbers, count=39), 3_000_000, 8192)
MIXED = Table("mixed", "parquet", mixed, 3_000_000, 8192)
CSV = Table("readings", "csv", partial(readings, count=12), 1_000_000, 1024)
NARROW = Table("narrow", "parquet", partial(numbers, count=2), 10_000_000, 8192)
WIDE = Table("wide", "parquet", partial(numbers, count=399), 300_000, 1024, group_rows=10_000)
SHORT = Table("short", "parquet", partial(texts, size=100), 1_000_000, 256)
LONG = Table("long", "parquet", partial(texts, size=100_000), 4000, 32, group_rows=100)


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


def as_csv(table: Table, **changes: Any) -> Table:
    return replace(table, kind="csv", **changes)


WORKLOADS = [
    workload("parquet", "Parquet, 40 numeric columns", NUMERIC, (PYARROW, 1), (DATASETS, 3), (RAY, 3), also=[POLARS]),
    workload("parquet-mixed", "Parquet with nulls, strings and padded lists", MIXED, (PYARROW, 1)),
    workload("csv", "CSV, 13 columns", CSV, (PANDAS, 2), also=[PANDAS_ARROW, IN_MEMORY, POLARS]),
    workload("parquet-10x", "Parquet, 40 numeric columns", replace(NUMERIC, times=10), (PYARROW, 1)),
    workload("parquet-mixed-10x", "Parquet with nulls, strings and lists", replace(MIXED, times=10), (PYARROW, 1)),
    workload("csv-10x", "CSV, 13 columns", replace(CSV, times=10), (PANDAS, 2), (PANDAS_ARROW, 1)),
    workload("parquet-narrow", "Parquet, 3 columns", NARROW, (PYARROW, 1)),
    workload("parquet-wide", "Parquet, 400 columns", WIDE, (PYARROW, 1)),
    workload("parquet-short", "Parquet, texts of 100 bytes", SHORT, (PYARROW, 1)),
    workload("parquet-long", "Parquet, texts of 100 kB", LONG, (PYARROW, 1)),
    workload("csv-narrow", "CSV, 3 columns", as_csv(NARROW, rows=3_000_000), (PANDAS, 2)),
    workload("csv-wide", "CSV, 400 columns", as_csv(WIDE, rows=30_000), (PANDAS, 2)),
    workload("csv-short", "CSV, texts of 100 bytes", as_csv(SHORT), (PANDAS, 2)),
    workload("csv-long", "CSV, texts of 100 kB", as_csv(LONG, rows=1000), (PANDAS, 2)),
    workload("jsonl", "JSON Lines, 13 named columns", replace(CSV, kind="jsonl", rows=300_000), (DATASETS, 2)),
    workload("arrow", "Arrow, 40 numeric columns", replace(NUMERIC, kind="arrow", rows=2_000_000), (DATASETS, 2)),
]
