"""`.filter(fn)`: a node that gives one element or none for each position.

The function gets the element itself, and what it changes in it goes on. So a table's rows become Python objects here,
unless the function's code shows that it only ever reads `row["name"]`. It then gets a dict of just those columns, and
the rows that it keeps stay in columns. Several such filters in a row are called in turn on each of those dicts.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.columns import Kept, Struct
from feedline.data.failures import Failed
from feedline.introspection.code import keys_read_by
from feedline.ops.base import Context, FunctionOperator, Node, as_indexed
from feedline.ops.flat_map import ExpandNode
from feedline.ops.split import KeyRange
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode
from feedline.tasks.stages import Function

_Test = tuple[Function, range]  # a filter's function, and the marks of its calls


@dataclass(frozen=True, eq=False)
class Filter(FunctionOperator):
    commutes = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return FilterNode(as_indexed(inputs[0]), context.name, self.function)


class _Filtered(Kept):
    """It also tells a filter that comes next which node has the rows, and which tests they must pass first."""

    def __init__(self, elements: Iterable[Any], read: Callable[[], Any], rows: IndexedNode, tests: list[_Test]) -> None:
        super().__init__(elements, read)
        self.rows, self.tests = rows, tests


class FilterNode(ExpandNode):
    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.stable = child.stable
        self._keys: set[str] | None = None  # the columns that it reads, with the filters right before it
        earlier = child._keys if isinstance(child, FilterNode) else None
        if child.tabular or earlier is not None:
            own = keys_read_by(function.key if type(function) is KeyRange else function)
            self._keys = None if own is None else {*own, *(earlier or ())}

    def outputs(self, element: Any) -> Sequence[Any]:
        return (element,) if self.function(element) else ()

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        if self._keys is None or context.skipped_calls:
            return super().fetch(positions, seed, context)
        elements, samples = self.child.fetch(positions, seed, context)
        marks = context.marks(self.name, samples, self.child.aligned)
        rows, tests = self.child, [(self.function, marks)]
        if type(elements) is _Filtered:
            rows, tests = elements.rows, elements.tests + tests
        by_columns = functools.partial(self._kept, rows, tests, positions, seed, context)
        one_by_one = self.apply(self.outputs, elements, marks, context)
        return Fetched(_Filtered(one_by_one, by_columns, rows, tests), samples)

    def _kept(
        self, rows: IndexedNode, tests: list[_Test], positions: Positions, seed: int, context: TaskContext
    ) -> tuple[Sequence[Any], list[int]] | None:
        """As `Kept.read`. It makes the calls that `outputs` would, with the same marks."""
        selection, progress = rows.select(positions, seed), context.progress
        if selection is None or selection.read_samples is None:
            return None
        progress[MARK] = tests[0][1].start - 1  # that of the source's read
        try:
            table = selection.read_samples()
        except Exception:  # reading them one by one finds the one at fault
            return None
        if type(table) is not Struct or table.keys is None or table.template is not None:
            return None
        places: list[int] = []
        failures: dict[int, Failed] = {}
        calls = [(function, iter(marks)) for function, marks in tests]
        for place, row in enumerate(self._narrow_rows(table)):
            progress[ORIGIN] = place
            for function, marks in calls:
                progress[MARK] = next(marks)
                try:
                    if place not in failures and not function(row):
                        break
                except BaseException as error:
                    failures[place] = context.failed(error)
            else:
                places.append(place)
        kept = table if len(places) == len(table) else table.take(np.array(places, np.int64))
        if failures or not places:
            return list(map(failures.get, places, kept)), places
        return kept, places

    def _narrow_rows(self, table: Struct) -> Iterator[dict[str, Any]]:
        """The table gets to hold the very objects that these do, if the function could change them."""
        used = {}
        for place, (name, field) in enumerate(zip(table.names, table.fields)):
            if name in (self._keys or ()):
                if not (type(field) is np.ndarray and field.ndim == 1):
                    table.fields[place] = list(field)
                used[name] = table.fields[place]
        if len(used) > 1:
            return iter(Struct(used.values(), list(used)))
        for name, field in used.items():  # three times as quick
            return ({name: value} for value in field)
        return ({} for _ in range(len(table)))
