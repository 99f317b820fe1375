"""What making batches changes in a worker: its random generators, and whatever the dataset's `state_dict` gives.

A state maps the path of each generator to that generator's state, and OWN to the pickled `state_dict`s. A worker's
states leave out what is still as it was set up, which a worker with the same seed has anyway.
"""

import contextlib
import functools
import pickle
from typing import Any

from feedline.errors import private
from feedline.lookahead import is_stateful
from feedline.torch import stored
from feedline.torch.attribute_watch import AttributeWatch
from feedline.torch.fetching import Fetcher
from feedline.torch.survey import Generators, named_globals, survey

State = dict[str, Any]

OWN = "state_dict"
OWN_BEFORE = "state_dict before"  # of a persistent worker's stream, from before its latest batch
PASSES_SINCE = "passes since"  # how many passes have read one batch each from there, the first of them its rest
HAS_WORKED = "has worked"  # the dataset may have set itself up while it made its first batch
NOT_GENERATORS = frozenset({OWN, OWN_BEFORE, PASSES_SINCE, HAS_WORKED})


class OwnState:
    """The `state_dict` of a dataset and of its iterator, saved and loaded in the order that torchdata uses."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._sticky: list[tuple[Any, Any]] = []

    @functools.cached_property
    def _loses_samples(self) -> bool:
        """The state of a shuffled Hugging Face stream lacks what is in its buffer, so that is read again instead."""
        stages = survey(dataset=self._dataset).others.values()
        return any(type(stage).__name__ == "BufferShuffledExamplesIterable" for stage in stages)

    def save(self, iterator: Any) -> bytes | None:
        """None if there is none to be had. torch never asks for it, so its failure must not stop a pass."""
        if not (is_stateful(self._dataset) or is_stateful(iterator)) or self._loses_samples:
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

    def __init__(self, fetcher: Fetcher) -> None:
        self.own = OwnState(fetcher.spec.dataset)
        self.last_own: bytes | None = None  # as it was when last looked at
        self._fetcher = fetcher
        self._generators = Generators()
        self.look_again()
        self._as_set_up = self._generators.states()
        self._last = dict(self._as_set_up)

    def look_again(self) -> None:
        """After a first batch, in which a dataset may have made generators and opened files."""
        found = survey(dataset=self._fetcher.spec.dataset, collate_fn=self._fetcher.spec.collate_fn)
        self.has_generators = bool(found.generators)
        self.has_new_generators = any(self._generators.get(path) is not each for path, each in found.generators.items())
        self._generators = Generators(named_globals() | found.generators | found.epochs)
        self.attributes = AttributeWatch(found, self._fetcher.spec.is_stream)

    def changes(self) -> State:
        """What differs from the last call."""
        last = self._last
        changes = {path: now for path, now in self._generators.states().items() if not stored.same(now, last.get(path))}
        self.last_own = self.own.save(self._fetcher.iterator)
        if self.last_own != last.get(OWN):
            changes[OWN] = self.last_own
        last.update(changes)
        return changes

    def set_generators(self, state: State) -> None:
        self._generators.set_states(self._as_set_up | state)
        self.forget_what_was_told()

    def forget_what_was_told(self) -> None:
        """The next changes will say everything, whatever their listener last heard."""
        self._last, self.last_own = {}, self.own.save(self._fetcher.iterator)


def generators_are_same(one: State, other: State) -> bool:
    paths = (one.keys() | other.keys()) - NOT_GENERATORS
    return all(stored.same(one.get(path), other.get(path)) for path in paths)
