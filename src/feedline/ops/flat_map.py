"""`.flat_map(fn)`: any number of elements for each one.

`ExpandStep` is also the base of filter and unbatch. Such a step is not *aligned*: a position no longer stands for one
element. Later maps still fuse with it, but an operator that counts elements must read it through a flow.
"""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.errors import DataError
from feedline.ops.base import Context, Demand, FunctionOperator, Node, as_step
from feedline.ops.map import MapStep
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, ORIGIN, Run
from feedline.pipeline.stages import Function
from feedline.pipeline.steps import Step
from feedline.pipeline.structure import own, size_of

MOST_OUTPUTS = 10_000_000  # of one call of a flat_map function

# A generator is run this far before its outputs go on. That fixes the order of the calls of all stages, and so their
# draws: it may not depend on the workers or the prefetch.
_STRETCH_OUTPUTS, _STRETCH_BYTES = 1 << 14, 4 << 20


@dataclass(frozen=True, eq=False)
class FlatMap(FunctionOperator):
    def demand(self, downstream: Demand) -> Demand:
        return Demand(group=1, unbatches=downstream.unbatches)  # one element may give a whole batch

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return FlatMapStep(as_step(inputs[0]), context.name, self.function)

    def key_values(self) -> list[object]:
        return [FlatMapStep, self.label, self.function]


class ExpandStep(MapStep):
    """Turns each element into any number of them."""

    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.length, self.aligned = None, False

    @abc.abstractmethod
    def outputs(self, element: Any) -> "Sequence[Any] | _Stretch": ...

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        return self.outputs

    def apply(self, function: Function, elements: Iterable[Any], marks: range, run: Run) -> Iterator[Any]:
        # A generator's later stretches have marks of their own, so that a replay fails at the very same place.
        later_marks = iter(run.marks(self.name, run.spans[-1].samples, aligned=False))
        return self._expand(function, elements, marks, later_marks, run)

    def _expand(
        self, function: Function, elements: Iterable[Any], marks: range, later_marks: Iterator[int], run: Run
    ) -> Iterator[Any]:
        progress, is_first = run.progress, self.child.aligned  # only the first knows which input an element is
        for element, mark in zip(run.pace(elements) if is_first else elements, marks):
            if is_first:
                progress[ORIGIN] = mark - marks.start
            progress[MARK] = mark
            failures: list[Failure] = []
            if type(element) is Flawed:
                failures, element = element.failures, element.value
            try:
                outputs = () if element is NOTHING else function(element)
            except BaseException as error:
                flaw = run.flaw(error)
                failures, outputs = failures + flaw.failures, () if flaw.value is NOTHING else flaw.value
            if type(outputs) is _Stretch:
                outputs = outputs.and_the_rest(later_marks, run)
            if failures:
                outputs = iter(outputs)
                yield Flawed(next(outputs, NOTHING), failures)
            yield from outputs


class FlatMapStep(ExpandStep):
    """Copies each output as it is made, since a generator may fill one object again and again."""

    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.single, self.expands = False, True
        self.steady = True  # its outputs are copies

    def outputs(self, element: Any) -> "list[Any] | _Stretch":
        result = self.function(element)
        if type(result) in (list, tuple, range) and len(result) <= MOST_OUTPUTS:
            outputs: list[Any] = own(list(result))
            return outputs
        if isinstance(result, Mapping) or not isinstance(result, Iterable):
            raise TypeError(f"a flat_map function must return its elements in a list or yield them, not {type(result)}")
        stretch = _Stretch(iter(result))
        stretch.fill()
        return stretch.outputs if stretch.is_last else stretch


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
            output = own(output)
            outputs.append(output)
            size += size_of(output)
            if size >= _STRETCH_BYTES or len(outputs) >= _STRETCH_OUTPUTS:
                break
        else:
            self.is_last = True
        self._count += len(outputs)
        if self._count > MOST_OUTPUTS:
            raise DataError(f"one element made over {MOST_OUTPUTS:,} outputs. Use fl.stream(fn, shards=...) for this.")

    def and_the_rest(self, marks: Iterator[int], run: Run) -> Iterator[Any]:
        """If the generator fails, its failure comes after all that it gave."""
        while True:
            yield from self.outputs
            if self.is_last:
                return
            self.outputs = []
            run.progress[MARK] = next(marks)
            try:
                run.guarded(self.fill)()
            except BaseException as error:
                self.outputs.append(run.flaw(error))
                self.is_last = True
