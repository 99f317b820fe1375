"""The contents of a DataLoader's saved state, and whether they fit the loader that they are given to.

A `Checkpoint` holds the generators as they are now, and a `SavePoint`. In the middle of a pass, that has the pass's
`PassRecord` and the position in it. `checkpointer.py` makes and uses these, and `state_format.py` turns them into JSON.
"""

import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch.utils import data

from feedline.errors import CheckpointError
from feedline.torch import sampler_states
from feedline.torch.dataset_state import State
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import WorkerRecord
from feedline.torch.sampler_states import SamplerState
from feedline.torch.sampling import KeyLog
from feedline.torch.survey import GLOBAL_NAMES

Outline = dict[str, str | int | None]  # how a loader was built, as far as a state must fit it

_LASTING = "dataset", "length", "generator"  # the rest of an outline may change between two passes


@dataclass
class InlineLog:
    """Of a pass without workers, whose batches draw from the generators of the user's process."""

    first: int | None = None  # a digest of a stream's first batch
    starts: list[State] = field(default_factory=list)  # for a stream: at `iter()`, and at the first `next()`
    read_ahead: dict[int, State] = field(default_factory=dict)  # before each of the latest batches
    is_read_ahead: bool = False  # something takes batches before the training loop wants them


@dataclass
class PassRecord:
    """What it takes to go through one pass again."""

    workers: int
    new_seed: bool  # it drew a base seed, which persistent workers do only once
    opened: SamplerState  # before `iter()` did anything
    begun: SamplerState | None = None  # before the first key was drawn or, without keys, at the first `next()`
    number: int = 0  # how many passes had begun before it
    key_log: KeyLog = field(default_factory=KeyLog)
    inline: InlineLog = field(default_factory=InlineLog)
    is_of_format_1: bool = False  # a stream's pass that follows the rules in `format_1.py`
    split: bool = False  # in such a pass, more than one worker may have given batches


class SavePoint(NamedTuple):
    """A place in a pass or, with no `pass_record`, between two."""

    pass_record: PassRecord | None = None
    position: int = 0
    pipeline: dict[str, Any] | None = None  # the state of the `fl.Loader` inside
    skipped: int = 0  # samples, which count towards `max_errors`
    own: bytes | None = None  # the dataset's own state, if it is read in the user's process
    workers: Sequence[WorkerRecord] | None = None
    turn: int = 0  # the worker whose batch is next

    def first_to_redo(self) -> int:
        """The position of the earliest batch that a worker must make again to get here."""
        records = self.workers or ()
        return min(
            [self.position, *(worker + len(records) * each.restore_point.made for worker, each in enumerate(records))]
        )


BETWEEN = SavePoint()


class Seed(NamedTuple):
    """The base seed of persistent workers."""

    value: int
    since: int | None  # the number of the first pass that they made


def outline_of(loader: data.DataLoader[object]) -> Outline:
    dataset: Any = loader.dataset
    outline: Outline = {"dataset": "a pipeline", "generator": "none" if loader.generator is None else "given"}
    if isinstance(dataset, PipelineDataset):  # its own state tells the rest
        return outline
    indexed, samplers = not isinstance(dataset, data.IterableDataset), sampler_states.samplers_of(loader).values()
    size = getattr(loader.batch_sampler, "batch_size", None)
    return outline | {
        "dataset": "map-style" if indexed else "iterable",
        "length": len(dataset) if indexed and hasattr(dataset, "__len__") else None,
        "batch_size": int(size) if isinstance(size, numbers.Integral) else None,
        "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
        "sampler": " over ".join(type(sampler).__name__ for sampler in samplers) if indexed else None,
        "ranks": sampler_states.rank_and_world_of(loader)[1],
    }


@dataclass(frozen=True)
class Checkpoint:
    """A whole saved state."""

    outline: Outline
    rank: int  # that saved it
    passes: int  # that had begun
    seed: Seed | None
    origins: dict[str, str]  # how each generator was seeded
    now: SamplerState
    point: SavePoint
    lost: str | None = None  # without workers, an attribute of the dataset that has changed and is not saved

    def expect_to_fit(self, loader: data.DataLoader[object]) -> None:
        found, midway = outline_of(loader), self.point.pass_record is not None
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

        def shared_part(sampler_state: SamplerState) -> SamplerState:
            return sampler_state._replace(generators=shared(sampler_state.generators))

        point = self.point._replace(own=None, workers=self._workers_for_another_rank(seeds_from in alike))
        if (pass_record := point.pass_record) is not None:
            log = pass_record.inline
            starts = [shared(state) for state in log.starts]
            read_ahead = {number: shared(state) for number, state in log.read_ahead.items()}
            pass_record = replace(
                pass_record,
                opened=shared_part(pass_record.opened),
                begun=pass_record.begun and shared_part(pass_record.begun),
                key_log=KeyLog(pass_record.key_log.drawn, pass_record.key_log.ended),
                inline=InlineLog(None, starts, read_ahead),
            )
            point = point._replace(pass_record=pass_record)
        return replace(self, now=shared_part(self.now), point=point)

    def _workers_for_another_rank(self, are_seeded_alike: bool) -> list[WorkerRecord] | None:
        """Those of another rank may have ended their streams elsewhere, so there only the number of batches holds."""
        is_in_a_stream = self.outline["dataset"] == "iterable" and self.point.pass_record is not None
        if not self.point.workers or not are_seeded_alike or is_in_a_stream:
            return None
        records = []
        for record in self.point.workers:
            made, state = record.restore_point
            of_globals = {name: state[name] for name in GLOBAL_NAMES if name in state}
            records.append(WorkerRecord.at(made, of_globals)._replace(made=record.made))
        return records
