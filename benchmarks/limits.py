"""What feedline costs to start and to keep, and how fast it deals with workers that die or stick."""

import itertools
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

import feedline as fl
from benchmarks.harness import Probe
from benchmarks.support.datasets import Rows

FEW_WORKERS, MANY_WORKERS = 2, 6


def import_seconds() -> float:
    """In a new interpreter, so NumPy's import counts too."""
    script = "import time; began = time.perf_counter(); import feedline; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def first_batch_seconds(*shape: int) -> float:
    data = Rows(*shape)
    began = time.perf_counter()
    with fl.Loader(fl.source(data).shuffle().batch(256), seed=0) as loader:
        next(iter(loader))
        return time.perf_counter() - began


def megabytes_after_a_pass(pipeline: Any, workers: int) -> float:
    """Of this process and all below it. Proportional set sizes add up to each shared page counted once."""
    with fl.Loader(pipeline, seed=0, workers=workers) as loader:
        for _ in loader:
            pass
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 1e6


def megabytes_per_worker(make_pipeline: Callable[[], Any]) -> float:
    pipeline = make_pipeline()
    # The first pass only settles this process's own heap, whose growth is no worker's.
    _, few, many = (megabytes_after_a_pass(pipeline, count) for count in (FEW_WORKERS, FEW_WORKERS, MANY_WORKERS))
    return (many - few) / (MANY_WORKERS - FEW_WORKERS)


def gigabyte_array() -> Any:
    return fl.source(Rows(62_500, 4000)).shuffle().map(lambda sample: sample[0].max()).batch(256)


def two_million_paths() -> Any:
    paths = [f"/data/train/n{index % 1000:08d}/image_{index:08d}.jpeg" for index in range(2_000_000)]
    return fl.source(paths).shuffle().map(len).batch(1024)


def slow_process_id(_: int) -> int:
    time.sleep(0.005)
    return os.getpid()


def seconds_to_notice_a_death() -> float:
    """From SIGKILL to the warning that the worker is being replaced."""
    noticed = []
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", RuntimeWarning)
    warnings.showwarning = lambda *_: noticed.append(time.perf_counter())
    with fl.Loader(fl.source(range(2000)).map(slow_process_id).batch(4), seed=0, workers=2) as loader:
        batches = iter(loader)
        worker = int(next(batches)[0])
        killed = time.perf_counter()
        os.kill(worker, signal.SIGKILL)
        for _ in batches:
            if noticed:
                return noticed[0] - killed
    raise RuntimeError("the pass ended with no warning of the worker's death")


def stick_after_the_first(index: int) -> int:
    """The worst case: deaf to SIGTERM, in a native loop that never lets go of the GIL."""
    if index == 0:
        return index
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return sum(itertools.repeat(0))


def seconds_to_close_when_stuck() -> float:
    with fl.Loader(fl.source(np.arange(100)).map(stick_after_the_first).batch(1), seed=0, workers=2) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.5)  # For both workers to get stuck.
        began = time.perf_counter()
        loader.close()
        return time.perf_counter() - began


PROBES = [
    Probe("import", "`import feedline`", import_seconds, "s", 0.2),
    Probe("first-batch", "First batch, 13 MB dataset", partial(first_batch_seconds, 100_000, 32), "s", 0.5),
    Probe("first-batch-large", "First batch, 188 MB dataset", partial(first_batch_seconds, 60_000, 28, 28), "s", 0.5),
    Probe("array-memory", "Each further worker, 1 GB array", partial(megabytes_per_worker, gigabyte_array), "MB", 30),
    Probe("paths-memory", "Each further worker, 2M paths", partial(megabytes_per_worker, two_million_paths), "MB", 30),
    Probe("death", "Noticing a killed worker", seconds_to_notice_a_death, "s", 0.1),
    Probe("close", "`close()` with stuck workers", seconds_to_close_when_stuck, "s", 1),
]
