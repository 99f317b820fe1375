"""The steps that call a function on each element."""

import abc
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from feedline.errors import DataError
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.ranks import Deal
from feedline.pipeline.run import MARK, ORIGIN, Run
from feedline.pipeline.seeds import generator
from feedline.pipeline.steps import Fetched, Step
from feedline.pipeline.structure import steady

Function = Callable[..., Any]

MOST_OUTPUTS = 10_000_000  # of one call of a flat_map function


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Stage(Step):
    """A step over one child, whose traits it inherits."""

    def __init__(self, child: Step, name: str, runs_user_code: bool) -> None:
        self.child, self.name = child, name
        self.length, self.aligned, self.single = child.length, child.aligned, child.single
        self.grain, self.given, self.separable, self.leads = child.grain, child.given, child.separable, child.leads
        self.runs_user_code = runs_user_code or child.runs_user_code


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
    def outputs(self, element: Any) -> Sequence[Any]: ...

    def bind(self, positions: Positions, key: int, marks: range, run: Run) -> Function:
        return self.outputs

    def apply(self, function: Function, elements: Iterable[Any], marks: range, run: Run) -> Iterator[Any]:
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
            if failures:
                outputs = [Flawed(outputs[0] if outputs else NOTHING, failures), *outputs[1:]]
            yield from outputs


class Filter(Expand):
    def outputs(self, element: Any) -> Sequence[Any]:
        return (element,) if self.function(element) else ()


class FlatMap(Expand):
    def __init__(self, child: Step, name: str, function: Function, runs_user_code: bool = True) -> None:
        super().__init__(child, name, function, runs_user_code)
        self.single = False

    def outputs(self, element: Any) -> list[Any]:
        result = self.function(element)
        if type(result) is list and len(result) <= MOST_OUTPUTS:
            return result.copy()
        if isinstance(result, Mapping) or not isinstance(result, Iterable):
            raise TypeError(f"a flat_map function must return its elements in a list or yield them, not {type(result)}")
        lazy = isinstance(result, Iterator)
        outputs = list(itertools.islice(steady(result) if lazy else result, MOST_OUTPUTS + 1))
        if len(outputs) > MOST_OUTPUTS:
            raise DataError(f"one element made over {MOST_OUTPUTS:,} outputs. Use fl.stream(fn, shards=...) for this.")
        return outputs
