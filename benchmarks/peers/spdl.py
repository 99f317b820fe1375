"""SPDL with a continuous source, on its own threads or on a pool of forked processes."""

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
