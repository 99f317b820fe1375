"""The scheduler under generated orders of results, deaths and deadlines, against a model of its workers."""

from collections import defaultdict, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from feedline.engine import scheduler as s
from feedline.workers.pool import Answer, Death, Progress
from feedline.workers.usage import Usage

TIMEOUT = 100
MODEL_JOBS = st.sampled_from(["sound", "sound", "sound", "crashes", "stalls"])


class Model(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 4))
    def start(self, workers):
        self.workers, self.scheduler = workers, s.Scheduler(workers, TIMEOUT)
        self.queues = defaultdict(deque)  # of [job, whether the worker will skip it]
        self.jobs, self.outcomes, self.killed = [], {}, set()

    def obey(self):
        while commands := self.scheduler.commands():
            for command in commands:
                self.do(command)

    def do(self, command):
        match command:
            case s.Run(slot, job):
                assert slot == job.pin if job.pin is not None else slot < self.workers
                assert not job.cancelled and job not in self.outcomes
                self.queues[slot].append([job, False])
            case s.Recall(slot, position) if position:  # the first has begun
                self.queues[slot][position][1] = True
                self.scheduler.recalled(slot, position)
            case s.Kill(slot):
                job, skip = self.queues.pop(slot)[0]
                assert skip or job.cancelled
            case s.Deliver(job, answer):
                assert answer.result is job
                self.settle(job, "delivered")
            case s.Stalled(slot, job, _, final):
                assert self.queues.pop(slot)[0][0] is job
                self.killed.add(job)
                if final:
                    self.settle(job, "stalls")
            case s.Crashed(_, job, True):
                self.settle(job, "crashes")

    def settle(self, job, outcome):
        assert job not in self.outcomes and not job.cancelled
        self.outcomes[job] = outcome

    def busy(self):
        return sorted(slot for slot, queue in self.queues.items() if queue)

    def work(self, slot, seconds=0.0):
        job, skip = self.queues[slot][0]
        if skip or job.task == "sound":
            self.queues[slot].popleft()
            self.scheduler.answered(Answer(slot, job, usage=Usage(seconds), skipped=skip))
        elif job.task == "crashes":
            self.die(slot, from_outside=False)
        self.obey()

    def die(self, slot, from_outside):
        self.queues.pop(slot, None)
        self.scheduler.died(Death(slot, Progress(1, 1, 0), "", from_outside, ""))

    def pass_time(self, seconds, waited):
        self.scheduler.tick(seconds, waited, {slot: Progress(1, 1, 0) for slot in self.busy()})
        self.obey()

    @rule(kinds=st.lists(MODEL_JOBS, min_size=1, max_size=8), pin=st.sampled_from([None, None, 0, 7]))
    def submit(self, kinds, pin):
        for kind in kinds:
            self.jobs.append(s.Job(kind, pin=pin))
            self.scheduler.submit(self.jobs[-1])
        self.obey()

    @precondition(lambda self: self.busy())
    @rule(data=st.data(), seconds=st.sampled_from([0.0001, 1.0]))
    def answer(self, data, seconds):
        self.work(data.draw(st.sampled_from(self.busy())), seconds)

    @precondition(lambda self: self.busy())
    @rule(data=st.data())
    def kill(self, data):
        slot = data.draw(st.sampled_from(self.busy()))
        self.killed.add(self.queues[slot][0][0])
        self.die(slot, from_outside=True)
        self.obey()

    @rule(seconds=st.sampled_from([0.01, 2, TIMEOUT]), waiting=st.booleans())
    def tick(self, seconds, waiting):
        before = set(self.killed)
        self.pass_time(seconds, seconds if waiting else 0)
        assert waiting or self.killed == before

    @precondition(lambda self: self.jobs)
    @rule(data=st.data())
    def cancel(self, data):
        jobs = data.draw(st.lists(st.sampled_from(self.jobs), max_size=4, unique_by=id))
        self.scheduler.cancel([job for job in jobs if job not in self.outcomes])
        self.obey()

    @invariant()
    def no_job_is_on_two_workers(self):
        live = [job for queue in self.queues.values() for job, skip in queue if not skip and not job.cancelled]
        assert len(live) == len(set(live))
        assert sorted(self.scheduler.busy) == self.busy()

    @invariant()
    def no_worker_idles_beside_waiting_work(self):
        queued = {job for queue in self.queues.values() for job, skip in queue if not skip}
        for job in self.jobs:
            if not (job.cancelled or job in self.outcomes or job in queued):
                assert all(self.queues[slot] for slot in (range(self.workers) if job.pin is None else [job.pin]))

    def teardown(self):
        """Whatever has happened, every job is accounted for once the workers are left to work."""
        for _ in range(20 * len(getattr(self, "jobs", ()))):
            for slot in self.busy():
                while self.queues[slot] and (self.queues[slot][0][1] or self.queues[slot][0][0].task != "stalls"):
                    self.work(slot)
            if not any(self.queues[slot][0][0].task != "stalls" for slot in self.busy()):
                self.pass_time(TIMEOUT, TIMEOUT)
        for job in getattr(self, "jobs", ()):
            if not job.cancelled:
                expected = "delivered" if job.task == "sound" else job.task
                assert self.outcomes[job] == expected or job in self.killed
        assert not hasattr(self, "jobs") or (self.scheduler.settled and self.scheduler.next_tick() is None)


TestScheduler = Model.TestCase
TestScheduler.settings = settings(
    max_examples=150, stateful_step_count=40, deadline=None, derandomize=True, database=None
)


def started(count, workers=1):
    scheduler, jobs = s.Scheduler(workers, TIMEOUT), [s.Job(number) for number in range(count)]
    for job in jobs:
        scheduler.submit(job)
    return scheduler, jobs, scheduler.commands()


def test_progress_within_a_task_resets_its_deadline():
    scheduler, _, _ = started(1)
    for mark in range(1, 10):
        for _ in range(3):
            scheduler.tick(10, 10, {0: Progress(1, mark, 0)})
    assert scheduler.commands() == []


def test_a_slow_sample_is_reported_once_then_tried_twice():
    scheduler, _, _ = started(1)
    seen = []
    for _ in range(2 * 11):
        scheduler.tick(10, 10, {0: Progress(1, 1, 0)})
        seen += [(type(command), getattr(command, "final", None)) for command in scheduler.commands()]
    assert seen == [(s.Slow, None), (s.Stalled, False), (s.Run, None), (s.Slow, None), (s.Stalled, True)]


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
