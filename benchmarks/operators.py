"""Each operator on samples that cost next to nothing to make, so that the operator is the cost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Target, Workload
from benchmarks.peers import by_hand
from benchmarks.support import by_hand as hand
from benchmarks.support.by_hand import BATCH, BOUNDARIES, ROW, WINDOW
from benchmarks.support.datasets import Documents, Ragged, Sharded, halves, jitter, length_of, standardise
from benchmarks.support.ours import Describe, feedline

LENGTH = 100_000


def operator(
    name: str, title: str, pipeline: Describe, share: Callable[..., Any], data: Any = None, **options: Any
) -> Workload:
    contenders = [feedline(pipeline), *by_hand(share)]
    return Workload(name, title, data or partial(Sharded, LENGTH, 128), contenders, [Target(1)], **options)


def shuffled(fl: Any, data: Any) -> Any:
    return fl.source(data).shuffle()


def parts(fl: Any, data: Any) -> list[Any]:
    return [fl.source(data).take(LENGTH // 4), fl.source(data).skip(LENGTH // 4)]


def streamed(fl: Any, data: Sharded) -> Any:
    return fl.stream(data.read_shard, shards=data.SHARDS)


def first_tokens(batch: dict[str, np.ndarray]) -> np.ndarray:
    return batch["tokens"][(batch["positions"] == 0) & (batch["segment_ids"] > 0)]


WORKLOADS = [
    operator(
        "random-map", "`random_map`", lambda *given: shuffled(*given).random_map(jitter).batch(BATCH), hand.random_map
    ),
    operator(
        "batch-map",
        "`map` after `batch`",
        lambda *given: shuffled(*given).batch(BATCH).map(standardise),
        hand.batch_map,
    ),
    operator(
        "concat",
        "`concat`, shuffled",
        lambda fl, data: fl.concat(parts(fl, data)).shuffle().batch(BATCH),
        hand.shuffled,
    ),
    operator(
        "mix",
        "`mix` of shuffled parts",
        lambda fl, data: fl.mix([part.shuffle() for part in parts(fl, data)], [1, 3], until="all").batch(BATCH),
        hand.shuffled,
    ),
    operator(
        "flat-map",
        "`flat_map`, two from each",
        lambda *given: shuffled(*given).flat_map(halves).batch(BATCH),
        hand.flat_map,
        expected=lambda data: np.arange(2 * len(data)),
    ),
    operator("shards", "A stream of eight shards", lambda *given: streamed(*given).batch(BATCH), hand.stream),
    operator(
        "window",
        "The same, through a window",
        lambda *given: streamed(*given).shuffle(WINDOW).batch(BATCH),
        hand.window,
    ),
    operator(
        "bucket",
        "`bucket`, 16 to 512 tokens",
        lambda *given: shuffled(*given).bucket(length_of, BOUNDARIES, BATCH, pad=0),
        hand.bucket,
        partial(Ragged, LENGTH // 2, 512, dtype=np.int32),
    ),
    operator(
        "pack",
        "`pack`, 16 to 512 tokens",
        lambda *given: shuffled(*given).pack(ROW).batch(8),
        hand.pack,
        partial(Documents, LENGTH // 2, 512),
        ids=first_tokens,
    ),
]
