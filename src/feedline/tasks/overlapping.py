"""The node of `map` with `concurrency`: calls are started ahead, and their results taken in order.

The node only says which calls to begin. The worker runs them, on threads or an event loop (`workers/overlap.py`).
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, ORIGIN, Call, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode
from feedline.tasks.stages import Function, Stage, over_blocks

MOST_CALLS = 4096  # that may overlap in one worker


class OverlappedMap(Stage):
    """`lead` is how many tasks it takes to have `concurrency` calls."""

    def __init__(self, child: IndexedNode, name: str, function: Function, concurrency: int, lead: int) -> None:
        super().__init__(child, name, runs_user_code=True)
        self.function, self.blocks = function, child.blocks
        self.concurrency, self.leads = concurrency, (*child.leads, lead)

    def in_blocks(self) -> IndexedNode:
        return over_blocks(self)

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        elements, samples = self.child.fetch(positions, seed, context)
        marks = context.marks(self.name, samples, self.child.aligned)
        calls: deque[tuple[int, Any, Call | None]] = deque()

        def start() -> None:
            assert context.begin_calls is not None
            kept = elements if self.child.stable else map(copy_value, elements)
            inputs = [(context.progress[ORIGIN], element) for element in kept]
            values = [element.value if type(element) is Failed else element for _, element in inputs]
            begun = iter(context.begin_calls(self, [value for value in values if value is not NOTHING]))
            for (origin, element), value in zip(inputs, values):
                calls.append((origin, element, None if value is NOTHING else next(begun)))

        context.starters.append((len(self.child.leads), start))
        return Fetched(self._results(calls, marks, context), samples)

    def _results(self, calls: deque[tuple[int, Any, Call | None]], marks: range, context: TaskContext) -> Iterator[Any]:
        for mark in marks[: len(calls)]:
            origin, element, call = calls.popleft()
            if not self.aligned:
                context.progress[ORIGIN] = origin
            context.progress[MARK] = mark
            if type(element) is Failed:
                context.settle(element)
            try:
                result = NOTHING if call is None else context.guarded(call)()
            except BaseException as error:
                result = context.failed(error)
            yield element.holding(result) if type(element) is Failed else result
