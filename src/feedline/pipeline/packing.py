"""Token sequences packed into rows of one length."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StructureError
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.flows import Chunks, Filtered, Flow, Runner
from feedline.pipeline.run import Item
from feedline.pipeline.stacking import exact_pad

Sequences = dict[str, NDArray[Any]]

_ADDED = ("segment_ids", "positions")


def as_sequences(element: Any) -> Sequences:
    """Checks an element in its worker, where an error can name it."""
    named = element if isinstance(element, Mapping) else {"tokens": element}
    sequences = {name: np.asarray(sequence) for name, sequence in named.items()}
    shapes = {array.shape for array in sequences.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1 or any(a.dtype.kind not in "biuf" for a in sequences.values()):
        found = {name: f"{array.dtype} of shape {array.shape}" for name, array in sequences.items()}
        raise StructureError(f"pack takes a sequence of numbers, or a dict of equally long ones, but got {found}")
    if clash := sequences.keys() & _ADDED:
        raise StructureError(f"pack adds {sorted(clash)} itself: remove or rename yours")
    return sequences


class _Row:
    def __init__(self, length: int) -> None:
        self.room = length
        self.samples: list[Any] = []
        self.pieces: list[Sequences] = []
        self.sizes: list[int] = []

    def add(self, sample: Any, sequences: Sequences, start: int, size: int) -> None:
        self.samples.append(sample)
        self.pieces.append({name: array[start : start + size] for name, array in sequences.items()})
        self.sizes.append(size)
        self.room -= size

    def finish(self, pad: Any) -> Item:
        row = {name: np.concatenate([piece[name] for piece in self.pieces]) for name in self.pieces[0]}
        row["segment_ids"] = np.repeat(np.arange(1, len(self.sizes) + 1, dtype=np.int32), self.sizes)
        row["positions"] = np.concatenate([np.arange(size, dtype=np.int32) for size in self.sizes])
        if self.room:
            for name, array in row.items():
                fill = 0 if name in _ADDED else pad.get(name, 0) if isinstance(pad, Mapping) else pad
                row[name] = np.concatenate([array, np.full(self.room, exact_pad(fill, array.dtype, name))])
        return self.samples, row


class Pack(Filtered):
    """Keeps the order. With `split_all` every row but the last is full; otherwise only overlong sequences are split."""

    def __init__(self, child: Flow, length: int, pad: Any, split_all: bool) -> None:
        super().__init__(child, None)
        self._found: bool | None = None  # whether the last chunk had a token; None if it had no sequence
        self.row_length, self.pad, self.split_all = length, pad, split_all

    def chunks(self, runner: Runner, key: int) -> Chunks:
        with contextlib.closing(super().chunks(runner, key)) as chunks:
            for rows in chunks:
                if not self.finite and self._found is not None:
                    runner.note_output(f"pack({self.row_length})", self._found)
                yield rows

    def transform(self, chunks: Chunks, key: int) -> Chunks:
        row, names = _Row(self.row_length), None
        failures: list[Failure] = []

        def close_row() -> Iterator[Item]:
            nonlocal row, failures
            if row.sizes or failures:
                samples, packed = row.finish(self.pad) if row.sizes else ([], NOTHING)
                yield samples, Flawed(packed, failures) if failures else packed
            row, failures = _Row(self.row_length), []

        for chunk in chunks:
            rows: list[Item] = []
            room = row.room
            for sample, sequences in chunk:
                if type(sequences) is Flawed:
                    failures += sequences.failures
                    if (sequences := sequences.value) is NOTHING:
                        if len(failures) >= self.row_length:  # or an endless run of failures would never surface
                            rows += close_row()
                        continue
                names = names or sequences.keys()
                if sequences.keys() != names:
                    yield rows
                    raise StructureError(f"sample {sample!r} has keys {list(sequences)}, the first had {list(names)}")
                start, stop = 0, len(next(iter(sequences.values())))
                if row.room < stop <= self.row_length and not self.split_all:
                    rows += close_row()
                while start < stop:
                    size = min(row.room, stop - start)
                    row.add(sample, sequences, start, size)
                    start += size
                    if not row.room:
                        rows += close_row()
            self._found = (bool(rows) or room != row.room) if chunk else None
            yield rows
        yield list(close_row())
