"""The inside of a contender's process: it does what the runner asks, and is idle in between."""

import contextlib
import gc
import importlib
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Setting
from benchmarks.support.consumer import consume_epoch, read_every_page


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

    def probe(self, suite: str, name: str) -> float:
        return _named(importlib.import_module(suite).PROBES, name).measure()

    def prepare(self, suite: str, workload: str, contender: str) -> None:
        self.workload = _named(importlib.import_module(suite).WORKLOADS, workload)
        self.contender = _named(self.workload.contenders, contender)
        for module in self.contender.imports:
            importlib.import_module(module)
        self.data = self.workload.data()
        self.expected_counts = np.bincount(self.workload.expected(self.data))
        self.bytes_before = _bytes_held()

    def megabytes(self) -> float:
        """What the loader has added to the dataset and the imports."""
        return (_bytes_held() - self.bytes_before) / 1e6

    def start(self, setting: Setting) -> float:
        """Builds the loader, warms it up with one epoch, and gives the seconds from building to the first batch."""
        self.close()
        self.setting = setting
        began = time.perf_counter()
        self.loader = self.contender.build(self.data, **setting)
        if self.workload.settling:
            next(self._noting_first_arrival())
            self.close()
        else:
            self._consume(self._noting_first_arrival())
        return self.first_arrival - began

    def turn(self, seconds: float) -> float:
        """Runs whole epochs for at least `seconds`, and gives the samples a second."""
        if self.workload.settling:
            return self._sustained(max(seconds, self.workload.settling))
        if self.contender.works_ahead:
            self._consume(self.loader)
        began = time.perf_counter()
        samples = self._consume(self.loader)
        while (elapsed := time.perf_counter() - began) < seconds:
            samples += self._consume(self.loader)
        return samples / elapsed

    def _sustained(self, seconds: float) -> float:
        settled, arrivals, seen = time.perf_counter() + self.workload.settling, [], []
        self.loader = self.contender.build(self.data, **self.setting)
        for batch in self.loader:
            read_every_page(batch)
            if (now := time.perf_counter()) >= settled:
                arrivals.append(now)
                seen.append(np.array(self.workload.ids(batch)))
            if now >= settled + seconds:
                break
        self.close()
        # From the end of a pause to the end of another, as batches may come in bursts.
        gaps = np.diff(arrivals)
        first, *_, last = np.flatnonzero(gaps >= np.sort(gaps)[-4:].min() / 2) + 1
        ids = np.concatenate(seen[first:last])
        if len(np.unique(ids)) < len(ids):
            raise ValueError("a sample came twice")
        return len(ids) / (arrivals[last] - arrivals[first])

    def close(self) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()
        self.loader = ()
        gc.collect()

    def _consume(self, batches: Iterable[Any]) -> int:
        return consume_epoch(batches, self.workload.ids, self.expected_counts)

    def _noting_first_arrival(self) -> Iterator[Any]:
        for number, batch in enumerate(self.loader):
            if number == 0:
                self.first_arrival = time.perf_counter()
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
