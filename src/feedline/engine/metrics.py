"""The running totals behind `stats()`, which the autoscaler also reads.

There is one `Metrics` for the life of a loader. The consumer adds its batches and its waits, and the thread that drives
adds what each task has used. Each total has one thread that writes it, and any may read, so there is no lock.
"""

import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from feedline.engine.trace import Trace
from feedline.engine.wording import FOR_LOADER, Wording
from feedline.tasks.context import Name
from feedline.tasks.program import Program
from feedline.tasks.task import Read, Task
from feedline.workers.usage import SLOWEST, Usage, name_of


@dataclass(slots=True)
class Position:
    """What the consumer has received. A batch that raised counts once a later one has come: a resume retries it."""

    count: int = 0
    skipped: int = 0
    ended: bool = False


@dataclass
class Effort:
    """The sum of some tasks' `Usage`."""

    seconds: float = 0
    cpu: float = 0  # 0 if unknown
    queued: float = 0

    def add(self, usage: Usage) -> None:
        self.seconds += usage.seconds
        self.cpu += usage.cpu
        self.queued += usage.queued

    @property
    def computing(self) -> float:
        """The share of its time that the work would spend on a CPU, if it had one to itself."""
        return min(1, self.cpu / (self.seconds - self.queued)) if self.seconds > self.queued else 1


@dataclass
class Work(Effort):
    """Of one fragment or stream."""

    is_stream: bool = False
    overlapped: Container[str] = ()
    sending: float = 0
    stages: Counter[str] = field(default_factory=Counter)  # seconds, in the tasks whose calls were timed


class Metrics:
    """All passes so far. `stats.py` turns it into what the user sees."""

    def __init__(self, wording: Wording = FOR_LOADER) -> None:
        self.trace: Trace | None = None
        self.wording = wording  # of the advice that is based on these
        # The consumer's side
        self.passes = self.skipped = 0
        self.seconds = self.waited = 0.0
        self.starting = 0.0  # the waiting for each pass's snapshot and first batch
        self._earlier = 0  # the batches of earlier passes
        self._received, self._first = Position(), 0  # in the latest pass: where the consumer is, and where it began
        self._counted_to = time.monotonic()  # `seconds` covers the time up to this
        self._waiting: tuple[float, float | None] = (0, None)  # all earlier waits, and when the present one began
        # The workers' side
        self.workers = self.restarts = 0
        self.tuned = False
        self.receiving = 0.0  # CPU seconds of the driving thread
        self.work: dict[str, Work] = {}
        self.slowest: dict[tuple[str, Name], float] = {}  # replaced whole
        self._least_slow = 0.0

    @property
    def batches(self) -> int:
        return self._earlier + self._received.count - self._first

    def began(self, received: Position) -> None:
        """A pass has begun, whose consumer keeps `received` up to date."""
        self._earlier, self._first, self._received = self.batches, received.count, received
        self._counted_to, self.passes = time.monotonic(), self.passes + 1

    def count_up_to(self, now: float) -> None:
        """The consumer has been in a pass until now. The time after its last batch is never counted."""
        self.seconds += now - self._counted_to
        self._counted_to = now

    def wait_clock(self) -> float:
        """Seconds on a clock that runs only while the consumer waits for the workers. Timeouts go by it."""
        total, since = self._waiting
        return total if since is None else total + time.monotonic() - since

    def begin_wait(self) -> float:
        """Start `wait_clock`. Gives the time, for `end_wait` or `waited_since`."""
        began = time.monotonic()
        self._waiting = self._waiting[0], began
        return began

    def end_wait(self, began: float) -> float:
        """Stop `wait_clock`. Gives the time."""
        now = time.monotonic()
        self._waiting = self._waiting[0] + now - began, None
        return now

    def waited_since(self, began: float) -> None:
        """End a wait for a batch, and add it to the totals."""
        now = self.end_wait(began)
        self.count_up_to(now)
        self._add_wait("waiting", now - began, self._received.count == self._first)

    def prepared_since(self, began: float) -> None:
        seconds = time.monotonic() - began
        self.seconds += seconds
        self._add_wait("snapshot", seconds, True)

    def _add_wait(self, name: str, seconds: float, is_start: bool) -> None:
        self.waited += seconds
        self.starting += seconds * is_start
        if self.trace is not None:
            self.trace.consumer(name, seconds, self._received.count)

    def record(self, program: Program, task: Task, slot: int, usage: Usage) -> None:
        """A task has been answered."""
        name = program.streams[task.stream].name if isinstance(task, Read) else program.fragments[task.fragment].name
        self.add(name, task, slot, usage).overlapped = program.overlapped

    def add(self, name: str, task: Task, slot: int, usage: Usage) -> Work:
        work = self.work.get(name) or self.work.setdefault(name, Work(is_stream=isinstance(task, Read)))
        work.add(usage)
        work.sending += usage.sending
        for stage, seconds in usage.stages:
            work.stages[stage] += seconds  # type: ignore[assignment]
        for call in usage.slowest:
            self.note_slow(*call)
        if self.trace is not None:
            self.trace.task(name, task, slot, usage)
        return work

    def is_slow(self, seconds: float) -> bool:
        """Whether a call of this length would be among the slowest."""
        return seconds > self._least_slow

    def note_slow(self, seconds: float, stage: str, sample: Name) -> None:
        if self.is_slow(seconds) and (name := name_of(sample)) is not None:
            calls = {**self.slowest, (stage, name): max(seconds, self.slowest.get((stage, name), 0))}
            self.slowest = dict(sorted(calls.items(), key=lambda call: -call[1])[:SLOWEST])
            self._least_slow = min(self.slowest.values()) if len(self.slowest) == SLOWEST else 0
