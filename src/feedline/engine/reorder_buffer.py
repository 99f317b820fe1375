"""Keeps the tasks of one fragment, or of one shard of a stream, running ahead, and gives their results in order.

Theory of operation
-------------------

The buffer is a queue of jobs in the order of their tasks. `fill` adds jobs at the back until its *window* is full. The
workers answer in any order. `collect` takes from the front, so a result or an error comes out at its place. In the
usual case that is all. Three things keep the messages few and the memory bounded, and none of them changes a result.

*Merging.* Short tasks travel as one job: as many as make it worth a message (`merging.py`), but few enough for the
window, and a short pass, to hold four jobs for each worker. If a merged job fails, the scheduler splits it, and its
pieces take its place.

*Declining.* The window is a number of tasks, worked out from the size of earlier results. Samples may suddenly grow,
and by then the workers have their tasks. So each job names the *round* that it belongs to, and the *room* in bytes that
its result was given. A worker whose result outgrows its room declines the rest of that round: those tasks come back
unrun (`tasks/brake.py`). The buffer then *catches up*. It begins a new round, waits until the old one is over, and
sends the declined tasks again singly and in order, as far as the window allows, which is smaller now.

*Pausing.* One task of a `flat_map` may give more than fits into memory. After `part` bytes the worker hands on what it
has, declines the rest of the round, and keeps the user's generator where it is. When that result has been collected,
the buffer sends the task to the same worker again, for its next part. A worker can hold only one paused task of a
fragment, since two calls of the user's code may not overlap. So for as long as any task is paused, the buffer stays in
catching up, and pins each task to a worker that holds no other. If a worker is lost with its paused task, the task
begins anew and drops the elements that it has handed on.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from feedline.engine.jobs import Job, State
from feedline.engine.merging import Pace
from feedline.engine.submitter import Submitter
from feedline.tasks.fragment import Fragment
from feedline.tasks.task import Compute, Computed, Read, Task, merge
from feedline.workers.pool import HERE, Answer

_UNSEEN = 256 << 10  # bytes to allow for an element until one has come
_JOBS_AHEAD = 4  # for each worker
_SAMPLES_AHEAD = 2048  # the most for which the window is widened to make room for merging

_COLLECTABLE = State.DONE, State.FAILED, State.SPLIT

_rounds = itertools.count(1)


class Limits(NamedTuple):
    """What a buffer may have under way."""

    window: int  # tasks
    workers: int
    share: float  # bytes for its results, and as many for the items that its tasks carry
    part: int  # bytes after which a long task pauses


class ReorderBuffer:
    """A `TaskRunner` makes one for each call of `results` or `portions`.

    Args:
        tasks: all of one fragment, or of one shard. None means that the next is not to be had yet.
        submitter: makes jobs of them.
    """

    def __init__(self, tasks: Iterator[Task | None], submitter: Submitter) -> None:
        self._tasks, self._submitter = tasks, submitter
        self.exhausted = False  # there are no more tasks
        self.error: Exception | None = None  # that ended them; it is to be raised after their results
        self.jobs: deque[Job] = deque()
        self.size: float | None = None  # bytes of one task's result, leaning to the larger
        self._limits = Limits(1, 0, 0, 0)
        self._under_way = 0  # the tasks in `jobs`
        self._carried = 0  # bytes of the items in those tasks
        self._gathered: list[Compute] = []  # for the next job
        self._gathered_bytes = 0
        self._round, self._catching_up = next(_rounds), False
        # Known from the first task on, if they are of a fragment:
        self._fragment: Fragment | None = None
        self._pace = Pace()
        self._lead = 0  # how many tasks it takes to keep overlapping calls going
        self._may_decline = self.may_pause = False

    @property
    def is_done(self) -> bool:
        return self.exhausted and not self.jobs

    @property
    def can_collect(self) -> bool:
        return bool(self.jobs) and self.jobs[0].state in _COLLECTABLE

    @property
    def is_blocked(self) -> bool:
        """It is full, or its workers are paused, behind a job that is not done."""
        is_full = self._under_way >= self._limits.window or self._carried > self._limits.share
        return (is_full or self._catching_up) and not self.can_collect

    def window_for_merging(self, workers: int) -> int:
        """How many tasks give every worker a few full jobs. Few for batches, whose samples may suddenly grow."""
        if self._fragment is None:
            return 0
        tasks = _JOBS_AHEAD * workers * self._pace.tasks_in_a_job(self._lead, workers)
        if self._lead:
            return tasks
        return min(tasks, _SAMPLES_AHEAD // (self._fragment.size * self._fragment.node.grain))

    def paused(self) -> list[tuple[Compute, int]]:
        """The tasks that may be waiting in a worker, each with its slot."""
        holders = ((job.task, job.holder) for job in self.jobs)
        return [(task, slot) for task, slot in holders if slot is not None and isinstance(task, Compute)]

    # Sending

    def fill(self, limits: Limits) -> None:
        """Submit tasks until the window is full, or no more are to be had yet."""
        self._limits = limits
        if self._is_behind() and not self._catch_up():
            return
        job_size, gathered = self._job_size(), self._gathered
        while (gathered or self._has_room(job_size)) and (task := self._next_task()) is not None:
            if isinstance(task, Read):
                self._add(self._submit(task, [task]))
                continue
            job_size = max(job_size, self._lead)  # which the first task has only now shown
            fits = not gathered or (self._fragment is not None and self._fragment.can_merge(gathered[-1], task))
            if not fits:
                self._send_gathered()
            gathered.append(task)
            if not fits or len(gathered) >= job_size or self._gathered_bytes > limits.share:
                self._send_gathered()
                if not self.jobs[-1].is_open:
                    break  # it was made on the spot, so nothing is gained by running ahead
        # Too few tasks for their overlapping calls wait for more, unless a worker would stand idle.
        if gathered and (self.exhausted or not self._lead or len(self.jobs) < max(1, limits.workers)):
            self._send_gathered()

    def _job_size(self) -> int:
        """As many tasks as make a job worth a message, if the window and the pass have a few jobs for each worker."""
        window, workers, least = self._limits.window, self._limits.workers, max(1, self._lead)
        if self.size is None or self._fragment is None or not workers:
            return least
        if isinstance(length := self._fragment.node.length, int):
            window = min(window, length // self._fragment.size)
        return max(least, min(self._pace.tasks_in_a_job(self._lead, workers), window // (_JOBS_AHEAD * workers)))

    def _has_room(self, job_size: int) -> bool:
        window, workers, share, _ = self._limits
        if self._carried > share and len(self.jobs) >= max(1, workers):
            return False
        # The user has asked for that many calls at a time, however small the window is.
        return self._under_way + job_size <= window or (self._lead > 0 and len(self.jobs) < max(1, 2 * workers))

    def _next_task(self) -> Task | None:
        """Making a task may collect results from the buffers upstream. Those are the bytes that it carries."""
        if self.exhausted:
            return None
        before = self._submitter.collected_bytes
        try:
            task = next(self._tasks)
        except StopIteration:
            task, self.exhausted = None, True
        except Exception as error:
            task, self.exhausted, self.error = None, True, error
        self._gathered_bytes += self._submitter.collected_bytes - before
        self._submitter.collected_bytes = before
        if self._fragment is None and isinstance(task, Compute):
            self._learn_fragment(task.fragment)
        return task

    def _learn_fragment(self, number: int) -> None:
        self._fragment = self._submitter.snapshot.program.fragments[number]
        self._pace = self._submitter.resources.paces.setdefault(number, Pace())
        node = self._fragment.node
        self._lead = max(node.leads, default=0)
        # Tasks that go in turn must run as they were sent, and a table's rows are all of one size.
        self._may_decline = not (node.in_turn or node.per_task > 1)
        self.may_pause = self._may_decline and node.expands and not node.leads

    def _send_gathered(self) -> None:
        parts = self._gathered.copy()
        self._gathered.clear()
        task = merge(parts) if len(parts) > 1 else parts[0]
        self._add(self._submit(task, parts))

    def _add(self, job: Job) -> None:
        """Put a job of new tasks at the back."""
        job.carried, self._gathered_bytes = self._gathered_bytes, 0
        self._carried += job.carried
        self._under_way += len(job.parts)
        self.jobs.append(job)

    def _submit(self, task: Task, parts: Sequence[Task], slot: int | None = None) -> Job:
        """In the current round, with room for twice what is expected of it."""
        window, workers, share, part = self._limits
        room = 0
        if workers and self.size is not None:  # until then, few are sent
            room = int(2 * len(parts) * max(self.size, share / window))
        if isinstance(task, Read):
            # A stream that repeats may get a new reader, which couldn't tell what the old one had declined.
            if workers and not self._submitter.snapshot.program.streams[task.stream].repeatable:
                task = task._replace(round=self._round, room=room)
        elif self.may_pause:
            task = task._replace(round=self._round, room=room, part=part)
        elif workers and self._may_decline:
            task = task._replace(round=self._round, room=room)
        return self._submitter.submit(task, parts, slot)

    def _declined(self, parts: Sequence[Task], carried: int = 0) -> Job:
        """Keeps the place of tasks that wait to be sent."""
        return Job(parts[0], self._submitter.snapshot, parts, state=State.DECLINED, carried=carried)

    # Catching up

    def _begin_round(self) -> None:
        self._round, self._catching_up = next(_rounds), True

    def _is_behind(self) -> bool:
        """Whether it must catch up. It begins to if the job that is wanted next was declined."""
        is_stuck = bool(self.jobs) and self.jobs[0].state is State.DECLINED
        if is_stuck and (not self._catching_up or self.jobs[0].task.round == self._round):
            self._begin_round()
        return self._catching_up

    def _catch_up(self) -> bool:
        """Send declined tasks again, from the front. Says whether that is over, so that `fill` may go on as usual."""
        jobs, window = self.jobs, self._limits.window
        if any(job.is_open and job.task.round != self._round and job.holder is None for job in jobs):
            return False  # the old round is not over: it may yet be declined, or pause on any worker
        holders = {slot for _, slot in self.paused()}
        free = [slot for slot in range(self._limits.workers) or [HERE] if slot not in holders]
        # While a long task goes on, the workers that are free take new tasks too.
        takes_new = any(job.is_paused or (isinstance(job.task, Compute) and job.task.done) for job in jobs)
        sent = sum(len(job.parts) for job in jobs if job.state is not State.DECLINED)
        for index in itertools.count():
            if index == len(jobs):
                if not (takes_new and free and sent < window) or (task := self._next_task()) is None:
                    break
                self._add(self._declined([task]))
            if jobs[index].state is not State.DECLINED:
                continue
            if jobs[index].task.round == self._round:  # a result before it has outgrown this round too
                return False
            if index and (sent >= window or (self.may_pause and not free)):  # the front always goes, or none would
                return False
            slot = None
            if self.may_pause:
                slot = free.pop() if free else self._take_last_worker()
                holders.add(slot)
            self._send_first_task(index, slot)
            sent += 1
        self._catching_up = bool(holders)
        return not holders

    def _send_first_task(self, index: int, slot: int | None) -> None:
        """Of the declined job at this index. Its others keep their place behind it."""
        declined = self.jobs[index]
        first, *others = declined.parts
        self.jobs[index] = self._submit(first, [first], slot)
        self.jobs[index].carried = declined.carried
        if others:
            self.jobs.insert(index + 1, self._declined(others))

    def _take_last_worker(self) -> int:
        """All hold later tasks, as they may after a crash. The last one's will begin anew: none of it has gone on."""
        index, slot = max((index, job.holder) for index, job in enumerate(self.jobs) if job.holder is not None)
        job = self.jobs[index]
        self._submitter.resources.scheduler.cancel([job])
        self.jobs[index] = self._declined(job.parts, job.carried)
        return slot

    # Collecting

    def collect(self) -> Answer | None:
        """Take the front job, and give its answer or raise its error. None if it has made way for its pieces."""
        job = self.jobs.popleft()
        self._carried -= job.carried
        if job.state is State.SPLIT:
            self.jobs.extendleft(reversed(job.pieces))
            return None
        answer, result = job.answer, job.answer.result
        if answer.error is not None:
            raise answer.error
        if result.size > answer.size:
            answer = answer._replace(size=result.size)
        ran = job.parts[: len(job.parts) - result.left]
        self._under_way -= len(ran)
        if result.left:
            self.jobs.appendleft(self._declined(job.parts[len(ran) :]))
        if result.paused or 0 < job.task.room < result.size:
            self._begin_round()
        if result.paused:
            self._ask_for_next_part(job, ran[-1])
        self._note_size(answer, ran)
        if self._fragment is not None:
            self._pace.record(answer.usage.own_seconds, len(ran))
        self._submitter.collected_bytes += answer.size
        return answer

    def _ask_for_next_part(self, job: Job, paused: Task) -> None:
        """The worker knows the job's task as it was sent. Any other would need only the one in it that is paused."""
        sent, result = job.task, job.answer.result
        assert isinstance(sent, Compute) and isinstance(paused, Compute) and isinstance(result, Computed)
        sent = sent._replace(done=sent.done + len(result.elements))
        if sent.merged:  # the tasks before it have ended, and those after it have come back
            paused = paused._replace(done=paused.done + result.counts[-1])
        else:
            paused = paused._replace(done=sent.done, skipped_calls=sent.skipped_calls)
        self.jobs.appendleft(self._submit(sent, [paused], job.answer.slot))
        self._under_way += 1

    def _note_size(self, answer: Answer, tasks: Sequence[Task]) -> None:
        """As if no filter dropped anything, since one that has dropped much may let all the rest through."""
        positions, elements = tasks[0].stop - tasks[0].start, len(answer.result.elements)
        if elements:
            self.size = max(answer.size / min(len(tasks), elements / positions), (self.size or 0) * 0.9)
        elif self.size is None:
            self.size = _UNSEEN * positions
