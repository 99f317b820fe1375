"""Data sets that are too large to make, simulated by their index. Run it with `python -m benchmarks.many_shards`.

It prints how well the shuffle mixes shards that are sorted by label, and how long a job over very many takes to start.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.support.store import served
from feedline.plan.compiler import compile_plan
from feedline.sources.index_file import RecordCounter, write_index

LABELS, PER_LABEL, IMAGE_BYTES, BATCH = 1000, 1280, 110_000, 256  # ImageNet's sizes


def write_index_of(folder: Path, shards: int, records: int, record: bytes) -> None:
    counter = RecordCounter()
    for _ in range(records):
        counter.add(record)
    entry = counter.entry("", "jsonl", records * len(record))
    write_index(folder, [entry._replace(name=f"{number:06}.jsonl") for number in range(shards)])


def labels_in_a_step(folder: Path, ranks: int) -> float:
    """With one label in each shard. Only the order is computed, so the shards need not exist."""
    write_index_of(folder, LABELS, PER_LABEL, bytes(IMAGE_BYTES))
    source = fl.jsonl(f"file://{folder}/{{000000..{LABELS - 1:06}}}.jsonl").shuffle()
    nodes = [compile_plan(source.shard(rank, ranks, tail="drop")).root.node for rank in range(ranks)]
    counts = []
    for step in range(0, 600, 6):
        rows = [node.select(np.arange(BATCH) + BATCH * step, 0).samples for node in nodes]
        counts.append(len(np.unique(np.concatenate(rows) // PER_LABEL)))
    return float(np.mean(counts))


def seconds_to_first_batch(folder: Path) -> float:
    """For one of eight ranks. All 100,000 shards are links to one file, on a server that adds 30 ms to a request."""
    record = b'"' + b"x" * 97 + b'"\n'
    write_index_of(folder, 100_000, 1000, record)
    (folder / "real").write_bytes(record * 1000)
    for number in range(100_000):
        os.symlink("real", folder / f"{number:06}.jsonl")
    url, began = served(folder, 0.03), time.perf_counter()
    samples = fl.jsonl(f"{url}/{{000000..099999}}.jsonl").shuffle().shard(3, 8, tail="drop")
    with fl.Loader(samples.batch(BATCH), seed=0) as loader:
        next(iter(loader))
        return time.perf_counter() - began


def main() -> None:
    for ranks in (1, 8):
        with tempfile.TemporaryDirectory() as folder:
            found, ideal = labels_in_a_step(Path(folder), ranks), LABELS * (1 - (1 - 1 / LABELS) ** (BATCH * ranks))
        print(f"labels in a step of {ranks} x {BATCH} samples: {found:.0f}, or {ideal:.0f} with a full permutation")
    with tempfile.TemporaryDirectory() as folder:
        print(f"first batch over 100,000 shards: {seconds_to_first_batch(Path(folder)):.2f} s")


if __name__ == "__main__":
    main()
