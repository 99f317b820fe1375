"""`workers="auto"` beside fixed settings and the peers, overlapping calls, stragglers, and what the loader costs."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import CORES, Contender, Probe, Target, Workload, grid
from benchmarks.peers import peer
from benchmarks.support.batching import collate
from benchmarks.support.datasets import WAIT, Rows, Scaled, Sized, Texts, Waiting
from benchmarks.support.ours import Describe, feedline, shuffled_source
from benchmarks.support.photographs import Photographs
from benchmarks.support.server import Server

IN_FLIGHT, BATCH, SETTLING = 256, 32, 3
SMALL, LARGE = partial(Rows, 100_000, 32), partial(Scaled, 2048, (3, 224, 224))
STEP = 0.028  # a little more than two workers need for a batch of stragglers


class Remote(Sized):
    """Each process opens a session of its own."""

    def __init__(self, length: int, url: str) -> None:
        super().__init__(length)
        self.url, self.session = url, None

    async def fetch(self, index: int) -> tuple[np.ndarray, int]:
        import aiohttp

        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with self.session.get(f"{self.url}/{index}") as response:
            return np.frombuffer(await response.read(), np.uint8), index


def remote(length: int, servers: list[Server] = []) -> Remote:  # noqa: B006  # which keeps them running
    servers.append(Server(WAIT))
    return Remote(length, servers[-1].url)


def fixed(pipeline: Describe, workers: Iterable[int], name: str = "fixed") -> Contender:
    return dataclasses.replace(feedline(pipeline, name), role="peer", best=grid(workers=workers))


def overlapping(function: Callable[[Any], Any], name: str = "feedline") -> Contender:
    """`IN_FLIGHT` calls in all."""

    def build(data: Any) -> Any:
        import feedline as fl

        samples = fl.source(range(len(data))).map(function(data), concurrency=IN_FLIGHT // CORES)
        return fl.Loader(samples.batch(BATCH), workers=CORES, seed=0)

    return Contender(name, build, role="feedline", imports=["feedline"])


def spdl(function: Callable[[Any], Any], name: str = "spdl", by: Iterable[str] = ("sample", "batch")) -> Contender:
    """With its results in any order, which is its faster way. By "batch", one call gathers a batch's `async` ones."""

    def build(data: Any, by: str) -> Any:
        from benchmarks.peers.spdl import Overlapping

        data.session = None  # that of an earlier pipeline went with its event loop
        return Overlapping(range(len(data)), function(data), IN_FLIGHT, BATCH, collate, by)

    return Contender(name, build, imports=["spdl.pipeline"], best=grid(by=by))


def against_fixed(name: str, title: str, data: Callable[[], Any], batch_size: int) -> Workload:
    pipeline = shuffled_source(batch_size)
    contenders = [feedline(pipeline), fixed(pipeline, range(1, CORES + 3))]
    return Workload(f"auto-{name}", title, data, contenders, [Target(0.9)])


WORKLOADS = [
    against_fixed("small", "32 floats and a label, batch 256", SMALL, 256),
    against_fixed("large", "3x224x224 floats, batch 64", LARGE, 64),
    against_fixed("tokens", "Pure-Python tokenising, batch 32", partial(Texts, 2048), 32),
    against_fixed("jpeg", "JPEGs with Pillow, batch 16", partial(Photographs, 512), 16),
    Workload(
        "waiting",
        "10 ms of waiting for each sample, batch 32",
        partial(Waiting, 200_000),
        [
            feedline(shuffled_source(BATCH)),
            fixed(shuffled_source(BATCH), [64, 128, 256]),
            peer("torch", BATCH, grid(collate=["numpy"], workers=[CORES], prefetch=[2])),
            peer("grain", BATCH, grid(threads=[32, 256], prefetch=[256])),
        ],
        [Target(10, over="torch"), Target(0.9, over="fixed")],
        settling=SETTLING,
    ),
    Workload(
        "concurrency",
        f"The same with {IN_FLIGHT} calls in flight; the ideal is {IN_FLIGHT / WAIT:,.0f}",
        partial(Waiting, 1_000_000),
        [
            overlapping(lambda data: data.__getitem__),
            overlapping(lambda data: data.fetch, "feedline, async"),
            spdl(lambda data: data.__getitem__, by=["sample"]),
            spdl(lambda data: data.fetch, "spdl, async"),
        ],
        [Target(1)],
        settling=SETTLING,
    ),
    Workload(
        "http",
        f"16 kB from an HTTP server on loopback that waits 10 ms, {IN_FLIGHT} in flight",
        partial(remote, 1_000_000),
        [overlapping(lambda data: data.fetch), spdl(lambda data: data.fetch)],
        [Target(1)],
        settling=SETTLING,
    ),
]


