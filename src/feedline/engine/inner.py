"""The `Loader` inside an adapter or a command, with the handles that a user has no need of."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.engine.engine import Engine
from feedline.engine.loader import Loader
from feedline.engine.wording import FOR_LOADER, Wording
from feedline.plan.compiler import Plan
from feedline.plan.observing import may_be_endless
from feedline.plan.pipeline import Pipeline
from feedline.tasks.indexed import ENDLESS
from feedline.tasks.observing import Observer


class PlanFacts(NamedTuple):
    """What can be told of a pass before it runs, for the data as it is now."""

    length: int | None  # None if it has no end, or if only running it would tell
    is_endless: bool
    may_be_endless: bool  # it is, or the user's code decides where one of its sources ends
    is_seekable: bool  # any element can be computed from its position alone
    runs_user_code: bool
    overlaps_calls: bool  # so a crash can't at once be traced to one of them

    @classmethod
    def of(cls, pipeline: Pipeline, plan: Plan) -> "PlanFacts":
        length, program = plan.root.length, plan.program
        return cls(
            length if isinstance(length, int) else None,
            length == ENDLESS,
            length == ENDLESS or may_be_endless(pipeline),
            plan.seekable,
            program.runs_user_code,
            program.starts_calls_ahead,
        )


class InnerLoader(Loader):
    """A `Loader` that shows its engine.

    Args:
        pipeline: What to run.
        observer: With one, each pass goes over all the data once, and gives an `Observed` for each element.
        wording: How advice names the user's options.
        **options: Those of `Loader`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        observer: Observer[Any] | None = None,
        wording: Wording = FOR_LOADER,
        **options: Any,
    ) -> None:
        self._observer, self._wording = observer, wording
        super().__init__(pipeline, **options)

    @property
    def engine(self) -> Engine:
        return self._engine

    def facts(self) -> PlanFacts:
        return PlanFacts.of(self.pipeline, self._plan())

    def first_epoch(self) -> Iterator[Any]:
        """Begins epoch 0, again if need be. Unlike `iter`, it takes the snapshot now, and raises if that fails."""
        self.set_epoch(0)
        return self._begin()


def options_of(loader: Loader) -> dict[str, Any]:
    """The arguments for another loader that runs its pipeline alike."""
    return {**loader._options, "seed": loader.seed}
