"""Jobs too large to run, by their index alone: what planning costs, and how well the shuffle of blocks mixes."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Probe
from benchmarks.support.store import served

DELAY, BATCH = 0.03, 64


def simulated(folder: Path, shards: int, records: int, record_bytes: int, content: bytes = b"") -> None:
    """Writes the index that such shards would have. With `content`, all the shards are links to one real file."""
    from feedline.sources.index_file import RecordCounter, write_index

    counter = RecordCounter()
    for _ in range(records):
        counter.add(content or bytes(record_bytes))
    entry = counter.entry("", "jsonl", records * record_bytes)
    write_index(folder, [entry._replace(name=f"{number:06}.jsonl") for number in range(shards)])
    if content:
        (folder / "real").write_bytes(content * records)
        for number in range(shards):
            os.symlink("real", folder / f"{number:06}.jsonl")


def planning(figure: int) -> float:
    """Rank 700 of 1,024, over 100,000 shards of 100 MB: from naming the files to knowing its first batch's rows."""
    with tempfile.TemporaryDirectory() as folder:
        made = f"from benchmarks.planning import *; simulated(Path({folder!r}), 100_000, 100_000, 1000)"
        subprocess.run([sys.executable, "-c", made], check=True)  # elsewhere, so that it takes none of this memory
        import aiohttp  # noqa: F401
        import msgspec.json  # noqa: F401

        import feedline.sources.jsonl
        from feedline.plan.compiler import compile_plan

        url = served(Path(folder), DELAY)
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        samples = feedline.jsonl(f"{url}/{{000000..099999}}.jsonl").shuffle().shard(700, 1024, tail="drop")
        node = compile_plan(samples).root.node
        assert node.length == 10**10 // 1024
        node.select(np.arange(BATCH), key=0)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        return [time.perf_counter() - began, grown / 1024][figure]


def first_batch() -> float:
    import aiohttp  # noqa: F401

    import feedline as fl

    with tempfile.TemporaryDirectory() as folder:
        simulated(Path(folder), 100_000, 1000, 100, b'"' + b"x" * 97 + b'"\n')
        url = served(Path(folder), DELAY)
        began = time.perf_counter()
        samples = fl.jsonl(f"{url}/{{000000..099999}}.jsonl").shuffle().shard(3, 8, tail="drop")
        with fl.Loader(samples.batch(BATCH), seed=0) as loader:
            next(iter(loader))
            return time.perf_counter() - began


def labels_in_a_step(ranks: int) -> float:
    """ImageNet's sizes, sorted by label: the labels in 256 samples from each rank, as a share of a full shuffle's."""
    import feedline as fl
    from feedline.plan.compiler import compile_plan

    with tempfile.TemporaryDirectory() as folder:
        simulated(Path(folder), 1000, 1280, 110_000)
        source, steps = fl.jsonl(f"file://{folder}/{{000000..000999}}.jsonl").shuffle(), range(0, 600, 6)
        nodes = [compile_plan(source.shard(rank, ranks, tail="drop")).root.node for rank in range(ranks)]
        rows = [[node.select(np.arange(256) + 256 * step, 0).samples for node in nodes] for step in steps]
    found = np.mean([len(np.unique(np.concatenate(step) // 1280)) for step in rows])
    return 100 * found / (1000 * (1 - 0.999 ** (256 * ranks)))


PROBES = [
    Probe("plan-time", "Planning for 1,024 ranks, ten billion samples", partial(planning, 0), "s", 1),
    Probe("plan-memory", "Its memory", partial(planning, 1), "MB", 200),
    Probe("first-batch", "The first batch over 100,000 shards", first_batch, "s", 2),
    Probe("mixing-1", "Labels in a step of one rank, of a full shuffle's", partial(labels_in_a_step, 1), "%"),
    Probe("mixing-8", "Labels in a step of eight ranks, likewise", partial(labels_in_a_step, 8), "%"),
]
