"""Files of records to batches, beside the usual Python route for each format. Tables are in `tables.py`.

A record is an integer and a payload of 100 bytes or 100 kB. The files are in the page cache.
"""

import base64
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import CORES, Contender, Epochs, Probe, Target, Workload, grid
from benchmarks.support.ours import feedline

AUTOTUNE = -1
SHARDS = 4
SMALL, LARGE = 100, 100_000
BATCH = {SMALL: 256, LARGE: 32}
COUNT = {SMALL: 102_400, LARGE: 2048}
WINDOW = {SMALL: 10_000, LARGE: 500}  # of the peers that can shuffle only through a buffer

Records = Iterator[tuple[int, bytes]]


def write_tfrecord(path: Path, records: Records, size: int) -> None:
    from feedline.sources import messages, tfrecord  # so that only tf.data's process holds TensorFlow

    def checked(data: bytes) -> bytes:
        return data + tfrecord._masked(tfrecord._crc32c()(data)).to_bytes(4, "little")

    example = messages.message_class("Example")()
    index, payload = example.features.feature["id"].int64_list, example.features.feature["data"].bytes_list
    with path.open("wb") as file:
        for number, data in records:
            index.value[:], payload.value[:] = [number], [data]
            message = example.SerializeToString()
            file.write(checked(len(message).to_bytes(8, "little")) + checked(message))


