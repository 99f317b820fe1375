"""The scheduler under generated orders of results, deaths and deadlines, against a model of its workers."""

import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import feedline as fl
from feedline.engine import scheduler as s
from feedline.engine.capacity import Capacity
from feedline.engine.jobs import Job, State
from feedline.engine.retries import RetryPolicy
from feedline.engine.wording import FOR_LOADER
from feedline.tasks.task import Compute, Computed, merge
from feedline.workers.pool import Answer, Death, Progress, Snapshot, Stall
from feedline.workers.usage import Usage

pytestmark = pytest.mark.filterwarnings("ignore:feedline")

TIMEOUT = 100
FATES = st.sampled_from(["sound", "sound", "sound", "sound", "raises", "crashes", "stalls"])
ERRORS = {"raises": KeyError, "crashes": fl.WorkerCrashError, "stalls": fl.StallError}
SNAPSHOT = Snapshot(SimpleNamespace(skips_calls=False, locate=lambda task, *_: ("map(f)", task.start)))
IN_A_CALL = Progress(1, 1, 0)


def new_scheduler(workers):
    scheduler = s.Scheduler(RetryPolicy(Capacity(workers, workers), TIMEOUT, FOR_LOADER), TIMEOUT, 64)
    scheduler.use(range(workers))
    return scheduler


def new_job(positions, pin=None):
    parts = [Compute(0, 0, position, position + 1) for position in positions]
    return Job(merge(parts) if len(parts) > 1 else parts[0], SNAPSHOT, parts, pin=pin)


class Model(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 4))
    def start(self, workers):
        self.workers, self.scheduler = workers, new_scheduler(workers)
        self.queues = defaultdict(deque)  # of [job, whether the worker will skip it]
        self.fates, self.submitted, self.ended = [], [], {}
        self.killed = set()  # the positions whose worker was lost through no fault of theirs

    @property
    def jobs(self):
        return [each for job in self.submitted for each in (job, *job.pieces)]

    def fate(self, job):
        return next((self.fates[part.start] for part in job.parts if self.fates[part.start] != "sound"), "sound")

    def obey(self):
        while commands := self.scheduler.commands():
            for command in commands:
                match command:
                    case s.Run(slot, job):
                        assert slot == job.pin if job.pin is not None else slot < self.workers
                        assert job not in self.ended
                        self.queues[slot].append([job, False])
                    case s.Recall(slot, position) if position:  # the first has begun
                        self.queues[slot][position][1] = True
                        self.scheduler.recalled(slot, position)

    def busy(self):
        return sorted(slot for slot, queue in self.queues.items() if queue)

    def is_stalling(self, slot):
        job, skip = self.queues[slot][0]
        return not skip and self.fate(job) == "stalls"

    def work(self, slot, seconds=0.0):
        job, skip = self.queues[slot][0]
        if skip or self.fate(job) in ("sound", "raises"):
            self.queues[slot].popleft()
            error = KeyError() if self.fate(job) == "raises" else None
            result = Computed([part.start for part in job.parts], [], [])
            self.scheduler.answered(Answer(slot, result, error, usage=Usage(seconds), skipped=skip))
        elif self.fate(job) == "crashes":
            self.lose(Death(slot, IN_A_CALL, "", False, ""))
        self.obey()

    def lose(self, loss):
        job, _ = self.queues.pop(loss.slot)[0]
        if isinstance(loss, Stall) or loss.from_outside:
            self.killed.update(part.start for part in job.parts)
        self.scheduler.lost(loss)

    def pass_time(self, seconds, waited):
        for slot in self.scheduler.tick(seconds, waited, dict.fromkeys(self.busy(), IN_A_CALL)):
            job, skip = self.queues[slot][0]
            assert waited or skip or job.state is State.CANCELLED
            self.lose(Stall(slot, IN_A_CALL))
        self.obey()

    @rule(
        jobs=st.lists(st.lists(FATES, min_size=1, max_size=2), min_size=1, max_size=6),
        pin=st.sampled_from([None, None, 0, 7]),
    )
    def submit(self, jobs, pin):
        for fates in jobs:
            self.submitted.append(new_job(range(len(self.fates), len(self.fates) + len(fates)), pin))
            self.fates += fates
            self.scheduler.submit(self.submitted[-1])
        self.obey()

    @precondition(lambda self: self.busy())
    @rule(data=st.data(), seconds=st.sampled_from([0.0001, 1.0]))
    def answer(self, data, seconds):
        self.work(data.draw(st.sampled_from(self.busy())), seconds)

    @precondition(lambda self: self.busy())
    @rule(data=st.data())
    def kill(self, data):
        self.lose(Death(data.draw(st.sampled_from(self.busy())), IN_A_CALL, "", True, ""))
        self.obey()

    @precondition(lambda self: self.busy())
    @rule()
    def replace_all(self):
        self.queues.clear()
        self.scheduler.replaced_all()
        self.obey()

    @rule(seconds=st.sampled_from([0.01, 2, TIMEOUT]), waiting=st.booleans())
    def tick(self, seconds, waiting):
        self.pass_time(seconds, seconds if waiting else 0)

    @precondition(lambda self: self.submitted)
    @rule(data=st.data())
    def cancel(self, data):
        jobs = data.draw(st.lists(st.sampled_from(self.submitted), max_size=4, unique_by=id))
        self.scheduler.cancel(jobs)
        assert not any(each.is_open for job in jobs for each in (job, *job.pieces))
        self.obey()

    @invariant()
    def a_job_that_has_ended_stays_as_it_is(self):
        for job in self.jobs:
            if job in self.ended or not job.is_open:
                assert self.ended.setdefault(job, job.state) is job.state

    @invariant()
    def each_job_that_is_sent_is_on_one_worker(self):
        live = [job for queue in self.queues.values() for job, skip in queue if not skip and job.is_open]
        assert sorted(live, key=id) == sorted((job for job in self.jobs if job.state is State.SENT), key=id)
        assert sorted(self.scheduler.busy) == self.busy()

    @invariant()
    def no_worker_idles_beside_waiting_work(self):
        for job in self.jobs:
            if job.state is State.WAITING:
                assert all(self.queues[slot] for slot in (range(self.workers) if job.pin is None else [job.pin]))

    def teardown(self):
        """Whatever has happened, every job is accounted for once the workers are left to work."""
        if not hasattr(self, "fates"):
            return
        for _ in range(20 * len(self.fates)):
            for slot in self.busy():
                while self.queues[slot] and not self.is_stalling(slot):
                    self.work(slot)
            if all(map(self.is_stalling, self.busy())):
                self.pass_time(TIMEOUT, TIMEOUT)
        for job in self.jobs:
            if job.state is State.DONE:
                assert self.fate(job) == "sound" and job.answer.result.elements == [part.start for part in job.parts]
            elif job.state is State.FAILED:
                [part] = job.parts  # so the tasks that were merged with it have not failed
                assert type(job.answer.error) is ERRORS.get(self.fate(job)) or part.start in self.killed
            elif job.state is not State.CANCELLED:
                assert [piece.task.start for piece in job.pieces] == [part.start for part in job.parts]
        assert self.scheduler.settled and self.scheduler.next_tick() is None


