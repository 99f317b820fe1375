"""Reseeds the random generators that the user's code can reach, so that a task's draws depend on the task alone.

Each generator has a name, and its seed in a task comes from that name and the task's own. *Twins*, which are in one
state when the pass begins, go by one name and so stay in one state. A stream finds the user's own generators as they
were when the pass began, since one may be the fixed seed of a split; only the global ones are seeded for it.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState

from feedline import frameworks
from feedline.introspection.modules import ImportWatcher
from feedline.order.seeds import derive
from feedline.randomness.diversions import DIVERTED, divert
from feedline.randomness.kept import KeptGenerators
from feedline.randomness.kinds import ClassAttribute, global_generators, is_generator, is_key
from feedline.randomness.search import generators_in
from feedline.randomness.state import (
    OpenCV,
    Seeder,
    StateHolder,
    States,
    fingerprint,
    holder_of_state,
    restore,
    save,
    seeder,
)
from feedline.randomness.unseeded import Look, Unseeded

Named = list[tuple[int, object]]  # each with the number that `derive` makes of its name

_MOST_BARE = 256  # bit generators and seed sequences; beyond these they are data, such as a seed for each sample
_OPENCV, _SEQUENCES, _DIVERTED = derive("cv2"), derive("seed sequences"), derive("tensorflow")

current = threading.local()  # its `task` is the `Seeding` that this thread works under


class OwnGenerators:
    """Generators of the user's own, each once, and what can't be reseeded.

    Args:
        found: All that a search noted, with the number for each name. It may hold one generator several times.
    """

    def __init__(self, found: Named) -> None:
        self._names: dict[int, int] = {}  # by the id of what holds the state
        self._generators: dict[int, StateHolder] = {}
        self._never_twins: set[int] = set()
        for name, obj in found:
            if is_generator(obj):
                self._add(name, obj)
        for _, obj in found:
            if isinstance(obj, ClassAttribute):
                self._add_class_attribute(obj)
        crowd = self._add_bare(found)
        self.all = list(self._generators.values())
        self.unseeded = Unseeded([obj for _, obj in found if is_key(obj)], crowd)

    def _add(self, name: int, generator: object) -> None:
        holder = holder_of_state(generator)
        self._names[id(holder)], self._generators[id(holder)] = name, holder

    def _add_class_attribute(self, place: ClassAttribute) -> None:
        generator = getattr(place.owner, place.name, None)
        if is_generator(generator) and id(holder_of_state(generator)) not in self._generators:
            self._add(derive(place.owner.__module__, place.owner.__qualname__, place.name), generator)
            self._never_twins.add(id(holder_of_state(generator)))  # its state here is not that in the user's process

    def _add_bare(self, found: Named) -> list[Any]:
        """Add the bit generators and seed sequences that no generator covers. Gives those that are too many."""
        others = *self._generators.values(), global_generators()[1]
        covered = {*self._generators, *(id(each._bit_generator) for each in others if isinstance(each, RandomState))}
        bits = [pair for pair in found if isinstance(pair[1], np.random.BitGenerator) and id(pair[1]) not in covered]
        sequences = [(name, obj) for name, obj in found if isinstance(obj, np.random.SeedSequence)]
        sequences.sort(key=lambda pair: len(pair[1].spawn_key))  # a root before its many children
        for name, obj in (*bits[:_MOST_BARE], *sequences[:_MOST_BARE]):
            self._add(name, obj)
        return [obj for _, obj in (*bits[_MOST_BARE:], *sequences[_MOST_BARE:])]

    def as_they_are(self) -> Iterator[tuple[int, Hashable, Seeder]]:
        """For each: its name, what its twins have in common with it, and how it is seeded."""
        for number, generator in self._generators.items():
            name = self._names[number]
            if isinstance(generator, np.random.SeedSequence):  # its children differ by its own entropy
                yield _SEQUENCES, _SEQUENCES, seeder(generator)
            elif number in self._never_twins:
                yield name, name, seeder(generator)
            else:
                yield name, fingerprint(generator), seeder(generator)


class Seeding:
    """How one task, or one stream, is seeded. It is for generators that the task reaches only later.

    Args:
        task_seed: What every seed of the task is derived from.
        names: The name of each set of twins, by the state that they began in.
        looks: Where to note what can't be reseeded, as it was before the task.
        is_stream: The user's own generators are to be as they were made, and not seeded.
    """

    __slots__ = ("is_stream", "late", "looks", "may_go_on", "names", "task_seed")

    def __init__(
        self, task_seed: int, names: dict[Hashable, int], looks: dict[Unseeded, Look], is_stream: bool = False
    ) -> None:
        self.task_seed, self.is_stream = task_seed, is_stream
        self.may_go_on = is_stream  # after other tasks have run
        self.looks = looks  # at what can't be reseeded, from before the task
        self.names = names  # by the state that each set of twins began in
        self.late: dict[LateGenerators, States | None] = {}  # those that it has reached, and what it put aside

    def name_for(self, state: object, name: int) -> int:
        """Twins that were made late take the name of the first that this task reaches, whichever was made first."""
        if state not in self.names:
            while name in self.names.values():  # one factory has made two that are not twins
                name = derive(name)
            self.names = {**self.names, state: name}
        return self.names[state]


class LateGenerators:
    """Those in an object that is made while tasks run, as `per_worker` makes one.

    No snapshot knows them, so each task seeds them when it first reaches for the object.

    Args:
        name: The same in every process that makes this object.
        holder: The object.
    """

    uses = 0  # of all such objects in this process

    def __init__(self, name: str, holder: object) -> None:
        found = [(derive(name, str(path)), generator) for path, generator in generators_in(holder)]
        self.own = OwnGenerators(found)
        self._seeders = list(self.own.as_they_are())
        self._as_made = save(self.own.all)
        self._seeding: Seeding | None = None
        self._needed = bool(found)

    def catch_up(self) -> None:
        """Bring them to the state that this thread's task is to find them in. Each use of the object calls it."""
        if not self._needed:
            return
        LateGenerators.uses += 1
        seeding: Seeding | None = getattr(current, "task", None)
        if seeding is None or seeding is self._seeding:
            return
        last, self._seeding = self._seeding, seeding
        if last is not None and last.may_go_on:
            last.late[self] = save(self.own.all)
        put_aside = seeding.late.setdefault(self, None)
        if put_aside or seeding.is_stream:
            restore(put_aside or self._as_made)
            return
        if self.own.unseeded and self.own.unseeded not in seeding.looks:
            seeding.looks[self.own.unseeded] = self.own.unseeded.before_task()
        for name, state, seed in self._seeders:
            seed(seeding.task_seed ^ seeding.name_for(state, name))


