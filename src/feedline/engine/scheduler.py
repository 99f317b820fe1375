"""Decides which worker runs which job, and what becomes of a job that fails. All retrying happens here.

The scheduler is a state machine with no thread, socket or clock. Events are method calls, and `commands()` says what is
to be sent to the workers. `dispatcher.py` does the input and output for it.

Theory of operation
-------------------

Workers sit in numbered *slots*. A slot outlives its worker: the pool starts a new one when it is next sent a job. Each
worker answers its jobs in the order in which it got them, so the scheduler keeps a copy of each worker's queue, and
knows that an answer, a death or a stall is about the job at its head.

    submit          commands            answered
    ------> WAITING --------> SENT ----------------------> DONE, or DECLINED for lack of room
               ^               | |
               |   recalled,   | | an error, or the loss of the worker that was running it
               |   or behind   | v
               |   a lost job  | `RetryPolicy` ----------> FAILED: the pass ends when it gets to this job
               +---------------+ |     |
               +-----------------+     +-----------------> SPLIT: each task that was merged in it is a new job
                     try again

`cancel` moves a WAITING or SENT job to CANCELLED. Three things hold at all times:

1. An open job is either waiting here, or in the queue of exactly one worker. So it gets one answer.
2. No worker is idle while a job that it may run is waiting.
3. Every job ends. A worker that stays on one call for the timeout is killed, and a job has only so many tries.

*Queues.* A job goes to the worker with the shortest queue, or to the slot that it is pinned to. Short jobs are queued
some milliseconds deep, so that a worker never waits for its next message. If a job turns out to be slow while another
worker is idle, the jobs behind it are *recalled*: their worker is told to skip them, and they wait again.

*Answers that nobody wants.* A recalled or cancelled job leaves `None` in the copy of the queue, since the worker will
still answer it. That slot gets no new jobs until it has, and if that takes over `GRACE`, the worker is killed.

*Time.* Workers show their `Progress`, which changes with every call of the user's code. A stall is the same progress
for the timeout, counting only the time for which the consumer has waited.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from feedline.engine.jobs import Job, State
from feedline.engine.retries import RetryPolicy, Verdict, pieces_of
from feedline.workers.pool import Answer, Death, Progress, Stall

SLOW = 30.0  # seconds on one sample after which its stack is logged
GRACE = 1.0  # seconds for which a job that nobody wants any more may keep its worker

_QUEUED_SECONDS = 0.006  # of work, for each worker
_TICK = 0.025  # seconds between looks at the progress of busy workers


class Run(NamedTuple):
    """Send the job to this slot's worker."""

    slot: int
    job: Job


class Recall(NamedTuple):
    """Tell a worker to skip the job at this place in its queue. If it certainly will, say `recalled`."""

    slot: int
    position: int


class Slow(NamedTuple):
    """Log where this worker has been for `seconds`."""

    slot: int
    job: Job
    progress: Progress
    seconds: float


Command = Run | Recall | Slow

_Heap = list[tuple[tuple[int, ...], int, Job]]  # by rank, and then in the order of submission


class _Slot:
    """What is known of one worker."""

    def __init__(self) -> None:
        self.queue: deque[Job | None] = deque()
        self.unwanted = 0  # how many of the queue are None
        self.begin_job()

    def begin_job(self) -> None:
        self.recalling = False  # the jobs behind this one have been asked for
        self.seen: Progress | None = None  # at the last tick
        self.stuck_for = 0.0  # at that progress
        self.busy_for = 0.0  # on this job, since a tick first saw it

    def disown(self, position: int) -> None:
        self.queue[position] = None
        self.unwanted += 1

    def empty(self) -> list[Job | None]:
        """The worker is gone. Gives what it had."""
        jobs, self.queue, self.unwanted = list(self.queue), deque(), 0
        self.begin_job()
        return jobs

    @property
    def has_backlog(self) -> bool:
        """Whether another worker could take over some of its queue."""
        behind = itertools.islice(self.queue, 1, None)
        return not self.recalling and any(job is not None and job.pin is None for job in behind)


