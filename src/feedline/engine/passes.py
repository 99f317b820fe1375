"""One pass over a plan: pulls its output as far ahead as memory allows, and holds what is ready for the consumer.

A plan's sequential nodes are generators that never block. `pump` pulls on the last of them. That reaches down to the
reorder buffers, which submit tasks and give up the results that have come. What comes out at the top goes into `ready`.

Two threads meet here. The one that drives appends to `ready` and rings the `bell`. The consumer takes from `ready`. No
lock is between them, since Ctrl-C could leave it locked: each attribute is written in one step, and the order of the
steps is given where it matters.
"""

import queue
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from feedline.engine.runner import TaskRunner
from feedline.engine.submitter import Resources
from feedline.plan.compiler import Plan
from feedline.shortages import explain
from feedline.tasks.bookmarks import BEGINNING, Bookmark
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.program import Program
from feedline.tasks.sequential import Chunks
from feedline.workers.pool import Snapshot

_MOST_PULLS = 256  # in one go, after which the workers get a look


@dataclass
class End:
    """The last thing that a pass gives."""

    error: BaseException | None = None


class Pass:
    """`Engine.begin` makes it, and explains the arguments. `budget` is the user's `prefetch_bytes`."""

    def __init__(
        self, resources: Resources, plan: Plan, snapshot: Snapshot, seed: int, epoch: int, budget: int | None,
        visit: Iterable[int] | None = None, start: Bookmark = BEGINNING, exact: bool = False,
    ) -> None:  # fmt: skip
        self.runner = TaskRunner(resources, snapshot, epoch, budget, exact)
        self.epoch, self.first = epoch, start.start + start.skip
        self.resume_log, self.feed = self.runner.resume_log, self.runner.feed
        self.ready: deque[Any] = deque()  # elements, and at last an `End`
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.wants_room = 0  # if not 0: it has stopped pulling until `ready` is this short
        self.taking = 0  # 1 while the consumer, having said that there is room, has yet to make it
        self.revoked: BaseException | None = None  # why it was stopped early
        self.finished = False
        self.after: Pass | None = None  # the epoch before, whose tasks go first
        if visit is None:
            self._chunks: Chunks = plan.root.resume(self.runner, seed, start)
        else:
            assert isinstance(plan.root, ParallelMap)
            self._chunks = plan.root.visit(self.runner, seed, visit)

    # For any thread

    @property
    def ready_bytes(self) -> int:
        return int(len(self.ready) * self.runner.element_size)

    def revoke(self, reason: BaseException) -> None:
        """The consumer raises `reason` from now on. The next `pump` finishes the pass."""
        self.revoked = self.revoked or reason
        self.ready = deque()  # lets go of the buffers, and leaves the consumer's own reference consistent
        self.ring()

    def ring(self) -> None:
        """Wake the consumer."""
        if self.bell.empty():
            self.bell.put(None)

    # For the thread that drives

    def pump(self) -> bool:
        """Move finished work on, until nothing more has come or enough is ready. True if it stopped short of that."""
        if self.revoked is not None:
            self.finish(End(self.revoked))
        before = self.after
        if before is not None and not (before.finished or before.runner.all_submitted or before.revoked):
            return False
        self.after, runner = None, self.runner
        try:
            for _ in range(_MOST_PULLS):
                if self.finished or not self._has_room():
                    return False
                collected, runner.waiting = runner.collected, False
                chunk = next(self._chunks)
                self.ready.extend([value for _, value in chunk])
                if runner.waiting and not chunk and collected == runner.collected:
                    return False
            return True
        except StopIteration:
            self.finish(End())
        except Exception as error:
            self.finish(End(error))
        return False

    def _has_room(self) -> bool:
        room = self.runner.window(self.runner.element_size)
        # Set before the length is read, so that a consumer who makes room just now doesn't go unnoticed.
        self.wants_room = max(1, room // 2)
        if -self.taking + len(self.ready) >= room:  # in this order: the consumer shortens `ready`, then clears `taking`
            return False
        self.wants_room = 0
        return True

    def finish(self, end: End) -> None:
        """Closing the sequential nodes cancels their jobs."""
        if not self.finished:
            explain(end.error)
            self.finished, self.wants_room = True, 0
            self.ready.append(end)
            self._chunks.close()
            self.runner.submitter.snapshot = Snapshot(Program())  # a kept iterator must not keep its shared memory