def write_tar(path: Path, records: Records, size: int) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, data in records:
            for name, content in ((f"{number}.id", b"%d" % number), (f"{number}.data", data)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def as_text(data: bytes) -> str:
    return base64.b64encode(data)[: len(data)].decode()


def write_jsonl(path: Path, records: Records, size: int) -> None:
    with path.open("w") as file:
        for number, data in records:
            print(json.dumps({"id": number, "data": as_text(data)}), file=file)


WRITERS = {
    "tfrecord": write_tfrecord,
    "tar": write_tar,
    "jsonl": write_jsonl,
}


class Shards:
    def __init__(self, kind: str, size: int, times: int = 1) -> None:
        self.kind, self.size, self.batch_size = kind, size, BATCH[size]
        self.count = times * COUNT[size] // (10 if (kind, size) == ("tar", SMALL) else 1)
        self.folder = tempfile.TemporaryDirectory()
        self.paths = [os.path.join(self.folder.name, f"{shard}.{kind}") for shard in range(SHARDS * times)]
        rng = np.random.default_rng(0)
        for path, numbers in zip(self.paths, np.array_split(np.arange(self.count), len(self.paths))):
            pool = rng.bytes(size * len(numbers))
            payloads = (pool[start : start + size] for start in range(0, len(pool), size))
            WRITERS[kind](Path(path), zip(numbers.tolist(), payloads), size)

    def __len__(self) -> int:
        return self.count


def pipeline(fl: Any, kind: str, paths: list[str], batch_size: int, shuffle: bool) -> Any:
    if kind == "tfrecord":
        source = fl.tfrecord(paths, {"id": int, "data": bytes})
    else:
        source = getattr(fl, "webdataset" if kind == "tar" else kind)(paths)
    return (source.shuffle() if shuffle else source).batch(batch_size)


def with_tfdata(shards: Shards, shuffle: bool, *, reads: int | None, calls: int) -> Epochs:
    import tensorflow as tf

    features = {"id": tf.io.FixedLenFeature([], tf.int64), "data": tf.io.FixedLenFeature([], tf.string)}
    dataset = tf.data.TFRecordDataset(shards.paths, num_parallel_reads=reads)
    dataset = (dataset.shuffle(WINDOW[shards.size]) if shuffle else dataset).batch(shards.batch_size)
    dataset = dataset.repeat().map(partial(tf.io.parse_example, features=features), num_parallel_calls=calls)
    # One endless iterator, since ending one can wait seconds for tf.data's autotuner.
    batches = dataset.prefetch(2).as_numpy_iterator()
    return Epochs(lambda: (listed(next(batches)) for _ in range(len(shards) // shards.batch_size)))


def listed(batch: dict[str, Any]) -> dict[str, Any]:
    """The harness can't read an array of objects."""
    return {"id": np.asarray(batch["id"]), "data": list(batch["data"])}


def with_webdataset(shards: Shards, shuffle: bool, *, workers: int) -> Any:
    import webdataset
    from torch.utils.data import DataLoader

    dataset = webdataset.WebDataset(shards.paths, shardshuffle=SHARDS if shuffle else False)
    dataset = (dataset.shuffle(WINDOW[shards.size]) if shuffle else dataset).batched(shards.batch_size)
    return DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0)


def with_datasets(shards: Shards, shuffle: bool, streaming: bool) -> Epochs:
    """Without `streaming` it first copies the files into Arrow files of its own, which is not timed."""
    os.environ["HF_HUB_OFFLINE"], os.environ["HF_HOME"] = "1", shards.folder.name
    import datasets

    datasets.disable_progress_bars()
    dataset = datasets.load_dataset("json", data_files=shards.paths, split="train", streaming=streaming)
    options = {"buffer_size": WINDOW[shards.size]} if streaming else {"keep_in_memory": True}
    return Epochs(lambda: map(listed, (dataset.shuffle(**options) if shuffle else dataset).iter(shards.batch_size)))


def peers(kind: str, size: int, shuffle: bool) -> list[Contender]:
    if kind == "tfrecord":
        search = grid(reads=[None, CORES], calls=[AUTOTUNE, CORES])
        best = grid(reads=[None, CORES] if size == LARGE else [None], calls=[CORES])
        build = partial(with_tfdata, shuffle=shuffle)
        return [Contender("tfdata", build, imports=["tensorflow"], best=best, search=search, works_ahead=True)]
    if kind == "tar":
        search = grid(workers=[0, CORES])
        build = partial(with_webdataset, shuffle=shuffle)
        return [Contender("webdataset", build, imports=["torch", "webdataset"], best=search, search=search)]
    return [
        Contender(name, partial(with_datasets, shuffle=shuffle, streaming=streaming))
        for name, streaming in (("datasets-streaming", True), ("datasets-converted", False))
    ]


def tar_ids(batch: Any) -> list[int]:
    return list(map(int, batch["id"]))


def workload(kind: str, size: int, shuffle: bool, times: int = 1) -> Workload:
    others, more = peers(kind, size, shuffle), f", {times} times as many" * (times > 1)
    return Workload(
        f"{kind}-{'small' if size == SMALL else 'large'}{'-shuffled' * shuffle}{'-many' * (times > 1)}",
        f"{kind}, {size:,}-byte records{more}, {'shuffled' if shuffle else 'in order'}",
        partial(Shards, kind, size, times),
        [feedline(lambda fl, shards: pipeline(fl, kind, shards.paths, shards.batch_size, shuffle)), *others],
        [Target(2, over=peer.name) for peer in others],
        ids=tar_ids if kind == "tar" else itemgetter("id"),
    )


class Folder:
    """Class folders of files that are never decoded, each of which begins with its own number."""

    def __init__(self, size: int) -> None:
        self.size, self.batch_size, self.count = size, BATCH[size], COUNT[size] // (10 if size == SMALL else 1)
        self.folder = tempfile.TemporaryDirectory()
        for number in range(self.count):
            path = Path(self.folder.name, str(number % 10), f"{number}.jpg")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(number.to_bytes(4).ljust(size))

    def __len__(self) -> int:
        return self.count


def read_file(sample: tuple[str, int]) -> tuple[bytes, int, int]:
    with open(sample[0], "rb") as file:
        data = file.read()
    return data, sample[1], int.from_bytes(data[:4])


class Listed:
    """What torchvision's `DatasetFolder` holds and does."""

    def __init__(self, root: str) -> None:
        self.samples = [(str(path), int(path.parent.name)) for path in sorted(Path(root).glob("*/*.jpg"))]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[bytes, int, int]:
        return read_file(self.samples[index])


def with_torch(folder: Folder, *, workers: int) -> Any:
    from torch.utils.data import DataLoader

    dataset = Listed(folder.folder.name)
    return DataLoader(dataset, folder.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def folder_workload(size: int) -> Workload:
    search = grid(workers=[0, CORES])
    return Workload(
        f"folder-{'small' if size == SMALL else 'large'}-shuffled",
        f"{size:,}-byte files in class folders, batch {BATCH[size]}, shuffled",
        partial(Folder, size),
        [
            feedline(lambda fl, data: fl.image_folder(data.folder.name).shuffle().map(read_file).batch(BATCH[size])),
            Contender("torch", with_torch, imports=["torch"], best=search, search=search),
        ],
        [Target(1)],
    )


def peak_megabytes(kind: str, batch_size: int, paths: list[str]) -> float:
    """Of this process and its workers during a shuffled pass, with each shared page counted once."""
    import feedline as fl

    peak = 0
    with fl.Loader(pipeline(fl, kind, paths, batch_size, shuffle=True), seed=0) as loader:
        period = max(1, len(loader) // 20)
        for step, _ in enumerate(loader):
            if step % period == 0:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
    return peak / 1e6


def memory_growth(kind: str, size: int) -> float:
    """Ten times the data against once, each in a new interpreter."""
    shards = Shards(kind, size, times=3 if size == SMALL else 1)
    script = "from benchmarks.records import peak_megabytes; print(peak_megabytes(*{!r}))"
    peaks = [
        float(subprocess.check_output([sys.executable, "-c", script.format((kind, shards.batch_size, paths))]))
        for paths in (shards.paths, shards.paths * 10)
    ]
    return peaks[1] / peaks[0]


WORKLOADS = [workload(kind, size, shuffle) for kind in WRITERS for size in BATCH for shuffle in (False, True)]
# Too many to be held in memory, or to lie close together.
WORKLOADS += [workload(kind, SMALL, True, times=5) for kind in ("tfrecord", "jsonl")]
WORKLOADS += map(folder_workload, BATCH)
PROBES = [
    Probe(f"{kind}-{name}-memory", f"Peak memory at ten times the size, {kind}, {size:,}-byte records",
          partial(memory_growth, kind, size), "x", 1.5)
    for kind in WRITERS
    for name, size in (("small", SMALL), ("large", LARGE))
]  # fmt: skip
