"""Generated pipelines of integers, with every operator, for clean and for forked workers."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from soak import stages
from soak.cases import Case, Epoch, Setting, epochs_of, loader_options, saved
from tests import generated

_STREAMS = ("stream", "shards")  # which can't be replayed


@dataclass
class Integers(Case):
    source: str
    count: int
    operators: list[tuple[str, int]]
    pace: str  # how its samples take their time
    cache: str | None
    width: int  # of each sample's array
    regroup: str | None  # which makes those arrays travel both ways
    batch: int | None
    shard: tuple[int, int, Any] | None
    earlier_world: int | None  # the size of the job that began the first epoch

    @property
    def is_stream(self) -> bool:
        return self.source in _STREAMS

    @property
    def is_tuned(self) -> bool:
        return self.pace == "tuned"

    def loader(self) -> fl.Loader:
        return fl.Loader(self._pipeline(self.folder, self.shard, slow=True), **self.options)

    def expected(self) -> list[Epoch]:
        with self._inline(self.shard) as loader:
            if self.shard and self.earlier_world:
                with self._inline((0, self.earlier_world, self.shard[2])) as earlier:
                    list(itertools.islice(earlier, min(3, len(earlier) // 2)))
                    loader.load_state_dict(saved(earlier))
            return epochs_of(loader, self.epochs)

    def _inline(self, shard: tuple[int, int, Any] | None) -> fl.Loader:
        (folder := self.folder / "inline").mkdir(exist_ok=True)
        options = {name: self.options[name] for name in ("seed", "max_errors")}
        return fl.Loader(self._pipeline(folder, shard, slow=False), workers=0, **options)

    def _pipeline(self, folder: Path, shard: tuple[int, int, Any] | None, slow: bool) -> fl.Pipeline:
        source = _source(self.source, self.count, folder / "readers", 0.001 * (slow and self.pace == "slow reader"))
        pipeline = _paced(source, self.pace, slow)
        if self.cache:
            pipeline = pipeline.cache(folder / "cache", "1") if self.cache == "disk" else pipeline.cache()
        for name, n in self.operators:
            if not (name == "skip" and pipeline._traits.shuffled):
                pipeline = generated.OPERATORS[name][0](pipeline, n)
        if width := self.width:
            pipeline = pipeline.map(lambda x: stages.inflate(x, width))
        if self.regroup:
            pipeline = _REGROUPS[self.regroup](pipeline)
        if shard:
            pipeline = pipeline.shard(shard[0], shard[1], tail=shard[2])
        return pipeline.batch(self.batch) if self.batch else pipeline


_REGROUPS: dict[str, Callable[[fl.Pipeline], fl.Pipeline]] = {
    "filter": lambda pipeline: pipeline.filter(lambda sample: sample["id"] % 5),
    "window": lambda pipeline: pipeline.flat_map(lambda sample: [sample]).shuffle(12).map(dict),
}


def _source(name: str, count: int, readers: Path, seconds: float) -> fl.Pipeline:
    if name == "stream":
        return fl.stream(lambda: stages.announced(readers, range(count), seconds))
    if name == "shards":
        shards = 2 + count % 19
        return fl.stream(lambda shard: stages.announced(readers, range(shard, count, shards), seconds), shards=shards)
    if name == "table":  # large enough to be shared with the workers
        return fl.source(np.arange(count)[:, None] + np.zeros(512, np.int64)).map(lambda row: int(row[-1]))
    return generated.SOURCES[name](count)


def _paced(pipeline: fl.Pipeline, pace: str, slow: bool) -> fl.Pipeline:
    seconds = 0.001 * slow
    if pace == "async":
        return pipeline.map(functools.partial(stages.doze, seconds=seconds), concurrency=6)
    if pace == "tuned":
        return pipeline.map(lambda x: stages.wait_or_compute(x, 8 * seconds))
    if pace in ("quick", "slow reader"):
        return pipeline
    return pipeline.map(lambda x: stages.dawdle(x, seconds), concurrency=4 if pace == "overlapped" else 1)


_MERGING = 500, 1500  # samples, enough for short tasks to be merged
_SEEKABLE = ["map", "take", "repeat", "enumerate", "shuffle", "random_map", "zip", "sample", "stratify"]


def clean(rng: random.Random, setting: Setting) -> Case:
    return _generate(rng, setting, rng.choice([1, 2, 2, 2, 3, 3, 4, "auto", "auto", 0, fl.Threads(3)]))


def forked(rng: random.Random, setting: Setting) -> Case:
    return _generate(rng, setting, fl.Forked(rng.choice([1, 2, 2, 3, 4])))


def _generate(rng: random.Random, setting: Setting, workers: Any) -> Case:
    tuned, resized = workers == "auto" and rng.random() < 0.15, rng.random() < 0.12
    shard = None
    if resized or rng.random() < 0.15:
        shard = rng.randrange(2), rng.choice([2, 3]), rng.choice(["keep", "drop"])
    banned = set()
    if isinstance(workers, fl.Threads) or (workers == 0 and not setting.is_alone):
        banned.add("globals")
    if shard and shard[2] == "drop":
        banned.add("failing")
    names = [name for name in (_SEEKABLE if resized else sorted(generated.OPERATORS)) if name not in banned]
    pace = "tuned" if tuned else rng.choice(["quick", "slow reader", "uneven", "overlapped", "async"])
    width = 0 if tuned else rng.choice([0, 0, 4, 700, 2500])
    options = loader_options(rng, setting, workers)
    source = rng.choice(["source", "arrays", "table", *(() if resized else ("order", "shards", *_STREAMS))])
    return Integers(
        setting.folder,
        source=source,
        count=1000 if tuned else rng.choice([0, 1, 30, 60, *(_MERGING if pace == "quick" else (120, 200))]),
        operators=[(rng.choice(names), rng.randint(1, 5)) for _ in range(rng.randint(0, 1 if tuned else 3))],
        pace=pace,
        cache=None if source == "order" else rng.choice([None] * 8 + ["memory", "disk"]),
        width=width,
        regroup=rng.choice([None, None, *_REGROUPS]) if width and not resized else None,
        batch=rng.choice([None, 1, 4, 4, 9, 16]),
        shard=shard,
        earlier_world=rng.choice([1, 4]) if resized else None,
        epochs=1 if tuned else rng.randint(1, 3),
        options=options,
    )
