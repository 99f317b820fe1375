"""Shards on a store that fails, with and without an index and a shard cache."""

import gzip
import itertools
import random
from dataclasses import dataclass, field
from typing import Any

import feedline as fl
from soak import files, server
from soak.cases import Case, Epoch, Setting, any_workers, epochs_of, loader_options

_SOURCES = {"tar": "webdataset", "tfrecord": "tfrecord", "jsonl": "jsonl", "parquet": "parquet"}


def _text(number: int, size: int) -> str:
    return f"{number} {random.Random(number).randbytes(size // 2).hex()}"


def _shard(format: str, texts: list[str]) -> bytes:
    if format == "tar":
        return files.tar((f"{text.split()[0]}.text", text.encode()) for text in texts)
    if format == "tfrecord":
        return files.tfrecord(text.encode() for text in texts)
    rows = [{"text": text} for text in texts]
    return files.json_lines(rows) if format == "jsonl" else files.parquet(rows)


def _text_in(sample: Any) -> str:
    text = sample["text"] if isinstance(sample, dict) else sample
    return text if isinstance(text, str) else text.decode()


def _with_draw(texts: list[str]) -> list[str]:
    return [f"{text}|{random.random()}" for text in texts]


@dataclass
class Remote(Case):
    url: str = field(repr=False)
    format: str
    sizes: list[int]  # the samples of each shard
    sample_bytes: int
    compressed: bool
    indexed: bool
    cache_bytes: int | None
    order: str  # "stored", "shuffled" or "streamed"
    world: int
    batch: int
    fault_rate: float
    draws: bool  # from the global generator, which no retry may touch

    is_remote = True

    @property
    def _names(self) -> list[str]:
        return [f"{place}.{self.format}" + ".gz" * self.compressed for place in range(len(self.sizes))]

    def _pipeline(self, rank: int, cache: fl.ShardCache | None) -> fl.Pipeline:
        options: dict[str, Any] = {"stream": True} if self.order == "streamed" else {"shuffle_bytes": 6 << 20}
        source = getattr(fl, _SOURCES[self.format])
        samples = source([f"{self.url}/{name}" for name in self._names], cache=cache, **options)
        if self.order == "shuffled":
            samples = samples.shuffle()
        if self.world > 1:
            samples = samples.shard(rank, self.world, tail="keep")
        batches = samples.map(_text_in).batch(self.batch)
        return batches.map(_with_draw) if self.draws else batches

    def loader(self) -> fl.Loader:
        cache = fl.ShardCache(self.folder / "cache", self.cache_bytes) if self.cache_bytes else None
        return fl.Loader(self._pipeline(0, cache), **self.options)

    def _shards(self) -> list[list[str]]:
        numbers = itertools.count()
        return [[_text(next(numbers), self.sample_bytes) for _ in range(size)] for size in self.sizes]

    def write_files(self) -> None:
        for name, texts in zip(self._names, self._shards()):
            content = _shard(self.format, texts)
            (self.folder / name).write_bytes(gzip.compress(content, 1) if self.compressed else content)
        if self.indexed:
            fl.make_index([self.folder / name for name in self._names])

    def expected(self) -> list[Epoch]:
        """The store begins to fail once this is known."""
        found: list[str] = []
        options = {name: self.options[name] for name in ("seed", "max_errors")}
        for rank in reversed(range(self.world)):
            with fl.Loader(self._pipeline(rank, None), workers=0, **options) as loader:
                epochs = epochs_of(loader, self.epochs, lambda batches: found.extend(itertools.chain(*batches)))
        wanted = list(itertools.chain(*self._shards())) * self.epochs
        found = [text.partition("|")[0] for text in found]
        assert sorted(found) == sorted(wanted), "the ranks together did not get each sample once in each epoch"
        (self.folder / "rate").write_text(str(self.fault_rate))
        (self.folder / "rate").rename(self.folder / server.RATE)
        return epochs


def generate(rng: random.Random, setting: Setting) -> Case:
    format = rng.choice(list(_SOURCES))
    is_large = rng.random() < 0.1  # so that a shard has several blocks
    workers = any_workers(rng)
    return Remote(
        setting.folder,
        loader_options(rng, setting, workers),
        epochs=rng.randint(1, 3),
        url=setting.url,
        format=format,
        sizes=[rng.choice([1, 20, 45]) for _ in range(rng.randint(2, 3 if is_large else 9))],
        sample_bytes=100_000 if is_large else rng.choice([10, 3000]),
        compressed=format != "parquet" and rng.random() < 0.25,
        indexed=rng.random() < 0.6,
        cache_bytes=rng.choice([None, None, 200_000, 1 << 30]),
        order=rng.choice(["stored", "shuffled", "shuffled", "shuffled" if format == "parquet" else "streamed"]),
        world=rng.choice([1, 1, 2]),
        batch=rng.choice([2, 7]),
        fault_rate=rng.choice([0.05, 0.2, 0.4]),
        draws=setting.is_alone and not isinstance(workers, fl.Threads),
    )
