"""The steps that call a function on each element."""

import abc
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from feedline.errors import DataError
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.ranks import Deal
from feedline.pipeline.run import MARK, ORIGIN, Run
from feedline.pipeline.seeds import generator
from feedline.pipeline.steps import Fetched, Step
from feedline.pipeline.structure import own, size_of

Function = Callable[..., Any]

MOST_OUTPUTS = 10_000_000  # of one call of a flat_map function

# A generator is run this far before its outputs go on. That fixes the order of the calls of all stages, and so their
# draws: it may not depend on the workers or the prefetch.
_STRETCH_OUTPUTS, _STRETCH_BYTES = 1 << 14, 4 << 20


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Stage(Step):
    """A step over one child, whose traits it inherits."""

    def __init__(self, child: Step, name: str, runs_user_code: bool) -> None:
        self.child, self.name = child, name
        self.length, self.aligned, self.single = child.length, child.aligned, child.single
        self.grain, self.given, self.separable, self.leads = child.grain, child.given, child.separable, child.leads
        self.runs_user_code = runs_user_code or child.runs_user_code
        self.steady, self.expands = child.steady and not runs_user_code, child.expands


class Map(Stage):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, runs_user_code)
        self.function, self.blocks = function, child.blocks

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        """The function of one element that this fetch applies."""
        return self.function

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        elements, samples = self.child.fetch(positions, key, run)
        marks = run.marks(self.name, samples, self.child.aligned)
        return Fetched(self.apply(run.guarded(self.bind(positions, key, marks, run)), elements, marks, run), samples)

    def apply(self, function: Function, elements: Iterable[Any], marks: range, run: Run) -> Iterator[Any]:
        progress = run.progress
        for element, progress[MARK] in zip(elements, marks):
            if type(element) is Flawed:
                if element.value is not NOTHING:
                    again = range(progress[MARK], progress[MARK] + 1)
                    element = element.holding(next(Map.apply(self, function, [element.value], again, run)))
                yield element
                continue
            try:
                result = function(element)
            except BaseException as error:
                result = run.flaw(error)
            yield result


class RandomMap(Map):
    def __init__(self, child: Step, name: str, function: Function, number: int, deal: Deal) -> None:
        super().__init__(child, name, function)
        self.number, self.deal = number, deal

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        places, progress = list(map(self.deal.position, positions.tolist())), run.progress
        siblings = [0] * len(places)  # a flat_map upstream makes several elements at one position

        def draw(element: Any) -> Any:
            row = progress[MARK] - marks.start if self.aligned else progress[ORIGIN]
            siblings[row] += 1
            return self.function(element, generator(key, self.number, places[row], siblings[row]))

        return draw


class Enumerate(Map):
    def __init__(self, child: Step) -> None:
        super().__init__(child, "enumerate", tuple, runs_user_code=False)

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        return lambda element: (int(positions[run.progress[MARK] - marks.start]), element)


class Expand(Map):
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


class Filter(Expand):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.steady = child.steady

    def outputs(self, element: Any) -> Sequence[Any]:
        return (element,) if self.function(element) else ()


class FlatMap(Expand):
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


class Unbatch(FlatMap):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = False) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.steady = child.steady
        _announce_unbatch(child, 1)

    def outputs(self, element: Any) -> list[Any]:
        rows: list[Any] = self.function(element, is_collated=self.child.batches_samples)
        return rows


def _announce_unbatch(node: Any, count: int) -> None:
    """Tell the `count` nearest steps that batch, below a step or a flow, that their batches will be taken apart."""
    if isinstance(node, Unbatch):
        count += 1
    elif isinstance(node, Step) and node.batches_samples:
        node.is_unbatched, count = True, count - 1
    inputs = [getattr(node, name, None) for name in ("child", "flow", "step")]
    for each in [*inputs, *getattr(node, "children", ())]:
        if each is not None and count:
            _announce_unbatch(each, count)
