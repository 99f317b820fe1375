"""Generators that the user's code makes during a task and keeps, as in `if self.rng is None: self.rng = ...`.

No snapshot holds one, so each worker would make the same one in every pass. To find them, the objects near the pipeline
are searched before the first task, and again after it and ever more seldom. What is new in a later search was made by a
task, and is reseeded from the next task on.

That is too late for the first draws, which came from the seed that it was made with. Nor can that task be run again,
since it may have changed its input. So for a few tasks a new generator is watched. If the user's code seeds it again
each time, all is well. So it is if the system seeded it, since its first draws then repeat no others. If it just goes
on drawing from any other seed, that is an error.
"""

import functools
import sys
import types
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.errors import FeedlineError
from feedline.introspection import modules
from feedline.introspection.code import globals_used_by
from feedline.introspection.objects import ATOMS, attributes, find_path, namespace_of_class, reachable, references
from feedline.order.seeds import derive
from feedline.randomness import entropy
from feedline.randomness.kinds import has_random_state, is_generator
from feedline.randomness.state import Origin, StateHolder, fingerprint, holder_of_state, seeder

if TYPE_CHECKING:
    from feedline.tasks.program import Program

_MOST_OBJECTS, _MOST_PARTS = 600, 200  # of one search, and of one object in it; more are data
_MOST_KEPT = 16  # more are one for each sample or file
_TRIALS = 8  # tasks in which a new one is watched for draws
_BARREN = ATOMS | {np.ndarray, types.BuiltinFunctionType, types.CodeType, types.GetSetDescriptorType, types.ModuleType}


def _users_objects(program: "Program") -> list[tuple[str, Any]]:
    """What the program's nodes hold, each with a name for errors. `program.roots` doesn't reach a worker."""

    def parts_of(obj: Any) -> Iterable[Any]:
        if not _is_feedlines(obj):
            return ()
        return obj[:_MOST_PARTS] if type(obj) in (list, tuple) else attributes(obj).values()

    held = (obj for obj in reachable(program.fragments, parts_of) if type(obj) not in _BARREN)
    return [(type(obj).__name__, obj) for obj in held if not _is_feedlines(obj)]


def _is_feedlines(obj: Any) -> bool:
    """Whether this is a node or the like, or a list of them."""
    if type(obj) in (list, tuple) and obj:
        obj = obj[0]
    return type(obj).__module__.startswith("feedline.") and type(obj).__name__ != "PerWorker"


def _is_users(module_name: object) -> bool:
    """A worker need not have imported the module of what travelled by value."""
    return type(module_name) is str and (module_name not in sys.modules or modules.is_users_module(module_name))


def _parts_worth_a_look(obj: Any) -> list[object]:
    """Where the search goes from this object. It leaves out libraries' code, and containers that look like data."""
    kind = type(obj)
    if has_random_state(obj) or issubclass(kind, types.ModuleType) or kind.__name__ == "PerWorker":  # it seeds its own
        return []
    if issubclass(kind, type) and not _is_users(namespace_of_class(obj).get("__module__")):
        return []
    for container in (dict, list, tuple, set, frozenset):
        if issubclass(kind, container) and container.__len__(obj) > _MOST_PARTS:
            return []
    found = references(obj)
    if kind is types.FunctionType and _is_users(obj.__globals__.get("__name__")):
        found += _globals_near(obj)
    return [part for part in found if type(part) not in _BARREN]


def _globals_near(function: types.FunctionType) -> list[object]:
    """The globals that its code names, also those of the user's other modules, as in `helpers.rng`."""
    found = list(globals_used_by(function).values())
    for module in list(found):
        if type(module) is types.ModuleType and _is_users(module.__name__):
            found += map(vars(module).get, function.__code__.co_names)
    return found


@functools.cache
def _listen_from_now_on() -> None:
    """Any task of a worker process may make a generator."""
    entropy.LISTENING.__enter__()


