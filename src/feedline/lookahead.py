"""Starts the copy of the coming batches while the consumer is busy with the present one.

The source is read on the consumer's thread only, so that its random draws and its signals stay where they were.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from feedline.pipeline.description import whole_number

Start = Callable[[Any], Callable[[], Any]]  # starts work on a batch, and gives the function that collects the result


class Lookahead:
    """An error is raised at its place in the order, and the iterator can go on afterwards if its source can."""

    def __init__(self, source: Iterator[Any], start: Start, depth: int) -> None:
        self._source: Iterator[Any] | None = source
        self._start, self._depth = start, depth
        self._started: deque[Callable[[], Any]] = deque()
        self._error: Exception | None = None  # comes after the batches that are started

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._read_ahead()
        if not self._started:
            error, self._error = self._error, None
            raise StopIteration if error is None else error
        try:
            batch = self._started[0]()
        except Exception:
            del self._started[0]
            raise
        del self._started[0]  # only now, so that Ctrl-C during the wait doesn't lose the batch
        return batch

    def _read_ahead(self) -> None:
        while self._source is not None and self._error is None and len(self._started) <= self._depth:
            try:
                self._started.append(self._start(next(self._source)))
            except StopIteration:
                self._source = None
            except Exception as error:
                self._error = error


class Prefetched:
    """A loader whose batches are on a device. Any other attribute is the loader's own."""

    def __init__(self, loader: Iterable[Any], starter: Callable[[], Start], depth: int) -> None:
        self.loader, self._starter, self._depth = loader, starter, whole_number("depth", depth, least=1)

    def __iter__(self) -> Iterator[Any]:
        return Lookahead(iter(self.loader), self._starter(), self._depth)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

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
