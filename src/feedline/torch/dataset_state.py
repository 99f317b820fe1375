"""What making batches changes in a worker: its random generators, and whatever the dataset's `state_dict` gives.

A state maps the path of each generator to that generator's state, and OWN to the pickled `state_dict`s. A worker's
states leave out what is still as it was set up, which a worker with the same seed has anyway.
"""

import contextlib
import pickle
from typing import Any

from feedline.errors import private
from feedline.lookahead import is_stateful
from feedline.torch import randomness
from feedline.torch.fetching import Reader
from feedline.torch.survey import survey
from feedline.transport.generator_kinds import global_generators
from feedline.transport.graph import attributes

State = dict[str, Any]

OWN = "state_dict"
OWN_BEFORE = "state_dict before"  # of a persistent worker's stream, from before its latest batch
PASSES_SINCE = "passes since"  # how many passes have read one batch each from there, the first of them its rest
HAS_WORKED = "has worked"  # the dataset may have set itself up while it made its first batch
NOT_GENERATORS = frozenset({OWN, OWN_BEFORE, PASSES_SINCE, HAS_WORKED})
GLOBAL_NAMES = ("random", "numpy", "torch")

_SIZED = (list, dict, set)
_MOST_WATCHED = 64  # objects


class OwnState:
    """The `state_dict` of a dataset and of its iterator, saved and loaded in the order that torchdata uses."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._sticky: list[tuple[Any, Any]] = []

    def exists(self, iterator: Any) -> bool:
        return is_stateful(self._dataset) or is_stateful(iterator)

    def save(self, iterator: Any) -> bytes | None:
        """None if there is none to be had. torch never asks for it, so its failure must not stop a pass."""
        if not self.exists(iterator):
            return None
        parts: Any = self._dataset, None if iterator is self._dataset else iterator
        with contextlib.suppress(Exception):
            return pickle.dumps([part.state_dict() if is_stateful(part) else None for part in parts])
        return None

    def load(self, saved: bytes | None) -> None:
        """Before `iter(dataset)`."""
        if saved is not None and (state := pickle.loads(saved)[0]) is not None and is_stateful(self._dataset):
            self._sticky = self._sticky or _hugging_face_streams(self._dataset)
            self._dataset.load_state_dict(state)

    def load_into(self, iterator: Any, saved: bytes | None) -> None:
        if saved is not None and (state := pickle.loads(saved)[1]) is not None and is_stateful(iterator):
            iterator.load_state_dict(state)

    def begin_anew(self) -> None:
        """A Hugging Face stream would begin every later pass, too, where a loaded state has put it."""
        while self._sticky:
            stream, start = self._sticky.pop()
            stream._starting_state_dict = start


def _hugging_face_streams(dataset: Any) -> list[tuple[Any, Any]]:
    holders = [dataset, *survey(dataset=dataset).holders.values()]
    streams = (each for each in holders if type(each).__module__ == "datasets.iterable_dataset")
    return [(stream, private(stream, "_starting_state_dict", "datasets")) for stream in streams]


class DatasetState:
    """Follows one worker's copy of a dataset."""

    def __init__(self, reader: Reader) -> None:
        self.own = OwnState(reader.recipe.dataset)
        self.last_own: bytes | None = None  # as it was when last looked at
        self._reader = reader
        self.look_again()
        self._as_set_up = self._generator_states()
        self._last = dict(self._as_set_up)

    def look_again(self) -> None:
        """After a first batch, in which a dataset may have made generators and opened files."""
        found = survey(dataset=self._reader.recipe.dataset, collate_fn=self._reader.recipe.collate_fn)
        self._generators = dict(zip(GLOBAL_NAMES, global_generators())) | found.generators
        self.has_generators = bool(found.generators)
        # What torch's own DataPipes count is for their own snapshots.
        holders = [
            (path, each) for path, each in found.holders.items() if not type(each).__module__.startswith("torch.")
        ]
        self._watched = [(path, holder, _outline(holder)) for path, holder in holders[:_MOST_WATCHED]]

    def _generator_states(self) -> State:
        return {path: randomness.state_of(generator) for path, generator in self._generators.items()}

    def changes(self) -> State:
        """What differs from the last call."""
        last = self._last
        changes = {
            path: now for path, now in self._generator_states().items() if not randomness.same(now, last.get(path))
        }
        self.last_own = self.own.save(self._reader.iterator)
        if self.last_own != last.get(OWN):
            changes[OWN] = self.last_own
        last.update(changes)
        return changes

    def changed_attribute(self) -> str | None:
        """One that is not as `look_again` found it. Such state is in no saved one, and only a replay brings it back."""
        for path, holder, before in self._watched:
            now = _outline(holder)
            if len(now) != len(before) or not all(map(_is_unchanged, now, before)):
                changed = (entry[0] for entry in now if not any(_is_unchanged(entry, old) for old in before))
                return f"{path}.{next(changed, '__dict__')}"
        return None

    def set_generators(self, state: State) -> None:
        for path, generator in self._generators.items():
            if (saved := state.get(path, self._as_set_up.get(path))) is not None:
                randomness.set_state(generator, saved)
        self.forget_what_was_told()

    def forget_what_was_told(self) -> None:
        """The next changes will say everything, whatever their listener last heard."""
        self._last, self.last_own = {}, self.own.save(self._reader.iterator)


def _outline(holder: Any) -> list[tuple[str, Any, int]]:
    found = attributes(holder).items()
    return [(name, value, len(value) if type(value) in _SIZED else 0) for name, value in found]


def _is_unchanged(now: tuple[str, Any, int], before: tuple[str, Any, int]) -> bool:
    return now[1] is before[1] and now[::2] == before[::2]


def generators_are_same(one: State, other: State) -> bool:
    paths = (one.keys() | other.keys()) - NOT_GENERATORS
    return all(randomness.same(one.get(path), other.get(path)) for path in paths)
