"""`Loader`: each iteration over it is the next epoch of a pipeline.

The loader knows which epoch is next, and where a loaded state says that it begins. At a pass's first `next()` it
compiles the pipeline for the data as it is then, has its `Engine` take a snapshot, and begins the pass. `state_dict`
reads the position from the pass under way.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from feedline.arguments import whole_number
from feedline.data.failures import Failure
from feedline.engine.checkpoint import Checkpoint, Underway
from feedline.engine.consumer import TWO_THREADS
from feedline.engine.engine import Engine, Prepared, Workers
from feedline.engine.stats import Stats
from feedline.engine.wording import FOR_LOADER
from feedline.errors import UsageError
from feedline.order.blocks import NEWEST, Order
from feedline.order.seeds import derive
from feedline.plan.compiler import Plan, compile_plan
from feedline.plan.pipeline import Pipeline
from feedline.tasks.bookmarks import BEGINNING
from feedline.tasks.observing import Observer
from feedline.tasks.timeout import waiting_at_most


class Loader:
    """Runs a pipeline in parallel. The batches depend only on the pipeline, the seed and the epoch.

    Each iteration over it is the next epoch. `len(loader)` is exact, or a `TypeError` if it isn't known in advance.

    Args:
        pipeline: What to compute.
        workers: A number of processes, "auto" to tune that as it runs, 0 to run in this process, `fl.Forked(n)`,
            `fl.Threads(n)` or `fl.ray.Workers(n)`.
        seed: Decides the order and the draws of every epoch. None draws one from NumPy's global generator.
        timeout: The seconds that one call of your code may take while you wait, or None for no limit.
        max_errors: How many failing samples a pass may skip.
        frozen: Says that nothing changes between passes, so that one snapshot serves and the next epoch is prefetched.
        prefetch_bytes: A bound on the results that are made ahead of the consumer. By default it is 256 MB, which
            "auto" adjusts, or two results for each worker if that is more.
        progress: Shows a bar for each pass.
        trace: A file to write a timeline of the workers and the consumer to, for Perfetto.
        setup: A function of no arguments that each worker process runs before its first sample of a pass.

    Attributes:
        seed: The one that was given, drawn or loaded.
        errors: The samples that the latest pass has skipped, each with `stage`, `sample`, `error` and `traceback`.
    """

    # Only an `InnerLoader` has others.
    _wording = FOR_LOADER
    _observer: Observer[Any] | None = None

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        workers: Workers = "auto",
        seed: int | None = None,
        timeout: float | None = 300,
        max_errors: int = 0,
        frozen: bool = False,
        prefetch_bytes: int | None = None,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
        setup: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"Loader takes a pipeline, not a {type(pipeline).__name__}: try fl.source(data).batch(n)")
        self.pipeline = pipeline
        self._max_errors, self._frozen = whole_number("max_errors", max_errors), frozen
        _expect_equal_steps(pipeline)
        self._engine = Engine(workers, timeout, prefetch_bytes, max_errors, progress, self._wording)
        if setup is not None and not callable(setup):
            raise TypeError(f"setup takes a function of no arguments, not {setup!r}")
        self._setup, self._timeout = setup, timeout
        self._options = dict(  # noqa: C408
            workers=workers, timeout=timeout, max_errors=max_errors, frozen=frozen, prefetch_bytes=prefetch_bytes,
            setup=setup,
        )  # fmt: skip
        self.seed = _seed_for(pipeline) if seed is None else whole_number("seed", seed)
        if trace is not None:
            self._engine.trace(trace)
        self.errors: list[Failure] = []  # the samples that the latest pass has skipped
        self._epoch = 0
        self._prepared: Prepared | None = None  # kept only if frozen
        self._resume: Checkpoint | None = None  # where the next pass begins, if not at its start
        self._underway: Underway | None = None
        self._state_source: Callable[[], dict[str, Any] | None] | None = None  # set by what reads ahead of the user

    def __repr__(self) -> str:
        return f"Loader({self.pipeline!r}, seed={self.seed})"

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    def __len__(self) -> int:
        length = self._plan().root.length
        if not isinstance(length, int):
            why = "never ends" if length else "has a length that is not known before it has run"
            raise TypeError(f"{self.pipeline!r} {why}")
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a state of this epoch has been loaded, the pass still goes on from it.

        Args:
            epoch: Its number, from 0.
        """
        self._epoch, self._state_source = whole_number("the epoch", epoch), None
        if self._resume is not None and self._resume.epoch != self._epoch:
            self._resume = None
        if self._underway is not None:
            self._underway.set_aside()

    def state_dict(self) -> dict[str, Any]:
        """How far the consumer has got, as plain JSON data."""
        return (self._state_source and self._state_source()) or self._own_state()

    def _own_state(self) -> dict[str, Any]:
        current = self._underway.checkpoint() if self._underway else None
        current = current or self._resume or Checkpoint.first(self.pipeline, self._plan(), self.seed, self._epoch)
        return current.to_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that the state is of, and take its seed. A pass under way ends.

        Args:
            state: What `state_dict` gave, for a pipeline that was built alike.

        Raises:
            CheckpointError: It is damaged, or is of another pipeline or other data.
        """
        loaded, plan = Checkpoint.from_json(state), self._plan()
        fitted = loaded.fitted_to(self.pipeline, plan)
        if fitted.rest is not None:  # compiling raises if it can't be done
            self._compile(fitted.rest_of(self.pipeline, plan), fitted.order)
        self._engine.end_passes()
        self.seed, self._epoch = loaded.seed, loaded.epoch
        self._resume = loaded if loaded.position or loaded.rest else None
        self._underway = self._state_source = None

    def stats(self) -> Stats:
        """Where the time has gone, over all passes so far. Print it for a table."""
        return self._engine.stats()

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid."""
        self._engine.close()
        self._prepared = None
        if self._underway is not None:  # which holds the plan, and through it any cache
            self._resume, self._underway = self._underway.checkpoint() or self._resume, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _compile(self, pipeline: Pipeline, order: Order = NEWEST) -> Plan:
        with waiting_at_most(self._timeout):
            return compile_plan(pipeline, not self._max_errors, order=order, observer=self._observer)

    def _plan(self) -> Plan:
        return self._prepared.plan if self._prepared else self._compile(self.pipeline)

    def _prepare(self) -> Prepared:
        """A new snapshot, unless frozen."""
        self._engine.check_open()
        prepared = self._prepared
        if prepared is None or not self._engine.is_current(prepared):
            prepared = self._engine.prepare(self._compile(self.pipeline), self._setup)
            self._prepared = prepared if self._frozen else None
        return prepared

    def _prepare_resume(self, resume: Checkpoint) -> tuple[Prepared, Checkpoint]:
        plan = self._plan()
        begun = resume.fitted_to(self.pipeline, plan)  # the data may have changed since the state was loaded
        begun.warn_of_replay(plan)
        if begun.rest is None and begun.order == plan.order:
            return self._prepare(), begun
        self._prepared = None
        rest = self._compile(begun.rest_of(self.pipeline, plan), begun.order)
        return self._engine.prepare(rest, self._setup), begun

    def _begin(self) -> Iterator[Any]:
        engine, epoch, seed = self._engine, self._epoch, derive(self.seed, self._epoch)
        if self._resume is None:
            prepared = self._prepare()
            begun, start = Checkpoint.first(self.pipeline, prepared.plan, self.seed, epoch), BEGINNING
        else:
            prepared, begun = self._prepare_resume(self._resume)
            start = begun.start_in(prepared.plan, seed)
        consumer = engine.begin(
            prepared,
            seed,
            epoch,
            start=start,
            exact=start is begun.bookmark,
            skipped=begun.skipped,
            even=self.pipeline._traits.even,
            next_seed=derive(self.seed, epoch + 1) if self._prepared is prepared else None,
        )
        # No call comes after this one, so Ctrl-C can't use up an epoch that the caller never gets.
        self._underway = Underway(begun, prepared.plan.root, seed, consumer.resume_log, consumer.received)
        self._epoch, self.errors, self._resume, self._state_source = epoch + 1, consumer.errors, None, None
        return consumer


def _seed_for(pipeline: Pipeline) -> int:
    if not pipeline._traits.needs_one_seed:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))
    if pipeline._traits.random:
        raise ValueError(
            "a sharded, random pipeline needs the same seed on every rank, or the ranks' parts would overlap: "
            "give one, as in fl.Loader(pipeline, seed=0)"
        )
    return 0


def _expect_equal_steps(pipeline: Pipeline) -> None:
    traits = pipeline._traits
    if traits.uneven:
        raise ValueError(
            f"with {traits.uneven} in {pipeline!r}, ranks may take different numbers of steps, and the job would hang. "
            'Put .shard(tail="drop") after it; or fix the number of steps, as in '
            '.shard(tail="drop").filter(fn).repeat().batch(n).take(steps); or, for evaluation, use tail="keep".'
        )


class _Epoch:
    """Begins its pass at the first `next`, because frameworks make iterators that they never use."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._consumer: Iterator[Any] | None = None
        self._is_beginning = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._consumer is None:
            if self._is_beginning:
                raise UsageError(TWO_THREADS)
            self._is_beginning = True
            try:
                self._consumer = self._loader._begin()
            finally:
                self._is_beginning = False
        return self._consumer.__next__()
