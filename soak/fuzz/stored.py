"""What feedline itself stores: indexes, both caches, written folders and saved states."""

import functools
import io
import itertools
import json
import random
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from soak import files
from soak.fuzz import mutations
from soak.fuzz.target import Sample, expect, read


class Point(NamedTuple):
    x: int
    name: str


def _sample(number: int) -> dict[str, Any]:
    grid = np.arange(6, dtype=np.float64).reshape(2, 3) + number
    return {"id": number, "grid": grid, "raw": bytes(number % 5), "point": Point(number, "é"), "chat": [{"a": number}]}


def index(folder: Path) -> Iterator[Sample]:
    def check(make: Callable[[], fl.Pipeline], wanted: list[Any], content: bytes) -> None:
        (folder / "_feedline.index").write_bytes(content)
        expect(read(make().shuffle()), wanted)

    def check_forged(make: Callable[[], fl.Pipeline], content: bytes) -> None:
        (folder / "_feedline.index").write_bytes(content)
        read(make().shuffle())

    def forged(rng: random.Random, content: bytes) -> bytes:
        """The archive's own checksums are sound, as if a faulty program had written it."""
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
            chosen = rng.choice(old.namelist())
            for name in old.namelist():
                member = old.read(name)
                if name == chosen:
                    kept = rng.choice([0, 128, 128])  # the bytes of NumPy's header
                    member = member[:kept] + mutations.of_bytes(rng, member[kept:])
                new.writestr(name, member)
        return file.getvalue()

    for shard in range(3):
        rows = [{"id": 10 * shard + number} for number in range(2 + shard)]
        (folder / f"{shard}.jsonl").write_bytes(files.json_lines(rows))
        (folder / f"{shard}.parquet").write_bytes(files.parquet(rows, 2))
    fl.make_index([folder / "*.jsonl", folder / "*.parquet"])
    content = (folder / "_feedline.index").read_bytes()
    makers = [
        lambda: fl.jsonl(f"file://{folder}/{{0..2}}.jsonl"),
        lambda: fl.parquet(f"file://{folder}/{{0..2}}.parquet"),
        lambda: fl.parquet(folder / "*.parquet"),
    ]
    for make in makers:
        yield Sample(content, mutations.of_bytes, functools.partial(check, make, read(make().shuffle())))
        yield Sample(content, forged, functools.partial(check_forged, make))


def shard_cache(folder: Path) -> Iterator[Sample]:
    """Damage here costs a download, and is never an error."""
    cache, parts = fl.ShardCache(folder, 1000), [b"first", bytes(range(200))]
    cache.get(["key"], lambda: parts, 1)
    tally = Path(cache.path, "bytes")
    [block] = set(Path(cache.path).iterdir()) - {tally}

    def check(path: Path, content: bytes) -> None:
        block.unlink(missing_ok=True)
        path.write_bytes(content)
        expect(list(map(bytes, cache.get(["key"], lambda: parts, 1))), parts)

    for path in block, tally:
        yield Sample(path.read_bytes(), mutations.of_bytes, functools.partial(check, path))


def disk_cache(folder: Path) -> Iterator[Sample]:
    wanted = read(fl.source(range(4)).map(_sample).cache(folder / "filled"))
    [filled] = (folder / "filled").glob("*.feedline")
    content, numbers = filled.read_bytes(), itertools.count()

    def found_in(content: bytes) -> list[Any]:
        path = folder / f"{next(numbers)}.feedline"  # the last one may still be mapped
        path.write_bytes(content)
        try:
            read(fl.load(path).batch(4, collate=list))
            return read(fl.load(path))
        finally:
            path.unlink()

    def forged(rng: random.Random, content: bytes) -> bytes:
        """With sound checksums, around a damaged footer or a damaged record."""
        size = int.from_bytes(content[-24:-16], "little")
        start = len(content) - 24 - size - 24 * len(wanted)
        records, footer = content[:start], content[-24 - size : -24]
        spans = [entry[:2] for entry in struct.iter_unpack("<3q", content[start : -24 - size])]
        if rng.random() < 0.5:
            footer = mutations.of_json(rng, footer)
        else:
            records = mutations.of_bytes(rng, records)
        tail = b"".join(struct.pack("<3q", *span, zlib.crc32(records[slice(*span)])) for span in spans) + footer
        return records + tail + struct.pack("<QI", len(footer), zlib.crc32(tail)) + content[-12:]

    yield Sample(content, mutations.of_bytes, lambda content: expect(found_in(content), wanted))
    yield Sample(content, forged, found_in)