class _CurrentSeeding:
    """Lets this thread's `Seeding` be saved and restored along with the generators."""

    def get_state(self) -> Seeding | None:
        seeding: Seeding | None = getattr(current, "task", None)
        if seeding is not None:
            seeding.may_go_on = True
        return seeding

    def set_state(self, seeding: Seeding | None) -> None:
        current.task = seeding


_CURRENT = _CurrentSeeding()


class Generators:
    """The global generators, and those that were found in the user's objects.

    A worker calls `before_task`, then `reseed` for each task that was merged into the message, then `after_task`. For a
    stream it calls `begin_stream` once. In the user's own process all that is done inside `borrowed`.

    Args:
        found: The user's own, by name, as `snapshot.capture` finds them.
        opencv: Whether to seed OpenCV's. It can't be put back, so whoever must leave a running task's draws alone says
            no.
        kept: For a worker process, which forgets after each pass the generators that its tasks have made.
    """

    def __init__(
        self, found: Sequence[tuple[str, object]], opencv: bool = True, kept: KeptGenerators | None = None
    ) -> None:
        self._kept, self._is_computing = kept, False
        self.own, self._opencv = OwnGenerators([(derive(name), obj) for name, obj in found]), opencv
        self._looks: dict[Unseeded, Look] = {}
        self._task_seed = 0
        self._list_globals()

    def _list_globals(self) -> None:
        python, numpy, *_ = global_generators()
        self._globals = [numpy, python, DIVERTED]
        self._global_seeders = [
            (derive("random"), seeder(python)),
            (derive("numpy"), seeder(numpy)),
            (_DIVERTED, DIVERTED.manual_seed),
        ]
        self._frameworks = frameworks.imported()
        for framework in self._frameworks:
            divert(framework)
            if (generator := framework.global_generator()) is not None:
                self._globals.append(generator)
                self._global_seeders.append((derive(framework.package), seeder(generator)))

    def _refresh(self) -> None:
        """The user's code may have imported a framework since the last task."""
        if frameworks.imported() is not self._frameworks:
            self._list_globals()

    @functools.cached_property
    def _at_first(self) -> tuple[States, dict[Hashable, int], list[tuple[int, Seeder]]]:
        """The own generators' states before the first task, the name for each state, and how each is seeded."""
        names: dict[Hashable, int] = {}
        seeders = [(names.setdefault(state, name), seed) for name, state, seed in self.own.as_they_are()]
        return save(self.own.all), names, seeders

    def before_task(self) -> None:
        """Note the random state that can't be reseeded, for `after_task` to compare."""
        self._looks.clear()
        self._is_computing = True
        if self._kept is not None:
            self._kept.abandon_task()  # one that has raised or paused
        if self.own.unseeded:
            self._looks[self.own.unseeded] = self.own.unseeded.before_task()

    def after_task(self) -> None:
        """Raise if the task has drawn from something that can't be reseeded."""
        self._is_computing = False
        if self._kept is not None:
            self._kept.finish()
        for unseeded, before in self._looks.items():
            unseeded.after_task(before)

    def reseed(self, *parts: int | str) -> None:
        """Seed every generator for the task that these parts name."""
        _, names, seeders = self._at_first
        task_seed = self._seed_globals(Seeding(derive(*parts), names, self._looks))
        for name, seed in seeders:
            seed(task_seed ^ name)
        if self._kept is not None and self._is_computing:
            self._kept.begin_task(task_seed)

    def begin_stream(self, *parts: int | str) -> None:
        """Seed the global generators for the stream that these parts name, and rewind the user's own."""
        states, names, _ = self._at_first
        self._seed_globals(Seeding(derive(*parts), names, {}, is_stream=True))
        restore(states)

    def stream_has_drawn_from(self) -> StateHolder | None:
        """One of the user's own generators that has moved since `begin_stream`, or None."""
        moved = [fingerprint(generator) for generator in self.own.all]
        now = save(self.own.all)
        restore(self._at_first[0])
        unmoved = [fingerprint(generator) for generator in self.own.all]
        restore(now)
        return next((each for each, new, old in zip(self.own.all, moved, unmoved) if new != old), None)

    def _seed_globals(self, seeding: Seeding) -> int:
        self._refresh()
        task_seed = self._task_seed = seeding.task_seed
        current.task = seeding
        for name, seed in self._global_seeders:
            seed(task_seed ^ name)
        if "cv2" in sys.modules:
            self._seed_opencv()
        return task_seed

    def _seed_opencv(self) -> None:
        if self._opencv and OpenCV.is_loaded():
            OpenCV.seed(self._task_seed ^ _OPENCV)

    def _seed_framework(self, package: str) -> None:
        if (framework := frameworks.load(package)) is None:
            return
        divert(framework)
        if (generator := framework.global_generator()) is not None:
            generator.manual_seed(self._task_seed ^ derive(package))

    def save(self) -> States:
        """The state of them all, for `restore` to go back to when a stream or a paused task goes on."""
        self._refresh()
        kept = [] if self._kept is None else self._kept.all
        return save([*self._globals, *self.own.all, *kept, _CURRENT])

    def hook_for(self, name: str) -> Callable[[], None] | None:
        """For an `ImportWatcher`: a function that imports a framework itself must find it seeded too."""
        if name in frameworks.ADAPTERS:
            return functools.partial(self._seed_framework, name)
        if name == "cv2":
            return self._seed_opencv
        return None

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens to the generators inside, their owner finds them as they were."""
        states, watcher = self.save(), ImportWatcher(self.hook_for)
        sys.meta_path = [watcher, *sys.meta_path]  # a new list, as another thread may be going through the old
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]
            restore(states)