TestScheduler = Model.TestCase
TestScheduler.settings = settings(
    max_examples=150, stateful_step_count=40, deadline=None, derandomize=True, database=None
)


def started(count, workers=1):
    scheduler, jobs = new_scheduler(workers), [new_job([number]) for number in range(count)]
    for job in jobs:
        scheduler.submit(job)
    return scheduler, jobs, scheduler.commands()


def test_progress_within_a_task_resets_its_deadline():
    scheduler, _, _ = started(1)
    for mark in range(1, 10):
        for _ in range(3):
            assert scheduler.tick(10, 10, {0: Progress(1, mark, 0)}) == []
    assert scheduler.commands() == []


def test_a_slow_sample_is_reported_once_then_tried_twice():
    scheduler, [job], _ = started(1)
    seen = []
    for _ in range(2 * 11):
        for slot in scheduler.tick(10, 10, {0: IN_A_CALL}):
            scheduler.lost(Stall(slot, IN_A_CALL))
            seen.append(job.state)
        seen += map(type, scheduler.commands())
    assert seen == [s.Slow, State.WAITING, s.Run, s.Slow, State.FAILED]


@pytest.mark.parametrize(("from_outside", "tries"), [(False, 3), (True, 12)])
def test_a_call_that_costs_its_worker_has_so_many_tries_and_each_but_the_last_is_warned_of(from_outside, tries):
    scheduler, [job], runs = started(1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        while job.is_open:
            scheduler.lost(Death(0, IN_A_CALL, "it died", from_outside, ""))
            runs += scheduler.commands()
    assert (len(runs), len(caught)) == (tries, tries - 1)
    assert (job.answer.error.stage, job.answer.error.sample) == ("map(f)", 0)


def test_work_queued_behind_a_straggler_moves_to_an_idle_worker():
    scheduler, jobs, _ = started(6, workers=2)
    scheduler.answered(Answer(1, usage=Usage(0.0001)))
    on_free_worker = [command for command in scheduler.commands() if isinstance(command, s.Run) and command.slot == 1]
    for _ in on_free_worker:
        scheduler.answered(Answer(1, usage=Usage(0.0001)))
    scheduler.commands()
    for _ in range(2):
        scheduler.tick(0.01, 0.01, {0: Progress(1, 1, 0)})
    recalls = scheduler.commands()
    assert recalls == [s.Recall(0, 1), s.Recall(0, 2)]
    for recall in recalls:
        scheduler.recalled(*recall)
    assert scheduler.commands() == [s.Run(1, jobs[3]), s.Run(1, jobs[5])]
