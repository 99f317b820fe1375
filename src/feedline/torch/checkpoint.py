"""What a DataLoader's `state_dict` saves, and whether it fits the loader that it is given to."""

import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch.utils import data

from feedline.errors import CheckpointError
from feedline.torch import moments
from feedline.torch.dataset_state import GLOBAL_NAMES, State
from feedline.torch.moments import Moment
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import Anchor, Record
from feedline.torch.sampling import Tally

_LASTING = "dataset", "length", "generator"  # the rest of an outline may change between two passes


@dataclass
class InlineLog:
    """Of a pass without workers, whose batches draw from the generators of the user's process."""

    first: int | None = None  # a digest of a stream's first batch
    starts: list[State] = field(default_factory=list)  # for a stream: at `iter()`, and at the first `next()`
    read_ahead: dict[int, State] = field(default_factory=dict)  # before each of the latest batches
    is_read_ahead: bool = False  # something takes batches before the training loop wants them


@dataclass
class Course:
    """What it takes to go through one pass again."""

    workers: int
    new_seed: bool  # it drew a base seed, which persistent workers do only once
    opened: Moment  # before `iter()` did anything
    begun: Moment | None = None  # before the first key was drawn or, without keys, at the first `next()`
    number: int | None = None  # how many passes had begun before it
    tally: Tally = field(default_factory=Tally)
    inline: InlineLog = field(default_factory=InlineLog)
    is_of_format_1: bool = False  # a stream's pass that follows the rules in `format_1.py`
    split: bool = False  # in such a pass, more than one worker may have given batches


class Mark(NamedTuple):
    """A place in a pass or, with no course, between two."""

    course: Course | None = None
    position: int = 0
    pipeline: dict[str, Any] | None = None  # the state of the `fl.Loader` inside
    skipped: int = 0  # samples, which count towards `max_errors`
    own: bytes | None = None  # the dataset's own state, if it is read in the user's process
    workers: Sequence[Record] | None = None
    turn: int = 0  # the worker whose batch is next

    def first_to_redo(self) -> int:
        """The position of the earliest batch that a worker must make again to get here."""
        records = self.workers or ()
        return min([self.position, *(worker + len(records) * each.anchor.made for worker, each in enumerate(records))])


BETWEEN = Mark()


class Seed(NamedTuple):
    """The base seed of persistent workers."""

    value: int
    since: int | None  # the number of the first pass that they made


def outline_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    dataset: Any = loader.dataset
    outline = {"dataset": "a pipeline", "generator": "none" if loader.generator is None else "given"}
    if isinstance(dataset, PipelineDataset):  # its own state tells the rest
        return outline
    indexed, samplers = not isinstance(dataset, data.IterableDataset), moments.samplers_of(loader).values()
    size = getattr(loader.batch_sampler, "batch_size", None)
    return outline | {
        "dataset": "map-style" if indexed else "iterable",
        "length": len(dataset) if indexed and hasattr(dataset, "__len__") else None,
        "batch_size": int(size) if isinstance(size, numbers.Integral) else None,
        "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
        "sampler": " over ".join(type(sampler).__name__ for sampler in samplers) if indexed else None,
        "ranks": moments.place_of(loader)[1],
    }


@dataclass(frozen=True)
class Checkpoint:
    outline: dict[str, Any]
    rank: int
    passes: int
    seed: Seed | None
    origins: dict[str, str]  # how each generator was seeded
    now: Moment
    mark: Mark

    def expect_to_fit(self, loader: data.DataLoader[Any]) -> None:
        found, midway = outline_of(loader), self.mark.course is not None
        for name in found if midway else _LASTING:
            if self.outline.get(name) != found.get(name):
                remedy = "" if name in _LASTING else ", or resume from the end of an epoch"
                raise CheckpointError(
                    f"the state is of a different loader: its {name} was {self.outline.get(name)!r}, and here it is "
                    f"{found.get(name)!r}. Build the loader as it was{remedy}."
                )

    def for_another_rank(self, alike: Collection[str], seeds_from: str) -> Self:
        """Without what is particular to the rank that saved it: its keys, its dataset's state, its own generators.

        `alike` are the paths of the generators that all ranks have alike, and `seeds_from` gives the workers' seeds.
        """

        def shared(state: State) -> State:
            return {path: each for path, each in state.items() if path in alike}

        def shared_moment(moment: Moment) -> Moment:
            return moment._replace(generators=shared(moment.generators))

        mark = self.mark._replace(own=None, workers=self._workers_for_another_rank(seeds_from in alike))
        if (course := mark.course) is not None:
            log = course.inline
            mark = mark._replace(
                course=replace(
                    course,
                    opened=shared_moment(course.opened),
                    begun=course.begun and shared_moment(course.begun),
                    tally=Tally(course.tally.drawn, course.tally.ended),
                    inline=InlineLog(
                        starts=[shared(state) for state in log.starts],
                        read_ahead={number: shared(state) for number, state in log.read_ahead.items()},
                    ),
                )
            )
        return replace(self, now=shared_moment(self.now), mark=mark)

    def _workers_for_another_rank(self, are_seeded_alike: bool) -> list[Record] | None:
        """Those of another rank may have ended their streams elsewhere, so there only the number of batches holds."""
        is_in_a_stream = self.outline["dataset"] == "iterable" and self.mark.course is not None
        if not self.mark.workers or not are_seeded_alike or is_in_a_stream:
            return None
        records = []
        for record in self.mark.workers:
            state = {name: record.anchor.state[name] for name in GLOBAL_NAMES if name in record.anchor.state}
            anchor = Anchor(record.anchor.made, state)
            records.append(Record(record.made, state, state, anchor, anchor))
        return records
