"""`.flat_map(fn)`: any number of elements for each one.

`ExpandNode` is also the base of filter and unbatch. Such a node is not *aligned*: a position no longer stands for one
element. Later maps still fuse with it, but an operator that counts elements must read it through a sequential node.

Each input of a flat_map is a task, and seeding the random generators for it takes ten times as long as a call such as
`line.split()`. So a call that has no way to reach a generator is not seeded. That takes a function whose code uses only
its argument, an argument made of built-in data, and no other code of the user's in the fragment.
"""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.copying import IMMUTABLE, copy_value
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.structure import size_of
from feedline.errors import DataError
from feedline.introspection.code import uses_only_its_argument
from feedline.ops.base import Context, Demand, FunctionOperator, Node, as_indexed
from feedline.ops.map import MapNode
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.stages import Function

MOST_OUTPUTS = 10_000_000  # of one call of a flat_map function

# A generator is run this far before its outputs go on. That fixes the order of the calls of all stages, and so their
# draws: it may not depend on the workers or the prefetch.
_STRETCH_OUTPUTS, _STRETCH_BYTES = 1 << 14, 4 << 20


@dataclass(frozen=True, eq=False)
class FlatMap(FunctionOperator):
    def demand(self, downstream: Demand) -> Demand:
        # One element may give a whole batch, so each is a task of its own.
        outputs = max(downstream.group, downstream.outputs)
        return Demand(group=1, unbatches=downstream.unbatches, outputs=outputs)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return FlatMapNode(as_indexed(inputs[0]), context.name, self.function)


class ExpandNode(MapNode):
    """Turns each element into any number of them."""

    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.length, self.aligned = None, False

    @abc.abstractmethod
    def outputs(self, element: Any) -> "Sequence[Any] | _Stretch": ...

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        return self.outputs

    def apply(self, function: Function, elements: Iterable[Any], marks: range, context: TaskContext) -> Iterator[Any]:
        # A generator's later stretches have marks of their own, so that a replay fails at the very same place.
        later_marks = iter(context.marks(self.name, context.spans[-1].samples, aligned=False))
        return self._expand(function, elements, marks, later_marks, context)

    def _expand(
        self,
        function: Function,
        elements: Iterable[Any],
        marks: range,
        later_marks: Iterator[int],
        context: TaskContext,
    ) -> Iterator[Any]:
        progress, is_first = context.progress, self.child.aligned  # only the first knows which input an element is
        for element, mark in zip(context.pace(elements) if is_first else elements, marks):
            if is_first:
                progress[ORIGIN] = mark - marks.start
            progress[MARK] = mark
            failures: list[Failure] = []
            if type(element) is Failed:
                failures, element = element.failures, element.value
            try:
                outputs = () if element is NOTHING else function(element)
            except BaseException as error:
                failed = context.failed(error)
                failures, outputs = failures + failed.failures, () if failed.value is NOTHING else failed.value
            if type(outputs) is _Stretch:
                outputs = outputs.and_the_rest(later_marks, context)
            if failures:
                outputs = iter(outputs)
                yield Failed(next(outputs, NOTHING), failures)
            yield from outputs


class FlatMapNode(ExpandNode):
    """Copies each output as it is made, since a generator may fill one object again and again."""

    def __init__(self, child: IndexedNode, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.single, self.expands = False, True
        self.stable = True  # its outputs are copies
        self.seeds_on_demand = not child.runs_user_code and child.aligned and uses_only_its_argument(function)

    def bind(self, positions: Positions, seed: int, marks: range, context: TaskContext) -> Function:
        def seeded_if_needed(element: Any) -> "list[Any] | _Stretch":
            if context.seed is not None and not _is_built_in(element):
                context.seed()
            return self.outputs(element)

        return seeded_if_needed if self.seeds_on_demand else self.outputs

    def outputs(self, element: Any) -> "list[Any] | _Stretch":
        result = self.function(element)
        if type(result) in (list, tuple, range) and len(result) <= MOST_OUTPUTS:
            outputs: list[Any] = copy_value(list(result))
            return outputs
        if isinstance(result, Mapping) or not isinstance(result, Iterable):
            raise TypeError(f"a flat_map function must return its elements in a list or yield them, not {type(result)}")
        stretch = _Stretch(iter(result))
        stretch.fill()
        return stretch.outputs if stretch.is_last else stretch


def _is_built_in(value: Any, depth: int = 4) -> bool:
    """Whether it is made of Python's and NumPy's own types alone, none of whose methods draws."""
    kind = type(value)
    if kind in IMMUTABLE:
        return True
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if kind not in (list, tuple, dict) or not depth:
        return False
    parts = [*value, *value.values()] if kind is dict else value
    return IMMUTABLE.issuperset(map(type, parts)) or all(_is_built_in(part, depth - 1) for part in parts)


class _Stretch:
    """The outputs of a generator that have been made, and have yet to go on."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self.outputs: list[Any] = []
        self.is_last = False
        self._generator, self._count = generator, 0

    def fill(self) -> None:
        outputs = self.outputs = []
        size = 0
        for output in self._generator:
            output = copy_value(output)
            outputs.append(output)
            size += size_of(output)
            if size >= _STRETCH_BYTES or len(outputs) >= _STRETCH_OUTPUTS:
                break
        else:
            self.is_last = True
        self._count += len(outputs)
        if self._count > MOST_OUTPUTS:
            raise DataError(f"one element made over {MOST_OUTPUTS:,} outputs. Use fl.stream(fn, shards=...) for this.")

    def and_the_rest(self, marks: Iterator[int], context: TaskContext) -> Iterator[Any]:
        """If the generator fails, its failure comes after all that it gave."""
        while True:
            yield from self.outputs
            if self.is_last:
                return
            self.outputs = []
            context.progress[MARK] = next(marks)
            try:
                context.guarded(self.fill)()
            except BaseException as error:
                self.outputs.append(context.failed(error))
                self.is_last = True
