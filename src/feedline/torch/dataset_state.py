"""What making batches changes in a worker: its random generators, and whatever the dataset's `state_dict` gives.

A state maps the path of each generator to that generator's state, and OWN to the pickled `state_dict`s. A worker's
states leave out what is still as it was set up, which a worker with the same seed has anyway.
"""

import contextlib
import functools
import io
import itertools
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import private
from feedline.introspection.objects import attributes
from feedline.lookahead import is_stateful
from feedline.torch import stored
from feedline.torch.fetching import Fetcher
from feedline.torch.survey import Generators, named_globals, survey

State = dict[str, Any]

OWN = "state_dict"
OWN_BEFORE = "state_dict before"  # of a persistent worker's stream, from before its latest batch
PASSES_SINCE = "passes since"  # how many passes have read one batch each from there, the first of them its rest
HAS_WORKED = "has worked"  # the dataset may have set itself up while it made its first batch
NOT_GENERATORS = frozenset({OWN, OWN_BEFORE, PASSES_SINCE, HAS_WORKED})

Outliner = Callable[[Any], dict[str, Any]]

_KEEP_ONLY_THEIR_PLACE = ("torch.", "datasets.")  # in a pass, for their own snapshots
_MOST_WATCHED, _MOST_ITEMS = 64, 32  # objects, and the items of a container in one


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
        # A library's transforms note what they last did, which means nothing. In a stream its counters may.
        outlined: dict[str, tuple[Any, Outliner]] = {path: (each, _outline) for path, each in found.holders.items()}
        if self._fetcher.spec.is_stream:
            outlined |= {path: (each, _counters) for path, each in found.others.items()}
        self._watched = [
            (path, holder, outline, outline(holder))
            for path, (holder, outline) in itertools.islice(outlined.items(), _MOST_WATCHED)
            if not type(holder).__module__.startswith(_KEEP_ONLY_THEIR_PLACE)
        ]

    def changes(self) -> State:
        """What differs from the last call."""
        last = self._last
        changes = {path: now for path, now in self._generators.states().items() if not stored.same(now, last.get(path))}
        self.last_own = self.own.save(self._fetcher.iterator)
        if self.last_own != last.get(OWN):
            changes[OWN] = self.last_own
        last.update(changes)
        return changes

    def changed_attribute(self) -> str | None:
        """One that is not as `look_again` found it. Such state is in no saved one, and only a replay brings it back."""
        for path, holder, outline, before in self._watched:
            now = outline(holder)
            if now != before:
                return f"{path}.{next(name for name in {**now, **before} if now.get(name) != before.get(name))}"
        return None

    def set_generators(self, state: State) -> None:
        self._generators.set_states(self._as_set_up | state)
        self.forget_what_was_told()

    def forget_what_was_told(self) -> None:
        """The next changes will say everything, whatever their listener last heard."""
        self._last, self.last_own = {}, self.own.save(self._fetcher.iterator)


def _outline(holder: Any) -> dict[str, Any]:
    """Plain data that differs if an attribute was replaced or, where that is quick to see, changed in place."""
    return {name: _glance(value, 2) for name, value in attributes(holder).items() if name not in stored.EPOCH_NAMES}


def _counters(holder: Any) -> dict[str, Any]:
    found = attributes(holder).items()
    return {name: value for name, value in found if type(value) is int and name not in stored.EPOCH_NAMES}


def _glance(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in (int, str, bool, type(None)):
        return value
    if kind is float:
        return value.hex()
    if issubclass(kind, dict | list | set | deque):
        items = value.values() if issubclass(kind, dict) else value
        is_small = depth and len(value) <= _MOST_ITEMS
        return [_glance(item, depth - 1) for item in items] if is_small else len(value)
    if kind is np.ndarray and value.size <= _MOST_ITEMS:
        return value.tobytes()
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return object()  # an iterator doesn't show its place, and so is taken to have moved
    return _Same(value)


class _Same:
    """Equal to another only if both hold the very same object. Holding it keeps its address from being used again."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def generators_are_same(one: State, other: State) -> bool:
    paths = (one.keys() | other.keys()) - NOT_GENERATORS
    return all(stored.same(one.get(path), other.get(path)) for path in paths)
