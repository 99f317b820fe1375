"""The inside of a contender's process: it does what the runner asks, and is idle in between."""

import contextlib
import copy
import gc
import importlib
import pickle
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Setting
from benchmarks.support.consumer import consume_epoch

CHECKED_BATCHES = 4


def _named(items: Iterable[Any], name: str) -> Any:
    return next(item for item in items if item.name == name)


def _bytes_held() -> int:
    """By this process and all below it, with each shared page counted once, and none of the libraries' files."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(OSError):  # it has just ended, or this is not Linux
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", text))) << 10
    return total


class Subject:
    """Each public method is a request that the runner can make."""

    loader: Iterable[Any] = ()

    def prepare(self, suite: str, workload: str, contender: str) -> None:
        self.workload = _named(importlib.import_module(suite).WORKLOADS, workload)
        self.contender = _named(self.workload.contenders, contender)
        for module in self.contender.imports:
            importlib.import_module(module)
        self.data = self.workload.data()
        if self.contender.convert:
            self.contender.convert(self.data)
        self.train = self.workload.model() if self.workload.model else None
        self.training_seconds = 0.0
        self.expected_counts = np.bincount(self.workload.expected(self.data))
        self.bytes_before = _bytes_held()

    def megabytes(self) -> float:
        """What the loader has added to the dataset and the imports."""
        return (_bytes_held() - self.bytes_before) / 1e6

    def start(self, setting: Setting) -> tuple[float, float]:
        """Builds the loader and runs an epoch. Gives the fields of a `Start`."""
        began = time.perf_counter()
        self.loader = self.contender.build(self.data, **setting)
        samples = self._consume(self._noting_first_batches())
        figures = self.first_arrival - began, samples / (time.perf_counter() - began)
        # They wait on disk until after the turns, so that neither they nor their check add to the memory.
        self.put_aside = tempfile.TemporaryFile()  # noqa: SIM115
        pickle.dump(self.first_batches, self.put_aside)
        self.first_batches.clear()
        return figures

    def check(self) -> None:
        if self.workload.check:
            self.put_aside.seek(0)
            self.workload.check(self.data, pickle.load(self.put_aside))

    def turn(self, seconds: float) -> tuple[float, float, float]:
        """Runs whole epochs for at least `seconds`. Gives the fields of a `Turn`."""
        if self.contender.works_ahead:
            self._consume(self.loader)
        self.training_seconds = 0.0
        cpu_before, began = self.workload.trainer_seconds(self.data), time.perf_counter()
        samples = self._consume(self.loader)
        while (elapsed := time.perf_counter() - began) < seconds:
            samples += self._consume(self.loader)
        cpu_seconds = self.workload.trainer_seconds(self.data) - cpu_before
        return samples / elapsed, 1e6 * cpu_seconds / samples, 1 - self.training_seconds / elapsed

    def close(self) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()
        self.loader = ()
        gc.collect()

    def _consume(self, batches: Iterable[Any]) -> int:
        if self.train:
            batches = self._training_on(batches)
        return consume_epoch(batches, self.workload.ids, self.expected_counts)

    def _training_on(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            began = time.perf_counter()
            self.train(batch)
            self.training_seconds += time.perf_counter() - began
            yield batch

    def _noting_first_batches(self) -> Iterator[Any]:
        self.first_batches: list[Any] = []
        for number, batch in enumerate(self.loader):
            if number == 0:
                # A loader that hands its batches straight to a model has to note the time itself.
                self.first_arrival = getattr(self.loader, "first_arrival", 0) or time.perf_counter()
            if number < CHECKED_BATCHES and self.workload.check:
                self.first_batches.append(copy.deepcopy(batch))  # Some loaders fill their buffers again.
            yield batch


def serve(runner: Connection) -> None:
    subject = Subject()
    while True:
        try:
            request, arguments = runner.recv()
        except EOFError:
            return subject.close()
        try:
            runner.send((getattr(subject, request)(*arguments), None))
        except Exception:
            runner.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
