"""Snapshots in the form in which worker processes take them: a few segments of shared memory."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.tasks.program import Program
from feedline.transport import shipping
from feedline.transport.lending import Lender
from feedline.transport.memory import Segment
from feedline.transport.packed import Packer
from feedline.transport.shelf import Shelf
from feedline.workers import serve
from feedline.workers.environment import Environment
from feedline.workers.per_worker import PerWorker
from feedline.workers.pool import Snapshot


class Part(NamedTuple):
    tag: tuple[int, int, int]  # its kind, its size, and a number that no other segment of that kind has
    segment: Segment
    stamps: NDArray[np.int64] | None = None  # the shelf's; no other part is ever written over


@dataclass(eq=False)
class Shipped(Snapshot):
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
        self._shelf, self._packer = Shelf(), Packer()
        self._pickle: Part | None = None

    def take(self, program: Program, settle: Callable[[], None], prelude: object = None) -> Shipped:
        """A worker unpickles `prelude` before anything of the user's."""
        with self._lender.lending():
            for source, data in zip(program.sources, self._packer.pack([source.data for source in program.sources])):
                source.hold(data)
            packing = shipping.pack(program, program.roots)
        shelf = self._shelf
        # What `per_worker` made outlives its pass, and may hold views of the shelf.
        layout = shelf.store(packing.arrays, None if PerWorker.__module__ in packing.homes else settle)
        parts = [Part((serve.SEALED, each.segment.size, each.number), each.segment) for each in packing.sealed]
        if shelf.segment is not None:
            parts.insert(0, Part((serve.SHELF, shelf.segment.size, shelf.version), shelf.segment, shelf.stamps.copy()))
        parts.append(self._part_for(pickle.dumps((prelude, packing.shipment, layout), pickle.HIGHEST_PROTOCOL)))
        overlap = ["feedline.workers.overlap"] * program.starts_calls_ahead
        return Shipped(program, packing.classes, Environment.current(), packing.imports + overlap, parts)

    def _part_for(self, pickled: bytes) -> Part:
        last = self._pickle
        if last is not None and last.segment.size == len(pickled) and pickled.startswith(last.segment.view):
            return last
        self._pickle = Part((serve.LOAD, len(pickled), last.tag[2] + 1 if last else 0), Segment(len(pickled)))
        self._pickle.segment.view[:] = pickled
        return self._pickle
