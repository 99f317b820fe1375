"""What a format of shards must do: encode columns as one file, and get their values back from its source's rows."""

import abc
import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from feedline.errors import StructureError
from feedline.plan.pipeline import Pipeline
from feedline.sources.index_file import Entry
from feedline.writing.layout import Column, Layout, Leaf

Contents = bytes | memoryview

SHAPE = ".shape"  # after an array's name: the column of its sizes, if it has two axes or more


class ShardFormat(abc.ABC):
    """It holds nothing, and travels to the workers."""

    name: ClassVar[str]  # also the suffix of its files

    @abc.abstractmethod
    def encode(self, file: str, columns: Sequence[Column], positions: Sequence[int]) -> tuple[Contents, Entry]:
        """The file of this name, and its entry in the index. Its samples have these positions in the pass.

        Equal samples give equal bytes, so it does no harm if a shard is stored twice.
        """

    @abc.abstractmethod
    def source(self, files: list[str], layout: Layout, largest: int, **options: Any) -> Pipeline:
        """The rows of these shards, of which the largest has `largest` bytes. `options` are for the source."""

    @abc.abstractmethod
    def value(self, row: Mapping[str, Any], name: str, leaf: Leaf) -> Any:
        """One leaf of the sample in a row of `source`."""

    def check(self, layout: Layout) -> None:  # noqa: B027
        """Raises if samples of this layout would not come back as they are."""

    def rows_are_samples(self, layout: Layout) -> bool:
        """Whether `source` gives the samples as they were, with nothing to restore."""
        return False


def expect_distinct(names: Iterable[str]) -> None:
    """Raises if two leaves would be stored under one name."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise StructureError(f"two parts of the sample would both be stored as {name!r}: rename one of them")
