"""Saves and restores what decides a DataLoader's next order and seeds.

That is three things: the random generators that the loader and its samplers draw from, the epoch numbers that
`set_epoch` gives them, and the `state_dict` of any sampler that has one. They are found anew each time by looking at
the samplers' attributes, and are known by their paths from the loader, which are the same in the next run.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from feedline.lookahead import is_stateful
from feedline.randomness import global_generators
from feedline.torch import stock, stored
from feedline.torch.attribute_watch import InlineWatch
from feedline.torch.dataset_state import OwnState, State
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.survey import GLOBAL_NAMES, Generators, Survey, named_globals, survey

_PLAIN_PACKAGES = "builtins", "numpy", "torch"


class SamplerState(NamedTuple):
    """All that decides the next pass's keys. Each part is keyed by its path from the loader."""

    generators: dict[str, Any]
    epochs: dict[str, int]
    samplers: dict[str, Any]


def _attributes(part: Any) -> dict[str, Any]:
    return getattr(part, "__dict__", {})


def samplers_of(loader: data.DataLoader[object]) -> dict[str, Any]:
    """The one that gives the keys of batches, and all that it wraps."""
    found = [("sampler", loader.sampler if loader.batch_sampler is None else loader.batch_sampler)]
    for path, sampler in found:
        for name, part in _attributes(sampler).items():
            if name == "dataset":  # where Lightning's DistributedSamplerWrapper keeps the one that it wraps
                name, part = "dataset._sampler", _attributes(part).get("_sampler")
            is_sampler = isinstance(part, data.Sampler) or (name.endswith("sampler") and hasattr(part, "__iter__"))
            if is_sampler and not any(part is known for _, known in found):
                found.append((f"{path}.{name}", part))
    return dict(found)


def _is_users_code(sampler: Any) -> bool:
    return isinstance(sampler, Iterator) or type(sampler).__module__.partition(".")[0] not in _PLAIN_PACKAGES


def _is_own_generator(value: Any) -> bool:
    return stored.can_save(value) and not any(value is shared for shared in global_generators())


def _survey_of(loader: data.DataLoader[object]) -> Survey:
    return survey(dataset=loader.dataset, collate_fn=loader.collate_fn)


def generators_of_batches(loader: data.DataLoader[object]) -> Generators:
    """Those that making a batch in this process may draw from. The dataset's own epoch is the script's to set."""
    found = _survey_of(loader)
    inner_epochs = {path: each for path, each in found.epochs.items() if path.rpartition(".")[0] != "dataset"}
    return Generators(named_globals() | found.generators | inner_epochs)


class LocalState:
    """What a pass without workers changes in the user's process: the dataset's own state, and the generators.

    A dataset may make or replace its generators when it is first read. In a resumed job that comes after their states
    were loaded, so those stay `awaited` until `set_up_by` has had the dataset read.
    """

    def __init__(self, loader: data.DataLoader[object]) -> None:
        self.own = OwnState(loader.dataset)
        self.awaited: State = {}
        self._loader = weakref.proxy(loader)  # which holds this
        look = functools.partial(_survey_of, self._loader)
        self.attributes = InlineWatch(look, isinstance(loader.dataset, data.IterableDataset))

    @functools.cached_property
    def generators(self) -> Generators:
        return generators_of_batches(self._loader)

    def look_again(self) -> None:
        vars(self).pop("generators", None)

    def expect(self, loaded: State) -> None:
        """Note which of these states are of the dataset's or the `collate_fn`'s own generators."""
        others = {path: state for path, state in loaded.items() if path not in GLOBAL_NAMES and type(state) is not int}
        self.awaited = {path: state for path, state in others.items() if not path.startswith(("loader.", "sampler."))}

    def set_up_by(self, read: Callable[[], object]) -> None:
        """Read a batch for nothing, and then undo all that it changed of what is saved."""
        states, own = self.awaited | self.generators.states(), self.own.save(None)
        read()
        self.look_again()
        self.generators.set_states(states)
        self.own.load(own)
        self.awaited = {}


def all_generators_of(loader: data.DataLoader[object]) -> Generators:
    """Those in this process that decide the loader's order, seeds or batches."""
    found = generators_of(loader)
    if not loader.num_workers and not isinstance(loader.dataset, PipelineDataset):
        found |= generators_of_batches(loader)
    return found


def generators_of(loader: data.DataLoader[object]) -> Generators:
    """Those that the loader or its samplers may draw from."""
    found = Generators()
    for path, part in {"loader": loader, **samplers_of(loader)}.items():
        if part is not loader and _is_users_code(part):
            found |= named_globals()
        for name, value in _attributes(part).items():
            if _is_own_generator(value):
                found[f"{path}.{name}"] = value
            elif name == "generator":
                found["torch"] = named_globals()["torch"]
    return found


def seeds_from(loader: data.DataLoader[object]) -> str:
    """The path of the generator that gives the base seed."""
    return "loader.generator" if _is_own_generator(loader.generator) else "torch"


def _epoch_counters(loader: data.DataLoader[object]) -> Generators:
    """Those that the script sets: of the dataset itself and of the samplers."""
    parts = {"dataset": loader.dataset, **samplers_of(loader)}.items()
    return Generators({f"{path}.{name}": each for path, part in parts for name, each in stored.epoch_counters(part)})


def epochs_of(loader: data.DataLoader[object]) -> dict[str, int]:
    return _epoch_counters(loader).states()


def rank_and_world_of(loader: data.DataLoader[object]) -> tuple[int, int]:
    """This process's rank and the number of ranks. A sampler may have been told them without torch.distributed."""
    for sampler in samplers_of(loader).values():
        rank, world = (_attributes(sampler).get(name) for name in ("rank", "num_replicas"))
        if type(rank) is int and type(world) is int:
            return rank, world
    return stock.rank_and_world()


def capture(loader: data.DataLoader[object], with_samplers: bool = True) -> SamplerState:
    """The state now. `with_samplers` includes their own `state_dict`s."""
    samplers = _states_of_samplers(loader) if with_samplers else {}
    return SamplerState(generators_of(loader).states(), epochs_of(loader), samplers)


def _states_of_samplers(loader: data.DataLoader[object]) -> dict[str, Any]:
    """A `state_dict` that wants arguments, or refuses, must not stop a pass. A resume checks its order."""
    states = {}
    for path, sampler in samplers_of(loader).items():
        if is_stateful(sampler):
            with contextlib.suppress(Exception):
                states[path] = copy.deepcopy(sampler.state_dict())
    return states


def restore(loader: data.DataLoader[object], sampler_state: SamplerState) -> None:
    """What the state doesn't name stays as it is."""
    for path, sampler in samplers_of(loader).items():
        if path in sampler_state.samplers and is_stateful(sampler):
            sampler.load_state_dict(copy.deepcopy(sampler_state.samplers[path]))
    _epoch_counters(loader).set_states(sampler_state.epochs)
    generators = generators_of(loader)
    if not sampler_state.generators.keys() <= generators.keys():
        generators = all_generators_of(loader)
    generators.set_states(sampler_state.generators)
