"""SPDL with a continuous source, on its own threads or on a pool of forked processes."""

import asyncio
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from spdl.pipeline import PipelineBuilder

from benchmarks.harness import Epochs
from benchmarks.support.batching import Batches

# Forked workers inherit this, so that a task is a step number and not a pickle of the dataset.
_batches: Batches


def _load(step: int) -> Any:
    return _batches[step]


class Loader:
    def __init__(self, batches: Batches, *, prefetch: int, threads: int = 0, processes: int = 0) -> None:
        global _batches
        _batches = batches
        self.pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) if processes else None
        if self.pool:
            self.pool.submit(int).result()  # Forks now, before SPDL has started a thread.
        self.pipeline = (
            PipelineBuilder()
            .add_source(Epochs(batches.next_epoch), continuous=True)
            # A process needs a second task waiting, or it idles while its result travels.
            .pipe(_load, concurrency=2 * processes or threads, executor=self.pool)
            .add_sink(prefetch)
            .build(num_threads=threads or 1)
        )
        self.pipeline.start()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipeline)

    def close(self) -> None:
        self.pipeline.stop()
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


build = Loader


class Overlapping:
    """Many calls at once, as SPDL is meant to be used for waiting."""

    def __init__(self, keys: range, function: Any, concurrency: int, batch_size: int, collate: Any, by: str) -> None:
        async def gather(start: int) -> Any:
            return collate(await asyncio.gather(*map(function, keys[start : start + batch_size])))

        if by == "batch":
            starts = PipelineBuilder().add_source(range(0, len(keys), batch_size))
            batches = starts.pipe(gather, concurrency=concurrency // batch_size)
        else:
            samples = PipelineBuilder().add_source(keys).pipe(function, concurrency=concurrency)
            batches = samples.aggregate(batch_size).pipe(collate)
        self.pipeline = batches.add_sink(16).build(num_threads=concurrency)
        self.pipeline.start()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipeline)

    def close(self) -> None:
        self.pipeline.stop()