class Stragglers(Sized):
    """A millisecond of CPU for each sample, and a hundred for one in 200."""

    def __getitem__(self, index: int) -> int:
        end = time.thread_time() + (0.1 if index % 200 == 0 else 0.001)
        while time.thread_time() < end:
            pass
        return index


def seconds_waited(make_loader: Callable[[Any, list[int]], Iterable[Any]]) -> float:
    """After the first batch, over 200 steps, with the samples in one shuffled order for all."""
    data = Stragglers(200 * BATCH)
    batches, waited = iter(make_loader(data, np.random.default_rng(0).permutation(len(data)).tolist())), 0.0
    batch = next(batches)
    while batch is not None:
        time.sleep(STEP)
        began = time.perf_counter()
        batch = next(batches, None)
        waited += (time.perf_counter() - began) * (batch is not None)
    return waited


def with_feedline(data: Any, order: list[int]) -> Any:
    import feedline as fl

    return fl.Loader(fl.source(order).map(data.__getitem__).batch(BATCH))


def with_torch(prefetch: int, data: Any, order: list[int]) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(data, BATCH, sampler=order, num_workers=CORES, prefetch_factor=prefetch)


def cpu_when_blocked() -> float:
    """Of the workers, and of every thread of this process but the one that measures."""
    import feedline as fl

    with fl.Loader(fl.source(Rows(100_000, 32)).batch(256)) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(6)
        clocks = [(~child.pid << 3) | 2 for child in psutil.Process().children(recursive=True)]  # as Linux names them
        clocks += (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()[1:])
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(3)
        return 100 * (sum(map(time.clock_gettime, clocks)) - before) / 3


def share_of_steps(clock: Callable[[], float], data: Callable[[], Any], batch_size: int) -> float:
    """CPU time by this clock, while the consumer takes a batch every 10 ms."""
    import feedline as fl

    with fl.Loader(fl.source(data()).shuffle().repeat().batch(batch_size)) as loader:
        batches = (time.sleep(0.01) for _ in loader)
        list(itertools.islice(batches, 50))
        began, cpu = time.perf_counter(), clock()
        list(itertools.islice(batches, 384))
        return 100 * (clock() - cpu) / (time.perf_counter() - began)


def cost_of_statistics() -> float:
    """On small samples with workers=0, where tasks are shortest, beside the same with the measuring cut out."""
    from unittest import mock

    import feedline as fl
    from feedline.engine.metrics import Metrics
    from feedline.workers.usage import TaskTimer, Usage

    loader, usage = fl.Loader(fl.source(Rows(25_600, 32)).shuffle().batch(256), workers=0), Usage()

    def seconds() -> float:
        began = time.process_time()
        for _ in loader:
            pass
        return time.process_time() - began

    ratios = []
    for _ in range(60):
        with (
            mock.patch.object(TaskTimer, "measure", lambda _, task, progress, execute: (execute(progress), usage)),
            mock.patch.multiple(Metrics, **dict.fromkeys(("record", "waited_since", "count_up_to"), lambda *_: None)),
        ):
            without = seconds()
        ratios.append(seconds() / without)
    return 100 * (float(np.median(ratios)) - 1)


def seconds_to_seek() -> float:
    """From `load_state_dict` to the batch at the billionth sample, in a loader whose workers are up."""
    import feedline as fl

    with fl.Loader(fl.source(range(10**10)).shuffle().map(abs).batch(100), seed=0) as loader:
        next(iter(loader))
        state = {**loader.state_dict(), "position": 10**7}
        began = time.perf_counter()
        loader.load_state_dict(state)
        next(iter(loader))
        return time.perf_counter() - began


PROBES = [
    Probe("stragglers", "Waiting for stragglers: feedline", partial(seconds_waited, with_feedline), "s"),
    Probe("stragglers-torch", "The same: torch", partial(seconds_waited, partial(with_torch, 2)), "s"),
    Probe(
        "stragglers-deep", "The same: torch, prefetch_factor=32", partial(seconds_waited, partial(with_torch, 32)), "s"
    ),
    Probe("blocked", "CPU of a blocked loader", cpu_when_blocked, "%", 0.01),
    *(
        Probe(
            f"{who}-{size}", f"CPU of the {who}, {size} batches", partial(share_of_steps, clock, *batches), "%", limit
        )
        for who, clock, limit in [("thread", time.thread_time, 3), ("process", time.process_time, None)]
        for size, batches in {"small": (SMALL, 256), "large": (LARGE, 64)}.items()
    ),
    Probe("statistics", "Cost of `stats()`", cost_of_statistics, "%", 2),
    Probe("seek", "Resuming at sample one billion", seconds_to_seek, "s", 0.1),
]
