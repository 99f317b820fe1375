"""How a stream node goes on from the middle of a pass without making all that came before.

As a stream node runs, it records *resume points* in the pass's `ResumeLog`: "after this many items, I could begin again
from these few numbers". Stream nodes run ahead of the consumer, so a saved state can't simply take the latest. It
starts from the consumer's position, picks the stream node's last resume point before that, and asks the stream nodes
below for the position which that point names. The resulting tree is a `Bookmark`. So a state doesn't depend on how far
ahead the workers were.

Bookmarks are in saved states and caches, so what the numbers of each stream node mean may never change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

_KEPT = 1 << 14  # points of one stream node; it runs ahead of the consumer by far fewer, unless behind a huge window


class Bookmark(NamedTuple):
    """A stream node begins at its item `start`, and whoever reads it drops `skip` more.

    Any stream node can begin at 0.
    """

    start: int = 0
    skip: int = 0
    point: Sequence[int] = ()  # the numbers of its resume point: what it must know to begin there
    inner: Sequence["Bookmark"] = ()  # for the stream nodes that it reads

    def child(self, number: int = 0) -> "Bookmark":
        return self.inner[number] if self.inner else BEGINNING

    def to_json(self) -> list[Any]:
        return [self.start, self.skip, list(self.point), [inner.to_json() for inner in self.inner]]

    @classmethod
    def from_json(cls, value: Any) -> "Bookmark":
        start, skip, point, inner = value
        if not all(type(number) is int and number >= 0 for number in (start, skip, *point)):
            raise ValueError(value)
        return cls(start, skip, point, [cls.from_json(each) for each in inner])


BEGINNING = Bookmark()


class ResumeLog:
    """The resume points that the stream nodes of a pass have lately gone by. One thread writes it, and any may read."""

    def __init__(self) -> None:
        self._points: dict[object, list[tuple[int, int, Sequence[int]]]] = {}

    def record(self, stream: object, key: int, made: int, *point: int) -> None:
        """Having made this many items, the stream node could begin again from `point`."""
        points = self._points.setdefault(stream, [])
        points.append((key, made, point))
        if len(points) >= 2 * _KEPT:
            self._points[stream] = points[_KEPT:]

    def find(self, stream: object, key: int, count: int) -> Bookmark:
        """From the last point before item `count`. Whether one just at it has been recorded yet depends on timing."""
        for its_key, made, point in reversed(self._points.get(stream, ())):
            if its_key == key and made < count:
                return Bookmark(made, count - made, point)
        return Bookmark(0, count)
