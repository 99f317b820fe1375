"""`.cache()`: the elements of its input, computed once and from then on read as a source.

The input is compiled into a plan of its own, which `caching/` runs to fill a table. Until then a plan can only tell its
length. `Plan.with_tables` gives the one that runs.
"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from pathlib import Path

from feedline.ops.base import Context, Node, Operator
from feedline.tasks.indexed import Length, Source

_STAND_IN_LENGTH = 1 << 30


@dataclass(frozen=True, eq=False)
class Cache(Operator):
    """Pipelines that are built on one `.cache()` hold the same object, and so share its table.

    Args:
        folder: Where the table is stored. None keeps it in memory.
        version: The user's word for what the cache's key can't see.
        sharded: It holds one rank's part.
    """

    folder: Path | None
    version: str | None
    sharded: bool

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        """Its input is not the pipeline before it but a `reader`."""
        return inputs[0]

    def reader(self, name: str, table: Sized | None, expected: Length) -> Source:
        """The node that reads the table, or that stands in for it until it has been filled.

        Args:
            name: For errors and statistics.
            table: The cached elements, if they are there yet.
            expected: The length of the cache's input. If it is unknown, the stand-in's length is made up.
        """
        if table is not None:
            return Source(name, table, len(table))
        return Source(name, (), _STAND_IN_LENGTH if expected is None else int(expected))

    def owner(self) -> object:
        return self

    def key_values(self) -> list[object]:
        return [self.version]
