"""Random state that tasks can't be given afresh. Moving it is an error, as workers would repeat each other.

There are two kinds. A key is a value, so the places that hold one are found, and are read before and after each task.
Bit generators and seed sequences that are too many to seed are compared with how they were, ever more seldom.
"""

import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import FeedlineError
from feedline.introspection.objects import Hop, holders_of, parts
from feedline.randomness.kinds import is_key
from feedline.randomness.state import StateHolder, fingerprint

Look = tuple[list[object], list[object]]  # the key in each place, and how far each of the crowd has got

_DEEPEST = 3  # tuples in tuples, that are replaced whole


class _Place(NamedTuple):
    """An attribute, item or variable that holds a random key."""

    holder: Any
    hop: Hop

    def read(self) -> Any:
        try:
            return self.hop.get(self.holder)
        except (AttributeError, LookupError, ValueError):
            return None

    def __str__(self) -> str:
        if type(self.holder) is types.CellType:
            return f"`{_name_of_cell(self.holder)}`"
        if not self.hop.subscript:
            return f"`{type(self.holder).__name__}{self.hop}`"
        if isinstance(self.hop.name, str):  # the dict may be a module's, a class's or an object's
            return f"`{self.hop.name}`"
        return f"item {self.hop.name} of a {type(self.holder).__name__}"


def _name_of_cell(cell: types.CellType) -> str:
    for function in holders_of(*holders_of(cell)):
        if type(function) is types.FunctionType:
            for name, its_cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                if its_cell is cell:
                    return name
    return "a variable"


def _places_of(keys: list[Any]) -> Iterator[_Place]:
    """A key never changes, so what shows a draw is another key in its place."""
    for _ in range(_DEEPEST):
        wanted, tuples = set(map(id, keys)), []
        for holder in holders_of(*keys) if keys else ():
            if holder is keys:
                continue
            if type(holder) is types.CellType:
                yield _Place(holder, Hop("cell_contents"))
            elif isinstance(holder, tuple):
                tuples.append(holder)
            else:
                yield from (_Place(holder, hop) for hop, part in parts(holder) if id(part) in wanted)
        keys = tuples


class Unseeded:
    """Watches random state that is not reseeded, and raises if a task moves it.

    Args:
        keys: A framework's random keys.
        crowd: Bit generators and seed sequences, where there are too many to seed for each task.
    """

    def __init__(self, keys: list[object], crowd: list[StateHolder]) -> None:
        self._places, self._crowd = list(_places_of(keys)), crowd
        self._tasks = 0

    def __bool__(self) -> bool:
        return bool(self._places or self._crowd)

    def before_task(self) -> Look:
        """A look at them, for `after_task`."""
        self._tasks += 1
        is_due = self._tasks.bit_count() == 1  # ever more seldom, as a look at them all is dear
        return [place.read() for place in self._places], [_progress(each) for each in self._crowd if is_due]

    def after_task(self, before: Look) -> None:
        """Raise an error with the remedy if one has moved since that look."""
        keys, crowd = before
        for place, old in zip(self._places, keys):
            new = place.read()
            if new is not old and (is_key(new) or isinstance(new, tuple)):
                raise FeedlineError(
                    f"the JAX key in {place} was replaced, as by splitting it and storing one half. It can't be "
                    "reseeded, so workers and epochs would repeat each other's draws. Make a key for each sample: "
                    ".random_map(lambda x, rng: fn(x, jax.random.key(rng.integers(2**31))))."
                )
        for generator, old in zip(self._crowd, crowd):
            if _progress(generator) != old:
                raise FeedlineError(
                    f"one of many {type(generator).__name__} objects was drawn from or spawned. They are too many to "
                    "reseed for each batch, so workers and epochs would repeat each other's draws. Use "
                    ".random_map(fn), which gives each sample a generator of its own."
                )


def _progress(generator: StateHolder) -> object:
    if isinstance(generator, np.random.SeedSequence):
        return generator.n_children_spawned
    return fingerprint(generator)
