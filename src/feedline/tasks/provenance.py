"""What a plan's elements are made from. A cache is keyed by this, and a saved state remembers the files among it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from feedline.sources.files import File


class OperatorRecord(NamedTuple):
    """What a cache's key takes from one operator or source."""

    name: str
    input_count: int
    values: Sequence[object]  # its arguments; for a source, its data
    is_stream: bool


class Listing(Protocol):
    """Files that are samples themselves, such as the images in a folder: the path and the label of each."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> tuple[str, int]: ...


@dataclass
class DataFiles:
    """The files that a plan's sources read, as they were when it was compiled."""

    indexed: list["File"] = field(default_factory=list)
    streamed: list["File"] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.indexed or self.streamed or self.listings)

    def add(self, other: "DataFiles") -> None:
        self.indexed += other.indexed
        self.streamed += other.streamed
        self.listings += other.listings
