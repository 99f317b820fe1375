"""Snapshots in the form in which worker processes take them: a few pieces of shared memory.

`snapshot/` decides what travels. This puts that where every worker can map it, so that a snapshot is written once
however many workers there are, and is still there for one that replaces another.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.ipc.memory import SharedMemory
from feedline.snapshot import capture
from feedline.snapshot.lending import Lender
from feedline.snapshot.packed import Packer
from feedline.snapshot.shared_arrays import SharedArrays
from feedline.tasks.program import Program
from feedline.tasks.substitution import with_sources
from feedline.workers import serve
from feedline.workers.environment import Environment
from feedline.workers.per_worker import PerWorker
from feedline.workers.pool import Snapshot


class Part(NamedTuple):
    """One piece of a snapshot's shared memory."""

    tag: tuple[int, int, int]  # its kind, its size, and a number that no other memory of that kind has
    memory: SharedMemory
    stamps: NDArray[np.int64] | None = None  # of the shared arrays; no other part is ever written over


@dataclass(eq=False)
class PickledSnapshot(Snapshot):
    """A snapshot for clean workers.

    Attributes:
        program: The original, by which the user's process lays out tasks and names errors.
        classes: The script's classes that it holds, by token.
        environment: What a worker enters before it unpickles anything.
        imports: The installed modules that the spawner may as well import for all workers at once.
        parts: Its shared memory.
    """

    program: Program
    classes: dict[int, type]
    environment: Environment
    imports: list[str]
    parts: list[Part]  # in the order in which a worker needs them


class Snapshots:
    """Takes one for each pass of a loader, out of as much of the last one as it can."""

    def __init__(self, remote: bool = False) -> None:
        """With `remote`, the workers are on other machines."""
        self._lender = Lender(remote)
        self._arrays, self._packer = SharedArrays(), Packer()
        self._pickle: Part | None = None

    def take(self, program: Program, settle: Callable[[], None], prelude: object = None) -> PickledSnapshot:
        """Take the snapshot for one pass.

        Args:
            program: The pass's program.
            settle: Returns when no task of an earlier snapshot is running any more.
            prelude: What a worker is to unpickle before anything of the user's.
        """
        with self._lender.lending():
            captured = capture.pack(self._with_packed_lists(program), program.roots)
        arrays = self._arrays
        # What `per_worker` made outlives its pass, and may hold views of the shared arrays.
        layout = arrays.store(captured.arrays, None if PerWorker.__module__ in captured.homes else settle)
        parts = [Part((serve.SEALED, each.memory.size, each.number), each.memory) for each in captured.sealed]
        if arrays.memory is not None:
            tag = serve.ARRAYS, arrays.memory.size, arrays.version
            parts.insert(0, Part(tag, arrays.memory, arrays.stamps.copy()))
        parts.append(self._part_for(pickle.dumps((prelude, captured.contents, layout), pickle.HIGHEST_PROTOCOL)))
        overlap = ["feedline.workers.overlap"] * program.starts_calls_ahead
        return PickledSnapshot(program, captured.classes, Environment.current(), captured.imports + overlap, parts)

    def _with_packed_lists(self, program: Program) -> Program:
        pairs = zip(program.sources, self._packer.pack([source.data for source in program.sources]))
        packed = {source: source.reading(data, is_fresh=True) for source, data in pairs if data is not source.data}
        return with_sources(program, packed)

    def _part_for(self, pickled: bytes) -> Part:
        """The last pickle's memory serves again if the bytes are the same."""
        last = self._pickle
        if last is not None and last.memory.size == len(pickled) and pickled.startswith(last.memory.view):
            return last
        self._pickle = Part((serve.LOAD, len(pickled), last.tag[2] + 1 if last else 0), SharedMemory(len(pickled)))
        self._pickle.memory.view[:] = pickled
        return self._pickle
