"""How many tasks to merge into one job: as many as make it worth a message.

A message and its answer cost the two processes about 0.1 ms, which is more than many tasks take. The bounds of a task
can't grow to make up for that, since they decide its random draws. So neighbours travel together, and are still seeded
one by one. That changes no result, and may therefore depend on timing.
"""

from dataclasses import dataclass

_JOB_SECONDS = 0.01  # of work in one job
_PROOF = 100  # tasks that must have been short before any are merged, as a slow one holds up its companions
_ROUNDS, _ROUNDS_SECONDS = 16, 2.0  # of overlapping calls in one job, at most


@dataclass
class Pace:
    """How long the tasks of one fragment take. It is remembered from pass to pass."""

    seconds: float = 0  # of one task, lately
    count: int = 0  # the tasks that have been timed

    def record(self, seconds: float, tasks: int) -> None:
        """A job of this many tasks took this long."""
        self.count += tasks
        self.seconds += (seconds / tasks - self.seconds) / min(self.count, 8)

    def tasks_in_a_job(self, lead: int, workers: int) -> int:
        """Those that take ten milliseconds together.

        Args:
            lead: for a stage with `concurrency`, how many tasks it takes to have that many calls; otherwise 0. At the
                end of such a job the worker waits for the last of its calls, so it is made several rounds long.
            workers: how many share the work. At the start, jobs grow no faster than each of them gets some.
        """
        seconds = max(self.seconds, 1e-6)
        if lead:
            return int(min(_ROUNDS * lead, _ROUNDS_SECONDS / seconds, self.count / workers))
        if self.count < _PROOF:
            return 1
        return int(_JOB_SECONDS / seconds)
