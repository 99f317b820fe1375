"""How a sequential node goes on from the middle of a pass without making all that came before.

As a sequential node runs, it records *resume points* in the pass's `ResumeLog`: "after this many items, I could begin
again from these few numbers". Sequential nodes run ahead of the consumer, so a saved state can't simply take the
latest. It starts from the consumer's position, picks the sequential node's last resume point before that, and asks the
sequential nodes below for the position which that point names. The resulting tree is a `Bookmark`. So a state doesn't
depend on how far ahead the workers were.

Bookmarks are in saved states and caches, so what the numbers of each sequential node mean may never change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

_KEPT = (
    1 << 14
)  # points of one sequential node; it runs ahead of the consumer by far fewer, unless behind a huge window


class Bookmark(NamedTuple):
    """A sequential node begins at its item `start`, and whoever reads it drops `skip` more.

    Any sequential node can begin at 0.
    """

    start: int = 0
    skip: int = 0
    point: Sequence[int] = ()  # the numbers of its resume point: what it must know to begin there
    inner: Sequence["Bookmark"] = ()  # for the sequential nodes that it reads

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
    """The resume points that a pass's sequential nodes have lately gone by. One thread writes it, and any may read."""

    def __init__(self) -> None:
        self._points: dict[object, list[tuple[int, int, Sequence[int]]]] = {}

    def record(self, node: object, seed: int, made: int, *point: int) -> None:
        """Having made this many items, the sequential node could begin again from `point`."""
        points = self._points.setdefault(node, [])
        points.append((seed, made, point))
        if len(points) >= 2 * _KEPT:
            self._points[node] = points[_KEPT:]

    def find(self, node: object, seed: int, count: int) -> Bookmark:
        """From the last point before item `count`. Whether one just at it has been recorded yet depends on timing."""
        for its_seed, made, point in reversed(self._points.get(node, ())):
            if its_seed == seed and made < count:
                return Bookmark(made, count - made, point)
        return Bookmark(0, count)
