"""`Loader`: each iteration over it is the next epoch of a pipeline."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from feedline.engine.consumer import Consumer
from feedline.engine.engine import Engine, Prepared, Workers
from feedline.engine.passes import Pass
from feedline.pipeline.description import Pipeline, compile_plan, whole_number
from feedline.pipeline.failures import Failure
from feedline.pipeline.seeds import derive


class Loader:
    """Runs a pipeline in parallel. The batches depend only on the pipeline, the seed and the epoch.

    workers: a number of processes, "auto", 0 for inline, or `fl.Threads(n)`.
    seed: None draws one from NumPy's global generator.
    timeout: the seconds that one call of your code may take; None for no limit.
    max_errors: how many failing samples a pass may skip.
    frozen: says that nothing changes between passes, so that one snapshot serves and the next epoch is prefetched.
    prefetch_bytes: a bound on the results that are made ahead of the consumer.
    """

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
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"Loader takes a pipeline, not a {type(pipeline).__name__}: try fl.source(data).batch(n)")
        self.pipeline = pipeline
        self._max_errors, self._frozen = whole_number("max_errors", max_errors), frozen
        self._engine = Engine(workers, timeout, prefetch_bytes)
        self._engine.max_errors = self._max_errors
        self.seed = int(np.random.randint(2**63 - 1, dtype=np.int64)) if seed is None else whole_number("seed", seed)
        self.errors: list[Failure] = []  # the samples that the latest pass has skipped
        self._epoch = 0
        self._prepared: Prepared | None = None  # kept only if frozen
        self._upcoming: Pass | None = None

    def __repr__(self) -> str:
        return f"Loader({self.pipeline!r}, seed={self.seed})"

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    def __len__(self) -> int:
        length = (self._prepared.plan if self._prepared else compile_plan(self.pipeline)).flow.length
        if not isinstance(length, int):
            why = "never ends" if length else "has a length that is not known before it has run"
            raise TypeError(f"{self.pipeline!r} {why}")
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self._epoch = whole_number("the epoch", epoch)

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid."""
        self._engine.close()
        self._prepared = self._upcoming = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _begin(self) -> Consumer:
        engine, epoch = self._engine, self._epoch
        engine.check_open()
        prepared = self._prepared
        if prepared is None or not engine.is_current(prepared):
            prepared = engine.prepare(compile_plan(self.pipeline, stop_at_failure=not self._max_errors))
        current, self._upcoming = self._upcoming, None
        if current is not None and (current.epoch != epoch or current.revoked):
            current = None
        engine.end_passes(but=current)
        current = current or engine.begin(prepared, derive(self.seed, epoch), epoch)
        consumer = Consumer(prepared.host, current, self._max_errors)
        if self._frozen:
            self._prepared = prepared
            self._upcoming = engine.begin(prepared, derive(self.seed, epoch + 1), epoch + 1, after=current)
        self._epoch, self.errors = epoch + 1, consumer.errors
        return consumer


class _Epoch:
    """Begins its pass at the first `next`, because frameworks make iterators that they never use."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._consumer: Consumer | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._consumer is None:
            self._consumer = self._loader._begin()
        return self._consumer.__next__()
