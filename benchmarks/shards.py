"""Shards on a server that adds 30 ms to each request: feedline beside webdataset, litdata and MosaicML Streaming.

    python -m benchmarks.shards FOLDER    # the race, in the first epoch and the second. It makes its data in FOLDER.
    python -m benchmarks shards           # how well the shuffle mixes, and planning for a very large job

Each contender reads its own format, shuffles, keeps a cache on the local disk, and runs in a process of its own. Its
clock starts after the imports, with an empty cache. litdata and Streaming speak S3 and not plain HTTP, so feedline is
timed over both. The server shares the machine's cores with them all.
"""

import argparse
import functools
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Probe
from benchmarks.support.store import served

DELAY, SHARDS, SIDE, LENGTH = 0.03, 24, 224, 1024
COUNTS = {"jpeg": 6144, "tokens": 98304}  # about 400 MB each
WORKLOADS_OF_DATA = {"bytes": "jpeg", "decoded": "jpeg", "tokens": "tokens"}
BATCH = 64


def samples(data: str) -> Iterator[tuple[int, Any]]:
    """A row of tokens begins with its own number."""
    from benchmarks.support.photographs import jpegs

    photographs, rng = jpegs(64) if data == "jpeg" else [], np.random.default_rng(0)
    for number in range(COUNTS[data]):
        if photographs:
            yield number, photographs[number % len(photographs)]
        else:
            yield number, np.append(np.int32(number), rng.integers(50_000, size=LENGTH - 1, dtype=np.int32))


def shards_of(data: str) -> Iterator[tuple[int, list[tuple[int, Any]]]]:
    remaining, each = samples(data), COUNTS[data] // SHARDS
    return ((shard, [next(remaining) for _ in range(each)]) for shard in range(SHARDS))


def shard_bytes(data: str) -> int:
    return sum(len(bytes(value)) for _, value in next(shards_of(data))[1])


