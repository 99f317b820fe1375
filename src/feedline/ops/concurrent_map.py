"""`.map(fn, concurrency=n)`, and a map of an `async def`. Its node is in `tasks/overlapping.py`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, as_indexed
from feedline.ops.map import Map
from feedline.tasks.overlapping import OverlappedMap


@dataclass(frozen=True, eq=False)
class ConcurrentMap(Map):
    """Up to `concurrency` calls overlap in each worker. That changes no element, so it is no part of a cache's key."""

    concurrency: int

    def overlaps_calls(self) -> bool:
        return self.concurrency > 1

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        lead = math.ceil(self.concurrency / context.group)
        return OverlappedMap(as_indexed(inputs[0]), context.name, self.function, self.concurrency, lead)

    def key_values(self) -> list[object]:
        return [self.function]
