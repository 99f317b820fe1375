"""The step of `map` with `concurrency`: calls are started ahead, and their results taken in order.

The step only says which calls to begin. The worker runs them, on threads or an event loop (`workers/overlap.py`).
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from feedline.pipeline.failures import NOTHING, Flawed, own_element
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, ORIGIN, Call, Run
from feedline.pipeline.stages import Function, Stage
from feedline.pipeline.steps import Fetched, Step

MOST_CALLS = 4096  # that may overlap in one worker


class OverlappedMap(Stage):
    """`lead` is how many tasks it takes to have `concurrency` calls."""

    def __init__(self, child: Step, name: str, function: Function, concurrency: int, lead: int) -> None:
        super().__init__(child, name, runs_user_code=True)
        self.function, self.blocks = function, child.blocks
        self.concurrency, self.leads = concurrency, (*child.leads, lead)

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        elements, samples = self.child.fetch(positions, key, run)
        marks = run.marks(self.name, samples, self.child.aligned)
        calls: deque[tuple[int, Any, Call | None]] = deque()

        def start() -> None:
            assert run.begin_calls is not None
            kept = elements if self.child.steady else map(own_element, elements)
            inputs = [(run.progress[ORIGIN], element) for element in kept]
            values = [element.value if type(element) is Flawed else element for _, element in inputs]
            begun = iter(run.begin_calls(self, [value for value in values if value is not NOTHING]))
            for (origin, element), value in zip(inputs, values):
                calls.append((origin, element, None if value is NOTHING else next(begun)))

        run.starters.append((len(self.child.leads), start))
        return Fetched(self._results(calls, marks, run), samples)

    def _results(self, calls: deque[tuple[int, Any, Call | None]], marks: range, run: Run) -> Iterator[Any]:
        for mark in marks[: len(calls)]:
            origin, element, call = calls.popleft()
            if not self.aligned:
                run.progress[ORIGIN] = origin
            run.progress[MARK] = mark
            if type(element) is Flawed:
                run.settle(element)
            try:
                result = NOTHING if call is None else run.guarded(call)()
            except BaseException as error:
                result = run.flaw(error)
            yield element.holding(result) if type(element) is Flawed else result