class _Kept:
    """One generator that a task has made, with a note of its state that shows what is done to it."""

    def __init__(self, found: object, name: int) -> None:
        self.found, self.name = found, name
        self.generator = holder_of_state(found)
        self.trials = 0 if entropy.has_seeded(self.generator) else _TRIALS
        self._seed = seeder(self.generator)
        self._as_seeded: Origin | None = None

    def seed(self, task_seed: int) -> None:
        self._seed(task_seed ^ self.name)
        if self.trials:
            self._as_seeded = Origin(self.generator)

    def has_gone_on(self) -> bool:
        """Whether the task drew from it without first giving it a seed of its own. It says so only once."""
        if not self.trials or self._as_seeded is None:
            return False
        self.trials -= 1
        if self._as_seeded.is_unmoved():
            return False
        self.trials = 0
        return self._as_seeded.has_only_drawn()


class KeptGenerators:
    """Finds, reseeds and judges the kept generators of one pass in one worker process.

    Args:
        program: The pass's program, from whose nodes the search begins.
    """

    def __init__(self, program: "Program") -> None:
        self._roots, self._has_streams = _users_objects(program), bool(program.streams)
        self._known: dict[int, object] = {}
        self._kept: list[_Kept] = []
        self._tasks, self._next_search = 0, 1
        self._is_running = False
        self._error: FeedlineError | None = None

    @property
    def all(self) -> list[StateHolder]:
        return [kept.generator for kept in self._kept]

    def begin_task(self, task_seed: int) -> None:
        """End the task before, if one is running, and seed those that are known for the next."""
        if self._is_running:
            self._end_task()
        self._tasks += 1
        self._is_running = True
        if self._tasks == 1:
            _listen_from_now_on()
            self._known = self._search()
        elif self._has_streams and self._tasks == self._next_search:  # what a stream has made is left alone
            self._known |= self._search()
        for kept in self._kept:
            kept.seed(task_seed)

    def abandon_task(self) -> None:
        """Forget a task that did not run to its end, since what it drew proves nothing."""
        self._is_running = False

    def finish(self) -> None:
        """After one or more tasks. An error inside one would pass for the failure of a sample."""
        if self._is_running:
            self._end_task()
        if self._error is not None:
            raise self._error

    def _end_task(self) -> None:
        self._is_running = False
        for kept in self._kept:
            if kept.has_gone_on():
                self._report(kept)
        if self._tasks >= self._next_search:
            self._next_search = 8 * self._tasks  # ever more seldom, as a search is dear
            self._adopt()

    def _search(self) -> dict[int, object]:
        """The generators near the user's objects, by the id of what holds their state."""
        found = reachable((obj for _, obj in self._roots), _parts_worth_a_look, _MOST_OBJECTS)
        generators = (obj for obj in found if is_generator(obj) or issubclass(type(obj), np.random.BitGenerator))
        return {id(holder_of_state(generator)): generator for generator in generators}

    def _adopt(self) -> None:
        """Search again, and keep what is new."""
        found = self._search()
        new = [generator for number, generator in found.items() if number not in self._known]
        self._known |= found
        names: dict[Hashable, int] = {}  # by state, so that twins stay twins
        for generator in new[: _MOST_KEPT - len(self._kept)]:
            name = names.setdefault(fingerprint(holder_of_state(generator)), derive("kept", len(self._kept)))
            self._kept.append(_Kept(generator, name))

    def _report(self, kept: _Kept) -> None:
        what = f"a {type(kept.found).__name__}"
        if (place := find_path(self._roots, [kept.found], most=10 * _MOST_OBJECTS)) is not None:
            what = f"`{place[0]}`, {what},"
        self._error = FeedlineError(
            f"{what} is made on first use with a seed, and kept. Each worker makes its own in each epoch, so their "
            "first draws would repeat each other, or depend on the workers. Make it before the pass, as in __init__, "
            "or with fl.per_worker(lambda: ...), or use .random_map(fn), which gives each sample a generator."
        )
