"""`source(obj)`: data that is read by position. Arrays, folders of images and indexed files are built on this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.ops.base import Context, Opened, SourceOperator
from feedline.tasks.indexed import Source
from feedline.tasks.provenance import DataFiles


@dataclass(frozen=True, eq=False)
class IndexedSource(SourceOperator):
    """A subclass may make its data in `current`, and name its files in `files_of`.

    Args:
        data: The user's own object.
        convert: Makes something with `len()` and `[]` of it, anew for each pass.
    """

    data: Any
    convert: Callable[[Any], Any] | None = None

    def current(self) -> Any:
        """What this pass reads."""
        return self.data if self.convert is None else self.convert(self.data)

    def files_of(self, data: Any) -> DataFiles | None:
        """The files that are read, so that saved states and caches notice when they change.

        Args:
            data: What `current` gave.
        """
        return None

    def owner(self) -> object:
        return self.data

    def open(self, context: Context) -> Opened:
        data = self.current()
        length = len(data)
        node = Source(context.name, data, length, lent=context.demand.read_only)
        return Opened(node, node, [length], self.files_of(data))
