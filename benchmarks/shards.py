"""Shards on a server that adds 30 ms to each request: feedline beside webdataset, litdata and MosaicML Streaming.

Each contender reads 24 shards in its own format, about 400 MB, and shuffles. Its ranks share a cache on the local disk,
which is empty in the first epoch. litdata and Streaming speak S3 and not plain HTTP, so feedline is timed over both.
The server shares the machine's cores with them all.
"""

import io
import itertools
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Target, Workload, grid
from benchmarks.support.photographs import jpegs
from benchmarks.support.ranks import Ranks
from benchmarks.support.storage import FOLDER, kept
from benchmarks.support.store import served

DELAY, SHARDS, LENGTH = 0.03, 24, 1024
COUNTS = {"jpeg": 6144, "tokens": 98304}
RANKS, BATCH = 8, 64


class Job:
    """A server and idle ranks. `kind` is "jpeg" or "tokens"."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.url = served(FOLDER / "shards", DELAY)
        # Every client goes to this server, with dummy keys, and looks nowhere else for credentials.
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"], self.url)
        os.environ |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
        os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
        self.ranks = Ranks(RANKS, values_and_ids)

    def __len__(self) -> int:
        return COUNTS[self.kind]


def values_and_ids(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple):
        return batch[0], batch[1]
    if isinstance(batch, dict) and "bin" in batch:
        return batch["bin"], batch["__key__"]
    tokens = batch["tokens"] if isinstance(batch, dict) else batch
    return tokens, tokens[:, 0]


def check(job: Job, batches: list[tuple[bytes, np.ndarray]]) -> None:
    """The first sample of each of a few ranks is what was written."""
    firsts = {ids[0]: content for content, ids in batches if content}
    for number, written in itertools.islice(samples(job.kind), max(firsts) + 1):
        assert number not in firsts or firsts[number] == bytes(written), f"sample {number} has other bytes"


def samples(kind: str) -> Iterator[tuple[int, Any]]:
    """A row of tokens begins with its own number."""
    photographs, rng = jpegs(64) if kind == "jpeg" else [], np.random.default_rng(0)
    for number in range(COUNTS[kind]):
        if photographs:
            yield number, photographs[number % len(photographs)]
        else:
            yield number, np.append(np.int32(number), rng.integers(50_000, size=LENGTH - 1, dtype=np.int32))


def shards_of(kind: str) -> Iterator[tuple[int, list[tuple[int, Any]]]]:
    remaining, each = samples(kind), COUNTS[kind] // SHARDS
    return ((shard, [next(remaining) for _ in range(each)]) for shard in range(SHARDS))


def shard_bytes(kind: str) -> int:
    return sum(len(bytes(value)) for _, value in next(shards_of(kind))[1])


def write_tar(folder: Path, kind: str) -> None:
    for shard, members in shards_of(kind):
        with tarfile.open(folder / f"{shard:02}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, value in members:
                member = tarfile.TarInfo(f"{number}.bin")
                member.size = len(content := bytes(value))
                archive.addfile(member, io.BytesIO(content))


def write_for_feedline(folder: Path, kind: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import feedline as fl

    if kind == "jpeg":
        write_tar(folder, kind)
    else:
        options = {"row_group_size": 2048, "compression": "none", "use_dictionary": False}
        for shard, rows in shards_of(kind):
            column = pa.FixedSizeListArray.from_arrays(np.concatenate([row for _, row in rows]), LENGTH)
            pq.write_table(pa.table({"tokens": column}), folder / f"{shard:02}.parquet", **options)
    fl.make_index(folder / "*")


def write_for_litdata(folder: Path, kind: str) -> None:
    import torch
    from litdata.streaming import Cache, TokensLoader

    if kind == "tokens":
        cache = Cache(str(folder), chunk_size=COUNTS[kind] // SHARDS * LENGTH, item_loader=TokensLoader(LENGTH))
    else:
        cache = Cache(str(folder), chunk_size=COUNTS[kind] // SHARDS)
    for number, value in samples(kind):
        cache[number] = torch.from_numpy(value) if kind == "tokens" else (value, number)
    cache.done()
    cache.merge()


def write_for_mosaic(folder: Path, kind: str) -> None:
    from streaming import MDSWriter

    columns = {"value": "bytes" if kind == "jpeg" else f"ndarray:int32:{LENGTH}", "number": "int"}
    with MDSWriter(out=str(folder), columns=columns, size_limit=shard_bytes(kind) * 101 // 100) as writer:
        for number, value in samples(kind):
            writer.write({"value": value, "number": number})


def in_torch(dataset: Any, workers: int, batch_size: int | None) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size, num_workers=workers, persistent_workers=workers > 0)


def with_feedline(url: str, kind: str, cache: str, *, s3: bool = False) -> Iterable[Any]:
    import feedline as fl

    files = f"{'s3:/' if s3 else url}/feedline/{kind}/{{00..{SHARDS - 1}}}"
    read, extension = (fl.parquet, "parquet") if kind == "tokens" else (fl.webdataset, "tar")
    pipeline = read(f"{files}.{extension}", cache=fl.ShardCache(cache, 1 << 40)).shuffle().shard(tail="drop")
    return fl.Loader(pipeline.batch(BATCH), seed=0)


def with_webdataset(url: str, kind: str, cache: str, *, workers: int) -> Iterable[Any]:
    """Each rank keeps the same shards in every epoch."""
    import webdataset

    def finish(sample: dict[str, Any]) -> tuple[Any, int]:
        value = np.frombuffer(sample["bin"], np.int32) if kind == "tokens" else sample["bin"]
        return value, int(sample["__key__"])

    files = f"{url}/webdataset/{kind}/{{00..{SHARDS - 1}}}.tar"
    shards = webdataset.WebDataset(files, shardshuffle=SHARDS, cache_dir=cache, nodesplitter=webdataset.split_by_node)
    return in_torch(shards.shuffle(1000).map(finish).batched(BATCH), workers, batch_size=None)


def with_litdata(url: str, kind: str, cache: str, *, workers: int) -> Iterable[Any]:
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the server has no TLS
    options: dict[str, Any] = {"shuffle": True, "cache_dir": cache, "max_pre_download": 8, "max_cache_size": "100GB"}
    if kind == "tokens":
        options["item_loader"] = litdata.TokensLoader(LENGTH)
    dataset = litdata.StreamingDataset(f"s3://litdata/{kind}", **options)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)


def with_mosaic(url: str, kind: str, cache: str, *, workers: int) -> Iterable[Any]:
    from streaming import StreamingDataset

    class Dataset(StreamingDataset):
        def get_item(self, number: int, retry: int = 7) -> Any:
            sample = super().get_item(number, retry)
            return sample["value"], sample["number"]

    dataset = Dataset(remote=f"s3://streaming/{kind}", local=cache, shuffle=True, batch_size=BATCH)
    return in_torch(dataset, workers, BATCH)


def contender(name: str, read: Callable[..., Any], write: Callable[[Path, str], None], **fields: Any) -> Contender:
    def build(job: Job, **setting: Any) -> Ranks:
        return job.ranks.load_with(partial(read, job.url, job.kind, **setting))

    def convert(job: Job) -> None:
        def write_folder(folder: str) -> None:
            os.mkdir(folder)
            write(Path(folder), job.kind)

        kept(f"shards/{name.removesuffix('-s3').lower()}/{job.kind}", write_folder)

    return Contender(name, build, convert=convert, **fields)


def workload(kind: str, title: str) -> Workload:
    # With more ranks than cores, worker processes only add copying.
    workers = {"best": grid(workers=[0]), "search": grid(workers=[0, 1, 3])}
    ours = ["feedline.engine.loader", "feedline.sources.indexing", "pyarrow.parquet"]
    ours += ["fsspec.implementations.http", "tenacity"]  # which feedline imports on first use
    contenders = [
        contender("feedline", with_feedline, write_for_feedline, role="feedline", imports=ours),
        contender(
            "feedline-s3", partial(with_feedline, s3=True), write_for_feedline, role="feedline", imports=[*ours, "s3fs"]
        ),
        contender("webdataset", with_webdataset, write_tar, imports=["torch", "webdataset"], **workers),
        contender("litdata", with_litdata, write_for_litdata, imports=["litdata", "obstore", "boto3"], **workers),
        contender("Streaming", with_mosaic, write_for_mosaic, imports=["streaming", "boto3"], **workers),
    ]
    targets = [Target(2, "webdataset", from_first_epoch=True)]
    targets += [Target(1, peer, "feedline-s3", from_first_epoch=True) for peer in ("litdata", "Streaming")]
    return Workload(
        kind,
        f"{title}, batch {BATCH}, on {RANKS} ranks",
        partial(Job, kind),
        contenders,
        targets,
        check=check,
        trainer_seconds=lambda job: job.ranks.cpu_seconds(),
        first_epoch_counts=True,
    )


WORKLOADS = [workload("jpeg", "JPEG files as bytes"), workload("tokens", "Rows of 1,024 tokens")]
