"""`.check(spec)`: a map that returns each element as it is, or fails it. `data/spec.py` does the comparing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Node, as_indexed
from feedline.ops.map import Map, MapNode


@dataclass(frozen=True, eq=False)
class Check(Map):
    """Its function is feedline's own, so it gives no reason to start worker processes."""

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return MapNode(as_indexed(inputs[0]), context.name, self.function, runs_user_code=False)

    def key_values(self) -> list[object]:
        assert isinstance(self.function, functools.partial)
        return list(self.function.args)  # the spec