def write_tar(folder: Path, data: str) -> None:
    for shard, members in shards_of(data):
        with tarfile.open(folder / f"{shard:02}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, value in members:
                member = tarfile.TarInfo(f"{number}.bin")
                member.size = len(content := bytes(value))
                archive.addfile(member, io.BytesIO(content))


def write_for_feedline(folder: Path, data: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import feedline as fl

    if data == "jpeg":
        write_tar(folder, data)
    for shard, rows in shards_of(data) if data == "tokens" else ():
        column = pa.FixedSizeListArray.from_arrays(np.concatenate([row for _, row in rows]), LENGTH)
        options = {"row_group_size": 2048, "compression": "none", "use_dictionary": False}
        pq.write_table(pa.table({"tokens": column}), folder / f"{shard:02}.parquet", **options)
    fl.make_index(folder / "*")


def write_for_litdata(folder: Path, data: str) -> None:
    import torch
    from litdata.streaming import Cache, TokensLoader

    if data == "tokens":
        cache = Cache(str(folder), chunk_size=COUNTS[data] // SHARDS * LENGTH, item_loader=TokensLoader(LENGTH))
    else:
        cache = Cache(str(folder), chunk_size=COUNTS[data] // SHARDS)
    for number, value in samples(data):
        cache[number] = torch.from_numpy(value) if data == "tokens" else (value, number)
    cache.done()
    cache.merge()


def mosaic() -> Any:
    """Without its ready-made datasets, which need torchvision."""
    for name in ("multimodal", "text", "vision"):
        sys.modules.setdefault(f"streaming.{name}", types.ModuleType(name))
    import streaming

    return streaming


def write_for_mosaic(folder: Path, data: str) -> None:
    columns = {"value": "bytes" if data == "jpeg" else f"ndarray:int32:{LENGTH}", "number": "int"}
    with mosaic().MDSWriter(out=str(folder), columns=columns, size_limit=shard_bytes(data) * 101 // 100) as writer:
        for number, value in samples(data):
            writer.write({"value": value, "number": number})


def with_pillow(content: bytes) -> np.ndarray:
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    image.draft("RGB", (SIDE, SIDE))
    return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def finished(workload: str, value: Any, number: int) -> tuple[Any, int]:
    """A peer's sample."""
    return with_pillow(value) if workload == "decoded" else value, number


def in_torch(dataset: Any, workers: int, **options: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(dataset, **{"batch_size": BATCH, **options}, num_workers=workers, persistent_workers=workers > 0)


def with_feedline(scheme: str, url: str, workload: str, cache: str, workers: Any) -> Iterable[Any]:
    import feedline as fl

    data, options = WORKLOADS_OF_DATA[workload], {"cache": fl.ShardCache(cache, 1 << 40)}
    files = f"{url if scheme == 'http' else 's3:/'}/feedline/{data}/{{00..{SHARDS - 1}}}"
    if workload == "tokens":
        pipeline = fl.parquet(f"{files}.parquet", **options).shuffle()
    else:
        pipeline = fl.webdataset(f"{files}.tar", **options).shuffle()
    if workload == "decoded":
        pipeline = pipeline.map(lambda sample: (fl.image.resize(sample["bin"], (SIDE, SIDE)), int(sample["__key__"])))
    return fl.Loader(pipeline.batch(BATCH), workers=workers, seed=0)


def with_webdataset(url: str, workload: str, cache: str, workers: int) -> Iterable[Any]:
    import webdataset

    def finish(sample: dict[str, Any]) -> tuple[Any, int]:
        value = np.frombuffer(sample["bin"], np.int32) if workload == "tokens" else sample["bin"]
        return finished(workload, value, int(sample["__key__"]))

    files = f"{url}/webdataset/{WORKLOADS_OF_DATA[workload]}/{{00..{SHARDS - 1}}}.tar"
    dataset = webdataset.WebDataset(files, shardshuffle=SHARDS, cache_dir=cache).shuffle(1000).map(finish)
    return in_torch(dataset.batched(BATCH), workers, batch_size=None)


def with_litdata(url: str, workload: str, cache: str, workers: int) -> Iterable[Any]:
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the server has no TLS
    options: dict[str, Any] = {"shuffle": True, "cache_dir": cache, "max_pre_download": 8, "max_cache_size": "100GB"}
    if workload == "tokens":
        options["item_loader"] = litdata.TokensLoader(LENGTH)
    elif workload == "decoded":
        options["transform"] = lambda sample: finished(workload, *sample)
    dataset = litdata.StreamingDataset(f"s3://litdata/{WORKLOADS_OF_DATA[workload]}", **options)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)


def with_mosaic(url: str, workload: str, cache: str, workers: int) -> Iterable[Any]:
    class Dataset(mosaic().StreamingDataset):
        def get_item(self, number: int, retry: int = 7) -> Any:
            return finished(workload, **super().get_item(number, retry))

    remote = f"s3://mosaic/{WORKLOADS_OF_DATA[workload]}"
    return in_torch(Dataset(remote=remote, local=cache, shuffle=True, batch_size=BATCH), workers)


# For each: the folder of its data, what writes that, what reads it, what it imports, and the workers to try.
CONTENDERS: dict[str, tuple[str, Callable[..., None], Callable[..., Iterable[Any]], list[str], list[Any]]] = {
    "feedline": ("feedline", write_for_feedline, functools.partial(with_feedline, "http"), ["aiohttp"], ["auto"]),
    "feedline-s3": ("feedline", write_for_feedline, functools.partial(with_feedline, "s3"), ["s3fs"], ["auto"]),
    "webdataset": ("webdataset", write_tar, with_webdataset, ["webdataset", "torch"], [0, 2, 4]),
    "litdata": ("litdata", write_for_litdata, with_litdata, ["litdata"], [0, 2, 4]),
    "mosaic": ("mosaic", write_for_mosaic, with_mosaic, [], [0, 2, 4]),
}


def numbers_in(batch: Any) -> np.ndarray:
    if isinstance(batch, dict):
        return np.array(batch["__key__"], np.int64) if "__key__" in batch else batch["tokens"][:, 0].copy()
    return np.array(batch[1] if isinstance(batch, (list, tuple)) else batch[:, 0].tolist())


def race_one(name: str, folder: Path, url: str, workloads: list[str], workers: list[int] | None) -> None:
    """Prints a line of JSON for each setting."""
    home, write, build, imports, usual_workers = CONTENDERS[name]
    for data in {WORKLOADS_OF_DATA[workload] for workload in workloads}:
        if not (done := folder / home / f"{data}.done").exists():
            (folder / home / data).mkdir(parents=True)
            write(folder / home / data, data)
            done.touch()
    if name == "mosaic":
        mosaic()
    if home == "feedline":
        imports = [*imports, "feedline.engine", "feedline.image", "feedline.sources.indexing", "pyarrow.parquet"]
    for module in imports:
        __import__(module)
    for workload in workloads:
        for count in usual_workers if workers is None or home == "feedline" else workers:
            with tempfile.TemporaryDirectory() as cache:
                rates, began, total = [], time.perf_counter(), COUNTS[WORKLOADS_OF_DATA[workload]]
                loader = build(url, workload, cache, count)
                for _ in range(2):
                    seen = np.concatenate(list(map(numbers_in, loader)))
                    rates.append(len(seen) / (time.perf_counter() - began))
                    assert len(seen) == len(set(seen.tolist())) == total, f"{name} gave {len(seen)} of {total}"
                    began = time.perf_counter()
                del loader
            print("RESULT", json.dumps([workload, name, count, *map(round, rates)]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shards", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data, about 3 GB. What is there already is used again.")
    parser.add_argument("--only", default=",".join(WORKLOADS_OF_DATA), help="workloads to run")
    parser.add_argument("--contenders", default=",".join(CONTENDERS))
    parser.add_argument("--workers", type=lambda text: list(map(int, text.split(","))), help="for the peers to try")
    parser.add_argument("--url", help=argparse.SUPPRESS)  # in a contender's own process
    options = parser.parse_args()
    if options.url:
        return race_one(options.contenders, options.folder, options.url, options.only.split(","), options.workers)
    options.folder.mkdir(exist_ok=True)
    print("| Workload | Contender | Workers | First epoch, samples/s | Second epoch |\n|---|---|---|---|---|")
    with served(options.folder, DELAY) as url:
        # Every client goes to this server, with dummy keys, and looks nowhere else for credentials or updates.
        kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        variables = {name: value for name, value in kept.items() if not name.lower().endswith("_proxy")}
        variables |= dict.fromkeys(["AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"], url)
        variables |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        variables |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        variables |= {"AWS_DEFAULT_REGION": "us-east-1", "LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}
        for name in options.contenders.split(","):
            command = [sys.executable, "-m", "benchmarks.shards", *sys.argv[1:], "--contenders", name, "--url", url]
            ran = subprocess.run(command, env=variables, capture_output=True, text=True)
            for line in ran.stdout.splitlines():
                if line.startswith("RESULT"):
                    print("|", " | ".join(map(str, json.loads(line.removeprefix("RESULT")))), "|", flush=True)
            if ran.returncode:
                print(f"{name} failed:\n{ran.stderr[-1500:]}", file=sys.stderr)
    return None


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
        made = f"from benchmarks.shards import *; simulated(Path({folder!r}), 100_000, 100_000, 1000)"
        subprocess.run([sys.executable, "-c", made], check=True)  # elsewhere, so that it takes none of this memory
        import aiohttp  # noqa: F401
        import msgspec.json  # noqa: F401

        import feedline.sources.jsonl
        from feedline.plan.compiler import compile_plan

        with served(Path(folder), DELAY) as url:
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
        with served(Path(folder), DELAY) as url:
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
    Probe("plan-time", "Planning for 1,024 ranks, ten billion samples", functools.partial(planning, 0), "s", 1),
    Probe("plan-memory", "Its memory", functools.partial(planning, 1), "MB", 200),
    Probe("first-batch", "The first batch over 100,000 shards", first_batch, "s", 2),
    Probe("mixing-1", "Labels in a step of one rank, of a full shuffle's", functools.partial(labels_in_a_step, 1), "%"),
    Probe("mixing-8", "Labels in a step of eight ranks, likewise", functools.partial(labels_in_a_step, 8), "%"),
]

if __name__ == "__main__":
    main()
