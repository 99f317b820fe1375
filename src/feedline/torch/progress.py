"""How far a DataLoader has got, and how it gets there again.

A pass is resumed by opening its sampler as it was opened then, on generators that are put back for the while, and
drawing the keys again. What the workers had come to is in their records (`replay.py`).
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch.utils import data

from feedline.lookahead import Received
from feedline.torch import moments, pipelines, randomness, stock
from feedline.torch.checkpoint import BETWEEN, Checkpoint, Course, Mark, Seed, outline_of
from feedline.torch.dataset_state import OwnState
from feedline.torch.moments import Generators, Moment
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import Record
from feedline.torch.sampling import Keys

_NO_MOMENT = Moment({}, {}, {})


class Opening(NamedTuple):
    """A pass as `iter()` leaves it."""

    draws: stock.Draws
    keys: Keys | None  # for a map-style dataset
    course: Course
    start: Mark  # its course, if any, is the one that was loaded


# Called at the moment at which torch starts its workers: the seed is drawn, and the sampler has given no key yet.
TakeDataset = Callable[[stock.Draws, Course, Mark], None]


class Persistent(Protocol):
    """The iterator of persistent workers."""

    draws: stock.Draws | None

    def workers_at_rest(self) -> list[Record] | None: ...


class Progress:
    """One that `saves` nothing is spared the work of noting how each pass was opened."""

    def __init__(self, saves: bool) -> None:
        self.saves = saves
        self.passes = 0  # that have begun
        self.reached: Callable[[], Mark] = Received(BETWEEN)  # on demand, as it takes a while to work out
        self.earlier = BETWEEN  # before the latest batch, if the consumer may hold that one back
        self.loads = 0
        self.just_loaded = False  # no pass has begun since
        self.synchronised: list[Any] = []  # generators that a framework keeps alike on all ranks
        self._unfinished: Checkpoint | None = None  # loaded from the middle of a pass
        self._left: Checkpoint | None = None  # the same, once the script has turned to the next pass
        self._between = BETWEEN  # what was loaded of the workers and the dataset, for a pass from its start
        self._draws: stock.Draws | None = None  # loaded, of persistent workers
        self._course: Course | None = None  # of the latest pass
        self._origins: dict[str, str] | None = None
        self._own: OwnState | None = None

    def stand_at(self, mark: Mark) -> None:
        self.reached, self.earlier = Received(mark), mark

    def reached_by_reading_ahead(self) -> Mark:
        """For whatever takes batches before the training loop wants them."""
        if self._course is not None:
            self._course.inline.is_read_ahead = True
        return self.reached()

    def own_state(self, loader: data.DataLoader[Any]) -> OwnState:
        """That of the dataset in this process."""
        self._own = self._own or OwnState(loader.dataset)
        return self._own

    def generators_of_batches(self, loader: data.DataLoader[Any]) -> Callable[[], Generators] | None:
        """Those that a pass without workers draws from. They are looked for only if they are needed."""
        if not self.saves:
            return None
        return functools.partial(moments.generators_of_batches, loader.dataset, loader.collate_fn)

    def save(self, loader: data.DataLoader[Any], mark: Mark, persistent: Persistent | None) -> Checkpoint:
        self.follow_epochs(loader)
        if self._unfinished is not None:
            return self._unfinished
        if isinstance(loader.dataset, PipelineDataset):
            mark = mark._replace(pipeline=mark.pipeline or pipelines.next_state(loader, loader.dataset))
        elif mark.course is None and self.just_loaded:
            mark = self._between
        elif mark.course is None and persistent is not None:
            mark = mark._replace(workers=persistent.workers_at_rest())
        elif mark.course is None and not loader.num_workers:
            mark = mark._replace(own=self.own_state(loader).save(None))
        draws = self._draws if self.just_loaded or persistent is None else persistent.draws
        seed = None if draws is None else Seed(draws.base_seed, draws.since)
        rank, origins, now = moments.place_of(loader)[0], self._note_origins(loader), moments.present(loader)
        return Checkpoint(outline_of(loader), rank, self.passes, seed, origins, now, mark)

    def load(self, loader: data.DataLoader[Any], saved: Checkpoint) -> None:
        saved.expect_to_fit(loader)
        if isinstance(loader.dataset, PipelineDataset):
            pipelines.take_seed(loader, loader.dataset, saved.mark.pipeline)
        origins = self._note_origins(loader)
        if saved.rank != moments.place_of(loader)[0]:
            kept = [path for path, each in moments.generators_of(loader).items() if each in self.synchronised]
            alike = {*kept, *(path for path, _ in origins.items() & saved.origins.items())}
            saved = saved.for_another_rank(alike, moments.seeds_from(loader))
        self._draws = saved.seed and _draws_with(loader, saved.seed, saved.now)
        course = saved.mark.course
        self.own_state(loader).load(saved.mark.own)
        moments.restore(loader, saved.now if course is None else Moment(saved.now.generators, course.opened.epochs, {}))
        self._unfinished, self._between = (None, saved.mark) if course is None else (saved, BETWEEN)
        self.passes, self.loads, self.just_loaded, self._left = saved.passes, self.loads + 1, True, None
        self.stand_at(BETWEEN)

    def _note_origins(self, loader: data.DataLoader[Any]) -> dict[str, str]:
        """Two ranks' generators are alike if they were so when the loader first met them."""
        if self._origins is None:
            generators = moments.all_generators_of(loader).items()
            self._origins = {path: randomness.digest(randomness.origin_of(each)) for path, each in generators}
        return self._origins

    def follow_epochs(self, loader: data.DataLoader[Any]) -> None:
        """If the script has set another epoch than that of the loaded pass, the rest of that pass is not wanted."""
        if self._unfinished is not None and (course := self._unfinished.mark.course) is not None:
            known = {*course.opened.epochs.items(), *(course.begun.epochs.items() if course.begun else ())}
            epochs = moments.epochs_of(loader).items()
            if chosen := {path: epoch for path, epoch in epochs - known if path in course.opened.epochs}:
                self.leave_loaded_pass(loader)
                moments.restore(loader, Moment({}, chosen, {}))

    def leave_loaded_pass(self, loader: data.DataLoader[Any]) -> None:
        """Go on as the run that saved it would have, had it broken off the pass there."""
        saved, self._unfinished = self._unfinished, None
        if saved is not None:
            moments.restore(loader, saved.now._replace(generators={}))
            if loader.persistent_workers and len(saved.mark.workers or ()) == loader.num_workers:
                self._left = saved

    def reopen_left_pass(self, loader: data.DataLoader[Any], take: TakeDataset) -> Opening | None:
        """The pass that was left, if persistent workers had been given more of it. Call `rest_at` afterwards."""
        saved, self._left = self._left, None
        if saved is None:
            return None
        present = moments.capture(loader)
        try:
            return self._reopen(loader, saved, take)
        finally:
            moments.restore(loader, present)

    def rest_at(self, draws: stock.Draws, workers: Sequence[Record] | None) -> None:
        self._draws, self._between = draws, Mark(workers=workers)

    @property
    def loaded_position(self) -> int:
        return 0 if self._unfinished is None else self._unfinished.mark.position

    def open(self, loader: data.DataLoader[Any], draws: stock.Draws | None, take: TakeDataset) -> Opening:
        """`draws` are those of persistent workers that have made a pass."""
        if self.saves:
            self._note_origins(loader)
        if self._unfinished is not None:
            opening = self._reopen(loader, self._unfinished, take)
        elif self.just_loaded:
            opening = self._open(loader, self._between, self._draws if loader.persistent_workers else None, take)
            self._draws = opening.draws if loader.persistent_workers else None
        else:
            opening = self._open(loader, BETWEEN, draws if loader.persistent_workers else None, take)
        if opening.keys is not None:
            opening.keys.reach(opening.start.position)
        self._course = opening.course
        self.stand_at(opening.start._replace(course=opening.course))
        return opening

    def _reopen(self, loader: data.DataLoader[Any], saved: Checkpoint, take: TakeDataset) -> Opening:
        course, present = saved.mark.course, moments.capture(loader, with_samplers=False).generators
        assert course is not None
        try:
            moments.restore(loader, course.opened)
            opening = self._open(loader, saved.mark, None if course.new_seed else self._draws, take)
            if course.begun is not None:
                moments.restore(loader, course.begun)
            if opening.keys is not None:
                opening.keys.draw_again(course.tally, saved.mark.position, saved.mark.first_to_redo())
        finally:
            borrowed = {path: state for path, state in present.items() if path in saved.now.generators}
            moments.restore(loader, Moment(borrowed, {}, {}))
        if course.tally.first not in (None, opening.course.tally.first):
            warnings.warn(_ANOTHER_ORDER, RuntimeWarning, stacklevel=1)
        return opening

    def _open(self, loader: data.DataLoader[Any], start: Mark, draws: stock.Draws | None, take: TakeDataset) -> Opening:
        """As torch opens a pass; or as it did the one that `start` is in."""
        old = start.course
        workers = old.workers if old is not None and start.position else loader.num_workers
        course = Course(workers, draws is None, moments.capture(loader) if self.saves else _NO_MOMENT)
        course.number = self.passes if old is None or old.number is None else old.number
        if old is not None and start.position:
            course.is_of_format_1, course.split = old.is_of_format_1, old.split
        draws = draws or stock.Draws(loader)
        if old is not None and self._draws is not None:
            draws.since = self._draws.since
        take(draws, course, start)
        order = draws.open_sampler(loader, has_workers=workers > 0)
        if isinstance(loader.dataset, data.IterableDataset):
            return Opening(draws, None, course, start)
        if self.just_loaded and course.opened.samplers:
            order = _unless_spent(order, draws.sampler)
        weak_loader = weakref.ref(loader)  # which may hold this pass

        def note_first() -> None:
            if self.saves and (alive := weak_loader()) is not None:
                course.begun = moments.capture(alive, with_samplers=False)

        keys = Keys(draws.sampler, order, loader.num_workers * max(1, loader.prefetch_factor or 0), note_first)
        course.tally = keys.tally
        return Opening(draws, keys, course, start)

    def begin(self, loader: data.DataLoader[Any], opening: Opening) -> None:
        """The first `next()` uses up a pass, or the rest of the loaded one."""
        draws, keys, course, _ = opening
        course.number = number = max(course.number or 0, self.passes if opening.start.course is None else 0)
        self.passes, self.just_loaded = max(self.passes, number + 1), False
        self._unfinished, self._between = None, BETWEEN
        self._draws = None if course.new_seed or loader.persistent_workers else draws
        draws.since = number if draws.since is None else draws.since
        if keys is None and self.saves:
            course.begun = moments.capture(loader, with_samplers=False)


_ANOTHER_ORDER = (
    "feedline: the sampler doesn't repeat the order that it had when the state was saved, so the rest of this epoch "
    "may repeat or miss samples. Give it state_dict() and load_state_dict() for what it keeps from epoch to epoch."
)


def _draws_with(loader: data.DataLoader[Any], seed: Seed, now: Moment) -> stock.Draws:
    draws = stock.Draws(loader)
    draws.since, draws.is_used = seed.since, True
    if moments.seeds_from(loader) in now.generators:  # or else each rank has seeds of its own
        draws.base_seed = seed.value
    return draws


def _unless_spent(keys: Iterator[Any], sampler: Any) -> Iterator[Any]:
    """A sampler that counts its place itself, and was saved after its last key, first gives the empty rest."""
    first = list(itertools.islice(keys, 1))
    yield from itertools.chain(first, keys) if first else sampler
