"""One execution of one task: what its steps share, and the record of where it has got to."""

import bisect
from collections.abc import MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.stacking import Allocate

# Two integers tell where a task is, and cost one store for each call of the user's code. Another process can read
# them after a crash, and turn them into a stage and a sample by laying out the same task without running it.
MARK = 0  # which call is under way; 0 before the first
ORIGIN = 1  # behind a filter or flat_map: which of the task's inputs it came from

_UNCOUNTED = 1 << 40

Item = tuple[Any, Any]  # a sample's name (its index or key, or a list of them for a batch) and its value


class _Span(NamedTuple):
    first_mark: int
    stage: str
    samples: Sequence[Any]
    aligned: bool


class Run:
    def __init__(
        self,
        progress: MutableSequence[int] | None = None,
        allocate: Allocate = np.empty,
        items: Sequence[Item] = (),
        first_item: int = 0,
    ) -> None:
        self.progress = [0, 0] if progress is None else progress
        self.allocate = allocate
        self.items, self.first_item = items, first_item
        self.output: object = None  # the step whose batches leave the task, and so are worth a shared buffer
        self.stop_at_failure = False
        self._spans: list[_Span] = []
        self._next_mark = 1

    def marks(self, stage: str, samples: Sequence[Any], aligned: bool = True) -> range:
        """Reserve a mark for each call that a stage will make on these samples."""
        marks = range(self._next_mark, self._next_mark + (len(samples) if aligned else _UNCOUNTED))
        self._spans.append(_Span(marks.start, stage, samples, aligned))
        self._next_mark = marks.stop
        return marks

    def knows(self, mark: int) -> bool:
        return mark < self._next_mark

    def locate(self, mark: int, origin: int) -> tuple[str, Any]:
        """The stage and the sample that a mark stands for."""
        span = self._spans[bisect.bisect_right(self._spans, mark, key=lambda span: span.first_mark) - 1]
        return span.stage, span.samples[mark - span.first_mark if span.aligned else origin]

    def flaw(self, error: BaseException, skippable: bool = True) -> Flawed:
        """What takes the place of the result of the call under way."""
        if isinstance(error, KeyboardInterrupt):
            raise error
        stage, sample = self.locate(self.progress[MARK], self.progress[ORIGIN])
        return Flawed(NOTHING, [Failure.of(error, stage, sample, skippable)])