class Scheduler:
    """One for each pool of workers. All the passes of a loader share it.

    Args:
        policy: says what a failure means for its job.
        timeout: the seconds for which a worker may make no progress.
        depth: the most jobs in one worker's queue.
    """

    def __init__(self, policy: RetryPolicy, timeout: float, depth: int) -> None:
        self._policy, self._timeout, self._depth = policy, timeout, depth
        self._slots: dict[int, _Slot] = {}
        self._general: dict[int, _Slot] = {}  # those that take the jobs that aren't pinned
        self._waiting: dict[int | None, _Heap] = {None: []}  # by pin
        self._order = itertools.count()
        self._seconds: dict[Hashable, float] = {}  # that a job of each kind has lately taken
        self._commands: list[Command] = []

    # Events from the passes

    def submit(self, job: Job) -> None:
        job.state = State.WAITING
        if job.pin is not None and job.pin not in self._slots:
            self._slots[job.pin] = _Slot()
        heapq.heappush(self._waiting.setdefault(job.pin, []), (job.rank, next(self._order), job))

    def ran_here(self, job: Job, answer: Answer) -> None:
        """In place of `submit`, for a job that needed no worker. If it has failed, it goes the way of any other."""
        self._settle(job, self._policy.after_answer(job, answer), answer)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Nobody wants these, nor their pieces. Those that have ended stay as they are."""
        unwanted = [each for job in jobs for each in (job, *job.pieces) if each.is_open]
        if not unwanted:
            return
        for job in unwanted:
            job.state = State.CANCELLED
        for number, slot in self._slots.items():
            for position, queued in enumerate(list(slot.queue)):
                if queued is not None and queued.state is State.CANCELLED:
                    slot.disown(position)
                    self._commands.append(Recall(number, position))
                    if position == 0:
                        slot.busy_for = 0  # its grace begins now

    # Events from the pool

    def use(self, slots: Iterable[int]) -> None:
        """These slots take jobs from now on. Others finish what they have, and then get only what is pinned to them."""
        self._general = {number: self._slots.setdefault(number, _Slot()) for number in slots}

    def answered(self, answer: Answer) -> Job | None:
        """A worker has answered the head of its queue. Gives that job, if the answer stands as its result."""
        slot = self._slots[answer.slot]
        job = slot.queue.popleft()
        slot.begin_job()
        if job is None:
            slot.unwanted -= 1
            return None
        if answer.skipped:
            self.submit(job)
            return None
        kind, seconds = job.kind, answer.usage.seconds
        usual = self._seconds.get(kind, seconds)
        self._seconds[kind] = usual + (seconds - usual) / 8
        verdict = self._policy.after_answer(job, answer)
        self._settle(job, verdict, answer)
        return job if verdict is Verdict.ACCEPT else None

    def recalled(self, number: int, position: int) -> None:
        """The worker is certain to skip this job, so another can have it before the answer has come."""
        slot = self._slots[number]
        if (job := slot.queue[position]) is not None:
            slot.disown(position)
            self.submit(job)

    def lost(self, loss: Death | Stall) -> None:
        """A worker has died, or was killed for being stuck. Only the job that it was running can be to blame."""
        culprit, *others = self._slots[loss.slot].empty() or [None]
        verdict, error = self._policy.after_loss(culprit, loss)
        if culprit is not None:
            self._settle(culprit, verdict, Answer(loss.slot, error=error))
        for job in filter(None, others):
            self.submit(job)

    def replaced_all(self) -> None:
        """Every worker is gone through no fault of its jobs, so they all wait again."""
        for slot in self._slots.values():
            for job in filter(None, slot.empty()):
                self.submit(job)

    def clear(self) -> None:
        """Forget every job. The workers must be gone, and the passes too."""
        self._waiting, self._commands = {None: []}, []
        for slot in self._slots.values():
            slot.empty()

    def tick(self, elapsed: float, waited: float, progress: Mapping[int, Progress]) -> list[int]:
        """Time has passed. Gives the slots whose workers are stuck: kill each, and say `lost`, before anything else.

        Args:
            elapsed: the seconds since the last tick.
            waited: for how many of them the consumer waited.
            progress: where each busy worker is.
        """
        stuck = []
        any_idle = any(not slot.queue for slot in self._general.values())
        for number, now in progress.items():
            slot = self._slots[number]
            job, before = slot.queue[0], slot.stuck_for
            slot.stuck_for = before + waited if now == slot.seen else 0
            if slot.seen is not None:
                slot.busy_for += elapsed
            slot.seen = now
            if job is None:
                is_stuck = slot.busy_for >= GRACE + now.patience
            else:
                is_stuck = slot.stuck_for >= max(self._timeout, now.patience)
            if is_stuck:
                stuck.append(number)
                continue
            if job is not None and before < SLOW <= slot.stuck_for:
                self._commands.append(Slow(number, job, now, SLOW))
            if any_idle and slot.busy_for > 0 and slot.has_backlog:
                slot.recalling = True
                self._commands += (Recall(number, position) for position in range(1, len(slot.queue)))
        return stuck

    # Questions

    def commands(self) -> list[Command]:
        """What is to be done, in order. All of it must be done before the pool's next event."""
        for pin, waiting in self._waiting.items():
            if waiting:
                self._assign(waiting, self._general if pin is None else {pin: self._slots[pin]})
        commands, self._commands = self._commands, []
        return commands

    @property
    def busy(self) -> list[int]:
        """The slots whose workers owe an answer."""
        return [number for number, slot in self._slots.items() if slot.queue]

    def running(self, number: int) -> Job | None:
        """The job that a busy worker is on, or None if nobody wants it."""
        return self._slots[number].queue[0]

    @property
    def settled(self) -> bool:
        """No worker is running anything that was cancelled."""
        return not any(slot.unwanted for slot in self._slots.values())

    def next_tick(self) -> float | None:
        """How many seconds after the last `tick` the next is wanted, if at all."""
        return min(_TICK, self._timeout / 8) if self.busy else None

    # Transitions

    def _assign(self, waiting: _Heap, slots: Mapping[int, _Slot]) -> None:
        """Give each job in turn to the shortest of these queues, until that one is long enough."""
        free = [(len(slot.queue), number) for number, slot in slots.items() if not (slot.unwanted or slot.recalling)]
        heapq.heapify(free)
        while waiting and free:
            job = waiting[0][2]
            if job.state is State.WAITING:  # or it was cancelled
                depth, number = free[0]
                if depth and not self._may_queue(job, depth):
                    return
                heapq.heapreplace(free, (depth + 1, number))
                job.state = State.SENT
                slots[number].queue.append(job)
                self._commands.append(Run(number, job))
            heapq.heappop(waiting)

    def _may_queue(self, job: Job, depth: int) -> bool:
        """Behind `depth` others. A busy worker may always have its next job, once one of that kind has been timed."""
        usual = self._seconds.get(job.kind)
        return usual is not None and depth < self._depth and (depth == 1 or depth * usual <= _QUEUED_SECONDS)

    def _settle(self, job: Job, verdict: Verdict, answer: Answer) -> None:
        """The one way on for a job that has run, whether it gave a result, raised an error or cost its worker."""
        if verdict is Verdict.ACCEPT:
            job.answer = answer
            job.state = State.DECLINED if answer.result.left == len(job.parts) else State.DONE
        elif verdict is Verdict.RETRY:
            self.submit(job)
        elif verdict is Verdict.FAIL:
            job.answer, job.state = answer, State.FAILED
        else:
            job.pieces, job.state = pieces_of(job), State.SPLIT
            for piece in job.pieces:
                if job.may_pause:  # it needs a worker that holds no other, which its reorder buffer will find
                    piece.state = State.DECLINED
                else:
                    self.submit(piece)
