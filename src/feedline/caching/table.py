"""A filled cache, as a source."""

import abc
from collections.abc import Iterable
from typing import Any

from feedline.caching.records import Reading
from feedline.pipeline.collate import collate
from feedline.pipeline.permutation import Positions
from feedline.pipeline.stacking import Allocate
from feedline.pipeline.steps import Table


class Cached(Table):
    classes: list[Any]
    may_unpickle = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def record(self, row: int) -> memoryview: ...

    def _element(self, row: int, copy: bool) -> Any:
        return Reading(self.record(row), self.classes, copy, self.may_unpickle).element()

    def __getitem__(self, row: int) -> Any:
        return self._element(row, copy=True)  # the user's code may change it

    def gather(self, rows: Positions, allocate: Allocate) -> Any:
        numbers: Iterable[int] = rows.tolist()
        return collate((self._element(row, copy=False) for row in numbers), len(rows), None, allocate)
