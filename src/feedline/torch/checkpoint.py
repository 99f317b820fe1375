"""What a DataLoader's `state_dict` saves, and whether it fits the loader that it is given to."""

import copy
import numbers
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch.utils import data

from feedline.engine.checkpoint import check_format, damaged, saved_count
from feedline.errors import CheckpointError
from feedline.torch import moments, randomness
from feedline.torch.moments import Moment
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.sampling import Tally

FORMAT = 1

_KIND = "feedline.torch.DataLoader"
_LASTING = "dataset", "length", "generator"  # the rest of an outline may change between two passes


@dataclass
class Course:
    """What it takes to go through one pass again."""

    workers: int
    new_seed: bool  # it drew a base seed, which persistent workers do only once
    opened: Moment  # before `iter()` did anything
    begun: Moment | None = None  # before the first key was drawn or, without keys, at the first `next()`
    number: int | None = None  # how many passes had begun before it
    split: bool = False  # an iterable dataset's batches may depend on the number of workers
    tally: Tally = field(default_factory=Tally)


class Mark(NamedTuple):
    """A place in a pass or, with no course, between two."""

    course: Course | None = None
    position: int = 0
    pipeline: dict[str, Any] | None = None  # the state of the `fl.Loader` inside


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

    def for_another_rank(self, alike: Collection[str]) -> Self:
        """Without the keys of the rank that saved it, and with only those generators that all ranks have alike."""

        def shared(moment: Moment) -> Moment:
            return moment._replace(generators={path: each for path, each in moment.generators.items() if path in alike})

        if (course := self.mark.course) is not None:
            tally, begun = Tally(course.tally.drawn, course.tally.ended), course.begun and shared(course.begun)
            course = replace(course, opened=shared(course.opened), begun=begun, tally=tally)
        return replace(self, now=shared(self.now), mark=self.mark._replace(course=course))

    def to_json(self) -> dict[str, Any]:
        course, position, pipeline = self.mark
        times = [self.now, *filter(None, (course.opened, course.begun) if course else ())]
        return {
            "kind": _KIND,
            "format": FORMAT,
            "loader": dict(self.outline),
            "rank": self.rank,
            "passes": self.passes,
            "position": position,
            "pass": course and _course_to_json(course, position),
            "pipeline": copy.deepcopy(pipeline),
            "seed": self.seed and list(self.seed),
            "epochs": [dict(moment.epochs) for moment in times],
            "samplers": [copy.deepcopy(moment.samplers) for moment in times],
            "origins": dict(self.origins),
            # The states of one generator are much alike, so together they pack to little more than one.
            "generators": {
                path: randomness.pack([moment.generators.get(path) for moment in times]) for path in self.now.generators
            },
        }

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Self:
        check_format(state, _KIND, FORMAT)
        try:
            now, *earlier = _moments_from_json(state)
            course = state["pass"] and _course_from_json(state["pass"], *earlier)
            mark = Mark(course, saved_count(state["position"]), copy.deepcopy(state["pipeline"]))
            rank, passes = saved_count(state["rank"]), saved_count(state["passes"])
            seed = state["seed"] and Seed(*state["seed"])
            return cls(dict(state["loader"]), rank, passes, seed, dict(state["origins"]), now, mark)
        except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
            raise damaged(error) from None


def _course_to_json(course: Course, position: int) -> dict[str, Any]:
    tally = course.tally
    return {
        "workers": course.workers,
        "new_seed": course.new_seed,
        "number": course.number,
        "split": course.split,
        "keys": [tally.drawn, tally.ended, tally.first, randomness.pack(tally.ahead_of(position))],
    }


def _course_from_json(saved: Mapping[str, Any], opened: Moment, begun: Moment | None = None) -> Course:
    drawn, ended, first, ahead = saved["keys"]
    tally = Tally(saved_count(drawn), ended, first, randomness.unpack(ahead))
    return Course(
        saved_count(saved["workers"]), saved["new_seed"], opened, begun, saved["number"], saved["split"], tally
    )


def _moments_from_json(state: Mapping[str, Any]) -> list[Moment]:
    times = zip(state["epochs"], copy.deepcopy(state["samplers"]), strict=True)
    found = [Moment({}, dict(epochs), dict(samplers)) for epochs, samplers in times]
    for path, text in state["generators"].items():
        for moment, generator in zip(found, randomness.unpack(text), strict=True):
            if generator is not None:  # a sampler may make its generator when it is first read
                moment.generators[path] = generator
    return found
