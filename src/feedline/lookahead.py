"""Starts the copy of the coming batches while the consumer is busy with the present one.

The source is read on the consumer's thread only, so that its random draws and its signals stay where they were.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from feedline.arguments import whole_number

Start = Callable[[Any], Callable[[], Any]]  # starts work on a batch, and gives the function that collects the result


class Received:
    """Gives the source's state as it was after the batch that the consumer has. It doesn't keep the pass alive."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __call__(self) -> Any:
        return self.state


class Lookahead:
    """An error is raised at its place in the order, and the iterator can go on afterwards if its source can."""

    def __init__(self, source: Iterator[Any], start: Start, depth: int, state: Callable[[], Any]) -> None:
        self.received = Received(state())
        self._source: Iterator[Any] | None = source
        self._start, self._depth, self._state = start, depth, state
        self._started: deque[tuple[Callable[[], Any], Any]] = deque()
        self._error: Exception | None = None  # comes after the batches that are started
        self._final = self.received.state

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._read_ahead()
        if not self._started:
            error, self._error = self._error, None
            if error is not None:
                raise error
            self.received.state = self._final
            raise StopIteration
        collect, state = self._started[0]
        try:
            batch = collect()
        except Exception:
            del self._started[0]
            raise
        del self._started[0]  # only now, so that Ctrl-C during the wait doesn't lose the batch
        self.received.state = state
        return batch

    def _read_ahead(self) -> None:
        while self._source is not None and self._error is None and len(self._started) <= self._depth:
            try:
                self._started.append((self._start(next(self._source)), self._state()))
            except StopIteration:
                self._source, self._final = None, self._state()
            except Exception as error:
                self._error = error


def is_stateful(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def prefetched(loader: Iterable[Any], starter: Callable[[], Start], depth: int) -> "Prefetched":
    """Frameworks save a loader that has the two methods, so the wrapper has them only if the loader does."""
    kind = _Feedlines if hasattr(type(loader), "_own_state") else _Stateful if is_stateful(loader) else Prefetched
    return kind(loader, starter, depth)


class Prefetched:
    """A loader whose batches are on a device. Any other attribute is the loader's own."""

    def __init__(self, loader: Any, starter: Callable[[], Start], depth: int) -> None:
        self.loader, self._starter, self._depth = loader, starter, whole_number("depth", depth, least=1)

    def __iter__(self) -> Iterator[Any]:
        return self._look_ahead(lambda: None)

    def _look_ahead(self, state: Callable[[], Any]) -> Lookahead:
        return Lookahead(iter(self.loader), self._starter(), self._depth, state)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()


class _Stateful(Prefetched):
    """Its state counts the batches that it has handed out, where the loader's counts those that were read ahead too."""

    _received: Received | None = None

    def __iter__(self) -> Iterator[Any]:
        batches = self._look_ahead(lambda: copy.deepcopy(self.loader.state_dict()))
        self._received = batches.received
        return batches

    def state_dict(self) -> Any:
        return self.loader.state_dict() if self._received is None else self._received()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)
        self._received = None


class _Feedlines(_Stateful):
    """feedline's loaders are told what the consumer has received, so that their own `state_dict` is right too."""

    def __iter__(self) -> Iterator[Any]:
        loader, reads = self.loader, itertools.count()

        def state() -> Any:
            if next(reads) == 1:  # not before the first read, which clears it, nor later, when a newer pass may have it
                loader._state_source = received
            return loader._own_state()

        batches = self._look_ahead(state)
        received = batches.received
        return batches
