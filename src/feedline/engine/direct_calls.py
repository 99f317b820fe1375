"""Statistics for work that an adapter does on the consumer's thread, where a pass would cost more than the work."""

import time
from collections.abc import Callable, MutableSequence
from typing import TypeVar

from feedline.engine.metrics import Metrics
from feedline.tasks.context import TaskContext
from feedline.tasks.task import Compute
from feedline.workers.pool import HERE
from feedline.workers.usage import TaskTimer

T = TypeVar("T")


class DirectCalls:
    """Each call counts as a task of the stage `name`, for which the consumer has waited."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._name, self._metrics = name, metrics
        self._timer, self._progress = TaskTimer(), [0, 0]
        self._task = Compute(0, 0, 0, 1)
        self.context: TaskContext | None = None  # of the work under way

    def __call__(self, work: Callable[[TaskContext], T]) -> T:
        def run(marks: MutableSequence[int]) -> T:
            self.context = TaskContext(marks)
            try:
                return work(self.context)
            finally:
                self.context = None

        began = time.monotonic()
        result, usage = self._timer.measure(self._task, self._progress, run)
        self._metrics.add(self._name, self._task, HERE, usage)
        self._metrics.waited_since(began)
        return result
