"""Workers whose state carries on from one task to the next, as that of torch's workers does.

A pipeline's task can run anywhere, since it depends on its position alone. Here the adapter says which worker gets each
request, and that worker's `Handler` answers its requests in order. If a worker is lost, its replacement lacks that
state, so the adapter's `Memory` hears of every answer, and adds to a new worker's first request what it needs to catch
up. All of this is one pass over a plan of one node, which is fed the requests.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from feedline.engine.consumer import Consumer
from feedline.engine.engine import Engine
from feedline.order.permutation import Positions
from feedline.plan.compiler import plan_of_node
from feedline.tasks.context import Item, TaskContext
from feedline.tasks.indexed import Fetched, Given
from feedline.tasks.sequential import Fed
from feedline.tasks.stages import Stage
from feedline.tasks.task import Compute, Computed

Request = TypeVar("Request")
Answer = TypeVar("Answer")
Request_contra = TypeVar("Request_contra", contravariant=True)
Answer_co = TypeVar("Answer_co", covariant=True)
Answer_contra = TypeVar("Answer_contra", contravariant=True)


class Handler(Protocol[Request_contra, Answer_co]):
    """The adapter's code. Each worker has a copy."""

    name: str  # in errors and statistics

    def set_up(self, worker: int) -> None:
        """Runs in each worker before its first request."""

    def lay_out(self, request: Request_contra, context: TaskContext) -> tuple[list[Any], Callable[[], Answer_co]]:
        """Reserves the marks of a request's calls, and gives its samples and the function that does the work.

        After a crash it is called in the user's process too, to tell what a mark stood for. So it runs no user code.
        """


class Memory(Protocol[Request, Answer_contra]):
    """What it takes to bring a new worker up to date. Only the thread that drives the workers calls it."""

    def record(self, request: Request, answer: Answer_contra) -> None:
        """Called for each answer, in the order in which its worker made them."""

    def for_new_worker(self, request: Request) -> Request:
        """The request, for a worker that has seen none of those before it."""


class StatefulWorkers(Generic[Request, Answer]):
    """Takes a snapshot of the handler now. The workers last until the engine dismisses them.

    Args:
        engine: Owns the workers.
        handler: Answers the requests.
        roots: The user's objects in the handler, each with the name that an error gives it.
        memory: None says that a lost worker's state doesn't matter, as in an observed pass. A call that keeps costing
            its worker then fails alone, wherever the handler has `guarded` it, and the pass goes on.
    """

    def __init__(
        self,
        engine: Engine,
        handler: Handler[Request, Answer],
        roots: list[tuple[str, object]],
        memory: Memory[Request, Answer] | None,
    ) -> None:
        history = None if memory is None else _History(memory)
        plan = plan_of_node(_Requests(handler)).with_program(
            roots=roots, setup=handler.set_up, reseeds=False, history=history, skips_calls=memory is None
        )
        self._engine, self._prepared = engine, engine.prepare(plan)
        self._consumer: Consumer | None = None

    def begin(self) -> Iterator[Answer]:
        """The answers, in the order of their requests. Ask for one only if a request is unanswered."""
        self._consumer = self._engine.begin(self._prepared, 0, 0, counted=False)
        return self._consumer

    def submit(self, worker: int, request: Request) -> None:
        assert self._consumer is not None
        self._consumer.feed.elements.append((worker, request))
        self._consumer.nudge()

    @property
    def are_dismissed(self) -> bool:
        return self._consumer is not None and self._consumer.is_revoked


class _Requests(Stage):
    """Each position is one pair of a worker's number and a request."""

    in_turn = True

    def __init__(self, handler: Handler[Any, Any]) -> None:
        super().__init__(Given(Fed()), handler.name, runs_user_code=True)
        self.single = self.separable = False
        self._handler = handler

    def worker_for(self, position: int, items: Sequence[Item]) -> int:
        [(_, (worker, _))] = items
        return int(worker)

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        [(_, (_, request))] = context.items
        samples, work = self._handler.lay_out(request, context)
        return Fetched((call() for call in [work]), [samples])


class _History:
    """A `Memory`, in the terms of a `Program`."""

    def __init__(self, memory: Memory[Any, Any]) -> None:
        self._memory = memory

    def record(self, task: Compute, result: Computed) -> None:
        [(_, (_, request))] = task.items
        self._memory.record(request, result.elements[0])

    def for_new_worker(self, task: Compute) -> Compute:
        [(name, (worker, request))] = task.items
        return task._replace(items=[(name, (worker, self._memory.for_new_worker(request)))])
