"""A race's results as stored, and where they leave feedline."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import BEST_PEER, Target
from benchmarks.support.runner import Result, Start, Turn

FORMAT = 1


@dataclass
class Race:
    """One workload's results, with all that the report needs to know about it."""

    name: str
    label: str
    title: str
    unit: str
    is_job: bool
    has_model: bool
    first_epoch_counts: bool
    targets: list[Target]
    results: list[Result]
    seconds: float
    """How long the whole race took."""


@dataclass(frozen=True)
class Standing:
    """A row of the ranking: one of feedline's contenders in a race, in its first epoch or in later ones."""

    race: Race
    ours: Result
    first_epoch: bool = False

    @property
    def label(self) -> str:
        parts = [self.race.label]
        if self.ours.name != "feedline":
            parts.append(self.ours.name.removeprefix("feedline").strip("- "))
        if self.race.first_epoch_counts:
            parts.append("first epoch" if self.first_epoch else "later epochs")
        return ", ".join(parts)

    @property
    def targets(self) -> list[Target]:
        ours = [target for target in self.race.targets if target.contender == self.ours.name]
        return [target for target in ours if target.from_first_epoch or not self.first_epoch]

    def rate(self, result: Result) -> float:
        return result.start.rate if self.first_epoch else result.median.rate

    def rival(self, name: str = BEST_PEER) -> Result | None:
        """The fastest setting of that contender. For a job, a plain loop is a peer like any other."""
        roles = ("peer", "plain") if self.race.is_job else ("peer",)
        ran = [each for each in self.race.results if not each.failure]
        named = [each for each in ran if each.name == name or (name == BEST_PEER and each.role in roles)]
        return max(named, key=self.rate, default=None)

    def ratio(self, over: str = BEST_PEER) -> float | None:
        rival = self.rival(over)
        if self.ours.failure or rival is None:
            return None
        return self.rate(self.ours) / self.rate(rival)


def standings(races: list[Race]) -> list[Standing]:
    """The highest ratio to the best peer first."""

    def rows() -> Iterator[Standing]:
        for race in races:
            for ours in (each for each in race.results if each.role == "feedline"):
                yield Standing(race, ours)
                if race.first_epoch_counts:
                    yield Standing(race, ours, first_epoch=True)

    return sorted(rows(), key=lambda standing: standing.ratio() or 0, reverse=True)


def save(path: Path, machine: dict[str, str], races: list[Race]) -> None:
    content = {"format": FORMAT, "machine": machine, "races": list(map(dataclasses.asdict, races))}
    path.write_text(json.dumps(content, indent=1))


def load(path: Path) -> list[Race]:
    content = json.loads(path.read_text())
    if content.get("format") != FORMAT:
        raise ValueError(f"{path} is not of format {FORMAT}. Delete it, or choose another --output.")
    races = [Race(**each) for each in content["races"]]
    for race in races:
        race.targets = [Target(**each) for each in race.targets]
        race.results = [Result(**each) for each in race.results]
        for result in race.results:
            result.turns = [Turn(*turn) for turn in result.turns]
            result.starts = [Start(*start) for start in result.starts]
    return races
