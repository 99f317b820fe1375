"""The object that the user holds, which `feedline.keras.dataset` returns.

Keras itself reads it through a `calls.Call`. The methods here serve everybody else: a callback that indexes it, a plain
loop over it, and a script that sets its epoch or reads an attribute of the dataset that it wraps.
"""

import operator
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from feedline.data.failures import NOTHING, Failure
from feedline.data.structure import is_list_of, map_leaves
from feedline.engine import EVERY, Pipeline, Reader, Reading


class Batches:
    """Batches for Keras, loaded in parallel. Attributes that it lacks are those of the dataset that it wraps."""

    source: Any
    reader: Reader
    seed_is_given: bool
    _by_index: "_ByIndex"

    # Anything more would start Keras's own pool on top of ours.
    workers, use_multiprocessing, max_queue_size = 1, False, 10

    def __init__(self, source: Any, reader: Reader, seed_is_given: bool) -> None:
        vars(self).update(source=source, reader=reader, seed_is_given=seed_is_given, _by_index=_ByIndex(reader))

    def __repr__(self) -> str:
        return f"feedline.keras.dataset({self.source!r})"

    def __reduce__(self) -> Any:
        raise TypeError("a feedline.keras.dataset owns processes: use its .source, which is what it wraps")

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict") and self.is_pipeline:  # a dataset's state is its own
            return getattr(self.reader, name)
        if name.startswith("__") or self.is_pipeline:
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.source, name, value)

    @property
    def is_pipeline(self) -> bool:
        return isinstance(self.source, Pipeline)

    @property
    def num_batches(self) -> int | None:
        """None if there is no end, or if the number is not known in advance."""
        return self.reader.facts().length

    def __len__(self) -> int:
        return len(self.reader)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        """A batch of the coming epoch. That is used up once its end has been announced and all of it read."""
        with self.reader.lock:
            return self.for_keras(self._by_index.read(operator.index(index)))

    def __iter__(self) -> Iterator[Any]:
        yield from map(self.for_keras, Reading(self.reader, self.reader.use_epoch()))

    def for_keras(self, batch: Any) -> Any:
        """Keras would take a pipeline's list of strings for a container of many inputs."""
        return map_leaves(_strings_as_array, batch) if self.is_pipeline else batch

    def on_epoch_begin(self) -> None:
        self._run_hook("on_epoch_begin")

    def on_epoch_end(self) -> None:
        self._run_hook("on_epoch_end")

    def _run_hook(self, name: str) -> None:
        with self.reader.lock:  # so that no snapshot sees half of its work
            self._by_index.end_epoch()
            if (hook := getattr(self.source, name, None)) is not None:
                hook()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch of the loader, and tell the dataset, if it has such a method too.

        Args:
            epoch: Its number, from 0.
        """
        with self.reader.lock:
            self.reader.set_epoch(epoch)
            if callable(own := getattr(self.source, "set_epoch", None)):
                own(epoch)

    @property
    def errors(self) -> list[Failure]:
        """What the latest pass has skipped under `max_errors`."""
        return self.reader.errors

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid."""
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _strings_as_array(leaf: Any) -> Any:
    """Of objects, since NumPy's own string types drop trailing zero bytes."""
    return np.array(leaf, object) if is_list_of(leaf, (str, bytes)) else leaf


class _ByIndex:
    """Serves any index, and works ahead once it is asked for two in a row."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._reading: Reading | None = None
        self._expected: tuple[int, int] | None = None  # the epoch and the index
        self._served: set[int] = set()

    def read(self, index: int) -> Any:
        reader, epoch = self._reader, self._reader.next_epoch
        ahead = self._expected == (epoch, index)
        reading, self._reading, self._expected = self._reading, None, None
        if reading is None or not ahead:
            facts = reader.facts()
            index = (EVERY if facts.length is None else range(facts.length))[index]
            ahead |= not facts.is_seekable
            reading = Reading(reader, epoch, EVERY[index:], None if ahead else 1)
        if (batch := next(reading, NOTHING)) is NOTHING:
            raise IndexError(f"there is no batch {index}")
        self._reading, self._expected = reading if ahead else None, (epoch, index + 1)
        self._served.add(index)
        return batch

    def end_epoch(self) -> None:
        if self._served and len(self._served) == self._reader.facts().length:
            self._reader.use_epoch()
        self._reading, self._expected, self._served = None, None, set()