def written(folder: Path) -> Iterator[Sample]:
    """One file of a written folder is damaged. It is then loaded, or with a damaged journal, the write goes on."""
    pipeline, work = fl.source(range(6)).map(_sample), folder / "work"
    wanted = read(pipeline)

    def write(target: Path, format: str) -> fl.Pipeline:
        return pipeline.write(target, format, shard_size=3, workers=0, progress=False)

    def check(path: Path, content: bytes) -> None:
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(path.parent, work)
        (work / path.name).write_bytes(content)
        if path.name.startswith("_journal"):
            (work / "_manifest.feedline.json").unlink()
            expect(read(write(work, path.parent.name)), wanted)
            return
        found = read(fl.load(work))
        assert len(found) == len(wanted), f"it gave {len(found)} samples"
        if path.suffix in (".json", ".tfrecord"):  # the others have bytes that no checksum covers
            expect(found, wanted)

    for format in "parquet", "tar", "tfrecord":
        write(folder / format, format)
        for path in sorted((folder / format).glob("_*.json")):
            yield Sample(path.read_bytes(), mutations.of_json, functools.partial(check, path))
        for path in folder / format / "_manifest.feedline.json", min((folder / format).glob("0*")):
            mutate = _before_the_footer if path.suffix == ".parquet" else mutations.of_bytes
            yield Sample(path.read_bytes(), mutate, functools.partial(check, path))


def _before_the_footer(rng: random.Random, content: bytes) -> bytes:
    """Parquet's footer is pyarrow's to parse, and some damage there makes it abort the process."""
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    return mutations.of_bytes(rng, content[:start]) + content[start:]


def _resume(make: Callable[[], Any], content: bytes) -> list[Any]:
    with make() as loader:
        loader.load_state_dict(json.loads(content))
        return list(loader)


def _states_of(make: Callable[[], Any], resumed: Callable[[], Any]) -> Sample:
    with make() as loader:
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        sound = json.dumps(loader.state_dict()).encode()
    wanted = _resume(resumed, sound)

    def check(content: bytes) -> None:
        if _users_own(content) == _users_own(sound):
            expect(_resume(resumed, content), wanted)
        elif b"given" not in sound:
            _resume(resumed, content)

    return Sample(sound, mutations.of_json, check)


def _users_own(content: bytes) -> object:
    """What no checksum covers: a `Loader`'s epoch and position, and the states of a `SeekingStream`."""
    state = json.loads(content)
    return state.get("epoch"), "epoch" in state and state.get("position"), re.findall(rb'{"given": \d+}', content)


def state(folder: Path) -> Iterator[Sample]:
    (folder / "rows.jsonl").write_bytes(files.json_lines({"id": number} for number in range(40)))
    numbers, stream = fl.source(range(40)), fl.stream(lambda shard: range(shard, 40, 3), shards=3)
    pipelines = [
        fl.jsonl(folder / "rows.jsonl").shuffle().batch(2),
        stream.shuffle(5).filter(bool).batch(2),
        fl.mix([stream, numbers], [1, 2]).flat_map(lambda x: [x, x]).repeat(2).take(50).batch(3),
        fl.concat([stream, numbers]).bucket(lambda x: x % 5, [2], 3),
        fl.zip(stream, numbers).map(lambda pair: np.arange(1 + pair[0] % 7)).pack(8, window=4),
        numbers.map(lambda x: np.arange(x % 7)).pack(8, split="any").unbatch().enumerate().skip(1),
    ]
    for pipeline in pipelines:
        make = functools.partial(fl.Loader, pipeline, workers=0, seed=0)
        yield _states_of(make, make)
    for samples in numbers.shuffle(), stream:
        before, after = (samples.shard(0, world, tail="drop").batch(2) for world in (2, 3))
        yield _states_of(*(functools.partial(fl.Loader, each, workers=0, seed=0) for each in (before, after)))


def torch_state(folder: Path) -> Iterator[Sample]:
    import torch

    import feedline.torch
    from soak.dataloaders import Indexed, SeekingStream

    def make(dataset: Any, workers: int) -> Any:
        generator, shuffle = torch.Generator().manual_seed(0), isinstance(dataset, Indexed)
        return feedline.torch.DataLoader(dataset, 2, shuffle, num_workers=workers, generator=generator)

    for case in (Indexed(12, 1, 0), 0), (Indexed(12, 1, 0), 2), (SeekingStream(24, 1, 0), 2), (fl.source(range(12)), 0):
        yield _states_of(functools.partial(make, *case), functools.partial(make, *case))
