"""Decides which worker runs which job, and what a death or a stall means. It does no I/O and reads no clock.

Events are method calls; `commands()` gives what is to be done about them. At all times each unfinished job is either
waiting here or in the queue of exactly one worker, and a worker answers its queue in order.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.workers.pool import Answer, Death, Progress

SLOW = 30.0  # seconds on one sample after which its stack is logged
GRACE = 1.0  # seconds for which a job that nobody wants any more may keep its worker

_LEAD = 0.006  # seconds of work to queue on a worker, so that it never waits for the next message
_TICK = 0.025
_DEEPEST = 64
_MOST_BLAME = 12  # of one sample
_BLAME_FOR = {"crash": 4, "killed": 1}  # an outside kill says little about the sample that it hit


@dataclass(eq=False)
class Job:
    task: Any
    kind: Hashable = None  # jobs of one kind take about equally long
    rank: tuple[int, ...] = ()  # lower goes first
    pin: int | None = None  # the only slot that may run it
    replayable: bool = True  # once it has begun
    cancelled: bool = False
    stalled: bool = False
    blame: Counter[tuple[int, int]] | None = None


class Run(NamedTuple):
    slot: int
    job: Job


class Recall(NamedTuple):
    """If the worker will certainly skip it, say `recalled`."""

    slot: int
    position: int


class Kill(NamedTuple):
    slot: int


class Deliver(NamedTuple):
    job: Job
    answer: Answer


class Slow(NamedTuple):
    slot: int
    job: Job
    progress: Progress


class Stalled(NamedTuple):
    """Kill the worker. If `final`, the job has failed; otherwise it will run again."""

    slot: int
    job: Job
    progress: Progress
    final: bool
    deadlocked: bool = False  # it was seen to be so, and not just too slow


class Crashed(NamedTuple):
    death: Death
    job: Job | None
    final: bool


Command = Run | Recall | Kill | Deliver | Slow | Stalled | Crashed


@dataclass
class _Slot:
    queue: deque[Job | None] = field(default_factory=deque)  # None: nobody wants that answer
    unwanted: int = 0
    recalling: bool = False
    seen: Progress | None = None
    stuck_for: float = 0  # on one sample, counting only time for which the consumer waited
    busy_for: float = -1  # on one job; negative until a tick has seen it


class Scheduler:
    def __init__(self, workers: int, timeout: float) -> None:
        self._timeout = timeout
        self._slots: dict[int, _Slot] = {}
        self._general: dict[int, _Slot] = {}  # those that take the jobs that aren't pinned
        self._waiting: dict[int | None, list[tuple[tuple[int, ...], int, Job]]] = {None: []}
        self._order = itertools.count()
        self._seconds: dict[Hashable, float] = {}
        self._commands: list[Command] = []
        self.use(range(workers))

    def use(self, slots: Iterable[int]) -> None:
        """Any others finish what they have, and then get only the jobs that are pinned to them."""
        self._general = {number: self._slots.setdefault(number, _Slot()) for number in slots}

    def submit(self, job: Job) -> None:
        if job.pin is not None and job.pin not in self._slots:
            self._slots[job.pin] = _Slot()
        heapq.heappush(self._waiting.setdefault(job.pin, []), (job.rank, next(self._order), job))

    def cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.cancelled = True
        for number, slot in self._slots.items() if jobs else ():
            for position, queued in enumerate(list(slot.queue)):
                if queued is not None and queued.cancelled:
                    self._disown(slot, position)
                    self._commands.append(Recall(number, position))
                    slot.busy_for = min(slot.busy_for, 0) if position == 0 else slot.busy_for

    def recalled(self, number: int, position: int) -> None:
        slot = self._slots[number]
        if (job := slot.queue[position]) is not None:
            self._disown(slot, position)
            self.submit(job)

    def answered(self, answer: Answer) -> None:
        slot = self._slots[answer.slot]
        job = slot.queue.popleft()
        slot.seen, slot.stuck_for, slot.busy_for, slot.recalling = None, 0, -1, False
        if job is None:
            slot.unwanted -= 1
        elif answer.skipped:
            self.submit(job)
        else:
            usual = self._seconds.get(job.kind, answer.usage.seconds)
            self._seconds[job.kind] = usual + (answer.usage.seconds - usual) / 8
            self._commands.append(Deliver(job, answer))

    def died(self, death: Death) -> None:
        offence = "killed" if death.from_outside else "crash"
        self._commands.append(Crashed(death, *self._lose(death.slot, death.progress, offence)))

    def deadlocked(self, number: int, progress: Progress) -> None:
        """As a stall, with no need to wait for the timeout."""
        job, final = self._lose(number, progress, "stall")
        self._commands.append(Kill(number) if job is None else Stalled(number, job, progress, final, deadlocked=True))

    def replaced(self, number: int) -> None:
        """A worker is gone through no fault of its jobs, so they all wait again."""
        slot = self._slots.setdefault(number, _Slot())
        for job in filter(None, slot.queue):
            self.submit(job)
        slot.__init__()  # type: ignore[misc]

    def tick(self, elapsed: float, waited: float, progress: Mapping[int, Progress]) -> None:
        """Time has passed, `waited` of it with the consumer waiting. `progress` covers the busy workers."""
        idle = any(not slot.queue for slot in self._general.values())
        for number, now in progress.items():
            slot = self._slots[number]
            before = slot.stuck_for
            slot.stuck_for = before + waited if now == slot.seen else 0
            slot.busy_for = 0 if slot.busy_for < 0 else slot.busy_for + elapsed
            slot.seen = now
            job = slot.queue[0]
            if job is None:
                if slot.busy_for >= GRACE + now.patience:
                    self._lose(number, now, "killed")
                    self._commands.append(Kill(number))
                    continue
            elif slot.stuck_for >= max(self._timeout, now.patience):
                self._commands.append(Stalled(number, job, now, self._lose(number, now, "stall")[1]))
                continue
            elif before < SLOW <= slot.stuck_for:
                self._commands.append(Slow(number, job, now))
            if idle and slot.busy_for > 0 and self._has_backlog(slot):
                slot.recalling = True
                self._commands += (Recall(number, position) for position in range(1, len(slot.queue)))

    def commands(self) -> list[Command]:
        for pin, waiting in self._waiting.items():
            if waiting:
                self._assign(waiting, self._general if pin is None else {pin: self._slots[pin]})
        commands, self._commands = self._commands, []
        return commands

    @property
    def busy(self) -> list[int]:
        return [number for number, slot in self._slots.items() if slot.queue]

    def running(self, number: int) -> Job | None:
        return self._slots[number].queue[0]

    @property
    def settled(self) -> bool:
        """No worker is running anything that was cancelled."""
        return not any(slot.unwanted for slot in self._slots.values())

    def can_wait(self, seconds: float) -> bool:
        """Whether several answers would come in this time, without any worker running out of work."""
        for number, slot in self._slots.items():
            if slot.queue or number in self._general:
                last = slot.queue[-1] if slot.queue else None
                usual = 0 if last is None else self._seconds.get(last.kind, 0)
                if usual > seconds / 2 or (len(slot.queue) - 1) * usual < 2 * seconds:
                    return False
        return True

    def next_tick(self) -> float | None:
        """In how many seconds `tick` is wanted, if at all."""
        if not self.busy:
            return None
        slots = self._general.values()
        if any(not slot.queue for slot in slots) and any(map(self._has_backlog, slots)):
            return 0.003
        return min(_TICK, self._timeout / 8)

    @staticmethod
    def _has_backlog(slot: _Slot) -> bool:
        behind = itertools.islice(slot.queue, 1, None)
        return not slot.recalling and any(job is not None and job.pin is None for job in behind)

    def _assign(self, waiting: list[tuple[tuple[int, ...], int, Job]], slots: Mapping[int, _Slot]) -> None:
        free = [(len(slot.queue), number) for number, slot in slots.items() if not (slot.unwanted or slot.recalling)]
        heapq.heapify(free)
        while waiting and free:
            job = waiting[0][2]
            if not job.cancelled:
                depth, number = free[0]
                usual = self._seconds.get(job.kind)
                if depth and (usual is None or depth >= _DEEPEST or (depth > 1 and depth * usual > _LEAD)):
                    return
                heapq.heapreplace(free, (depth + 1, number))
                self._slots[number].queue.append(job)
                self._commands.append(Run(number, job))
            heapq.heappop(waiting)

    @staticmethod
    def _disown(slot: _Slot, position: int) -> None:
        slot.queue[position] = None
        slot.unwanted += 1

    def _lose(self, number: int, progress: Progress, offence: str) -> tuple[Job | None, bool]:
        """A worker is gone. Its jobs wait again, but for the one that it was on, if that has had its chances."""
        slot = self._slots[number]
        jobs, final = list(slot.queue), False
        slot.__init__()  # type: ignore[misc]
        culprit = jobs[0] if jobs else None
        if culprit is not None:
            if offence == "stall":
                final, culprit.stalled = culprit.stalled, True
            else:
                culprit.blame = culprit.blame or Counter()
                culprit.blame[progress.mark, progress.origin] += _BLAME_FOR[offence]
                final = culprit.blame[progress.mark, progress.origin] >= _MOST_BLAME
            final = final or (progress.mark > 0 and not culprit.replayable)
        for job in jobs[final:]:
            if job is not None:
                self.submit(job)
        return culprit, final
