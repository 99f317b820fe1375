"""The ranks of a distributed job on one machine, as one loader.

They are forked after the contender's imports, with the variables that torchrun sets. Each builds a loader of its own.
For an epoch, each reads all its batches, and sends back the first and the ids of the rest.
"""

import atexit
import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.support.consumer import read_every_page

Split = Callable[[Any], tuple[Any, Any]]
"""From a batch, its values and its ids."""


class Ranks:
    """Iterating gives an epoch as pairs of a value's bytes and ids, once every rank has its first batch."""

    def __init__(self, count: int, split: Split) -> None:
        self._meeting_place = tempfile.TemporaryDirectory()
        self._channels: list[Connection] = []
        self._processes = []
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe()
            self._channels.append(ours)
            process = multiprocessing.get_context("fork").Process(target=self._serve, args=(rank, count, theirs, split))
            process.start()
            theirs.close()
            self._processes.append(psutil.Process(process.pid))
        atexit.register(self._hang_up)
        self._answers()

    def load_with(self, build: Callable[[str], Iterable[Any]]) -> "Ranks":
        """Has each rank call `build` with a new, empty folder, which they share."""
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._tell(partial(build, self._folder.name))
        return self

    def close(self) -> None:
        """Drops the loaders and their folder. The ranks stay."""
        self._tell("close")
        self._answers()
        self._folder.cleanup()

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray]]:
        self._tell("epoch")
        yield from self._answers()
        rests = self._answers()
        if len({len(steps) for steps in rests}) > 1:
            raise ValueError(f"the ranks took unequal steps: {[len(steps) + 1 for steps in rests]}")
        yield from ((b"", np.concatenate(steps)) for steps in rests)

    def _tell(self, request: object) -> None:
        for channel in self._channels:
            channel.send(request)

    def _answers(self) -> list[Any]:
        answers = []
        for channel in self._channels:
            answers.append(channel.recv())
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def _hang_up(self) -> None:
        for channel in self._channels:
            channel.close()

    def _serve(self, rank: int, count: int, parent: Connection, split: Split) -> None:
        self._hang_up()
        atexit._clear()  # Those are the parent's. The loaders' own, which free shared memory, run below.
        try:
            _join_job(rank, count, Path(self._meeting_place.name))
            parent.send("ready")
            _obey(parent, split)
        except EOFError:
            pass
        except Exception as error:
            traceback.print_exc()
            parent.send(RuntimeError(f"rank {rank}: {error!r}"))
        atexit._run_exitfuncs()


def _join_job(rank: int, count: int, meeting_place: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if torch := sys.modules.get("torch"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", (meeting_place / "store").as_uri(), rank=rank, world_size=count)


def _obey(parent: Connection, split: Split) -> None:
    while True:
        loader = parent.recv()()
        while parent.recv() == "epoch":
            _read_epoch(loader, parent, split)
        del loader
        gc.collect()
        parent.send("closed")


def _read_epoch(loader: Iterable[Any], parent: Connection, split: Split) -> None:
    steps = []
    for batch in loader:
        values, ids = split(batch)
        read_every_page([values])
        steps.append(np.asarray(ids).astype(np.int64))
        if len(steps) == 1:
            parent.send((np.asarray(values[0]).tobytes(), steps[0]))
    parent.send(steps[1:])
