"""How far a DataLoader has got, and how it gets there again.

A pass is resumed by opening its sampler as it was opened then, on generators that are put back for the while, and
drawing the keys again. No sample is read for them.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from feedline.lookahead import Received
from feedline.torch import moments, pipelines, randomness, stock
from feedline.torch.checkpoint import BETWEEN, Checkpoint, Course, Mark, Seed, outline_of
from feedline.torch.moments import Moment
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.sampling import Keys


class Opening(NamedTuple):
    """A pass as `iter()` leaves it."""

    draws: stock.Draws
    keys: Keys | None  # for a map-style dataset
    course: Course
    start: Mark  # its course, if any, is the one that was loaded


class Progress:
    def __init__(self) -> None:
        self.passes = 0  # that have begun
        self.reached: Callable[[], Mark] = Received(BETWEEN)  # on demand, as a pipeline's takes a while to work out
        self.earlier = BETWEEN  # before the latest batch, if the consumer may hold that one back
        self.loads = 0
        self.just_loaded = False  # no pass has begun since
        self.synchronised: list[Any] = []  # generators that a framework keeps alike on all ranks
        self._unfinished: Checkpoint | None = None  # loaded from the middle of a pass
        self._origins: dict[str, str] = {}

    def stand_at(self, mark: Mark) -> None:
        self.reached, self.earlier = Received(mark), mark

    def save(self, loader: data.DataLoader[Any], mark: Mark) -> Checkpoint:
        self.follow_epochs(loader)
        if self._unfinished is not None:
            return self._unfinished
        if mark.pipeline is None and isinstance(loader.dataset, PipelineDataset):
            mark = mark._replace(pipeline=pipelines.next_state(loader, loader.dataset))
        lasting = loader.persistent_workers or (mark.course is not None and not mark.course.new_seed)
        draws = stock.kept_draws(loader) if lasting else None
        seed = None if draws is None else Seed(draws.base_seed, draws.since)
        rank, origins = moments.place_of(loader)[0], self._note_origins(loader)
        return Checkpoint(outline_of(loader), rank, self.passes, seed, origins, moments.capture(loader), mark)

    def load(self, loader: data.DataLoader[Any], saved: Checkpoint) -> None:
        saved.expect_to_fit(loader)
        if isinstance(loader.dataset, PipelineDataset):
            pipelines.take_seed(loader, loader.dataset, saved.mark.pipeline)
        origins = self._note_origins(loader)
        if saved.rank != moments.place_of(loader)[0]:
            kept = [path for path, each in moments.generators_of(loader).items() if each in self.synchronised]
            saved = saved.for_another_rank({*kept, *(path for path, _ in origins.items() & saved.origins.items())})
        stock.keep_draws(loader, saved.seed and _draws_with(loader, saved.seed, saved.now))
        course = saved.mark.course
        moments.restore(loader, saved.now if course is None else Moment(saved.now.generators, course.opened.epochs, {}))
        self._unfinished = None if course is None else saved
        self.passes, self.loads, self.just_loaded = saved.passes, self.loads + 1, True
        self.stand_at(BETWEEN)

    def _note_origins(self, loader: data.DataLoader[Any]) -> dict[str, str]:
        """Two ranks' generators are alike if they were so when the loader first met them."""
        for path, generator in moments.generators_of(loader).items():
            if path not in self._origins:
                seed = (
                    generator.initial_seed() if hasattr(generator, "initial_seed") else randomness.state_of(generator)
                )
                self._origins[path] = randomness.digest(seed)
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
        if self._unfinished is not None:
            moments.restore(loader, self._unfinished.now._replace(generators={}))
            self._unfinished = None

    @property
    def loaded_position(self) -> int:
        return 0 if self._unfinished is None else self._unfinished.mark.position

    def open(self, loader: data.DataLoader[Any]) -> Opening:
        self._note_origins(loader)
        opening = self._open(loader, BETWEEN) if self._unfinished is None else self._reopen(loader, self._unfinished)
        if opening.keys is not None:
            opening.keys.draw_lead()
        self.stand_at(opening.start._replace(course=opening.course))
        return opening

    def _reopen(self, loader: data.DataLoader[Any], saved: Checkpoint) -> Opening:
        course, present = saved.mark.course, moments.capture(loader, with_samplers=False).generators
        assert course is not None
        try:
            moments.restore(loader, course.opened)
            opening = self._open(loader, saved.mark)
            if course.begun is not None:
                moments.restore(loader, course.begun)
            if opening.keys is not None:
                opening.keys.draw_again(course.tally, saved.mark.position)
        finally:
            borrowed = {path: state for path, state in present.items() if path in saved.now.generators}
            moments.restore(loader, Moment(borrowed, {}, {}))
        if course.tally.first not in (None, opening.course.tally.first):
            warnings.warn(_ANOTHER_ORDER, RuntimeWarning, stacklevel=6)
        return opening

    def _open(self, loader: data.DataLoader[Any], start: Mark) -> Opening:
        """As torch opens a pass; or as it did the one that `start` is in."""
        old = start.course
        draws = stock.kept_draws(loader) if (loader.persistent_workers if old is None else not old.new_seed) else None
        workers = old.workers if old is not None and start.position else loader.num_workers
        course = Course(workers, draws is None, moments.capture(loader))
        if draws is None:
            draws = stock.Draws(loader)
        if loader.persistent_workers:
            stock.keep_draws(loader, draws)
        order = draws.open_sampler(loader, has_workers=workers > 0)
        if isinstance(loader.dataset, data.IterableDataset):
            return Opening(draws, None, course, start)
        if self.just_loaded and course.opened.samplers:
            order = _unless_spent(order, draws.sampler)

        def note_first() -> None:
            course.begun = moments.capture(loader, with_samplers=False)

        keys = Keys(draws.sampler, order, loader.num_workers * max(1, loader.prefetch_factor or 0), note_first)
        course.tally = keys.tally
        return Opening(draws, keys, course, start)

    def begin(self, loader: data.DataLoader[Any], opening: Opening) -> int:
        """The first `next()` uses up a pass, or the rest of the loaded one. Gives its number."""
        draws, keys, course, (old, _, _) = opening
        number = self.passes if old is None or old.number is None else old.number
        self.passes, self._unfinished, self.just_loaded = max(self.passes, number + 1), None, False
        course.number, draws.since = number, number if draws.since is None else draws.since
        if keys is None:
            course.begun = moments.capture(loader, with_samplers=False)
        return number


_ANOTHER_ORDER = (
    "feedline: the sampler doesn't repeat the order that it had when the state was saved, so the rest of this epoch "
    "may repeat or miss samples. Give it state_dict() and load_state_dict() for what it keeps from epoch to epoch."
)


def _draws_with(loader: data.DataLoader[Any], seed: Seed, now: Moment) -> stock.Draws:
    draws = stock.Draws(loader)
    draws.since = seed.since
    if moments.seeds_from(loader) in now.generators:  # or else each rank has seeds of its own
        draws.base_seed = seed.value
    return draws


def _unless_spent(keys: Iterator[Any], sampler: Any) -> Iterator[Any]:
    """A sampler that counts its place itself, and was saved after its last key, first gives the empty rest."""
    first = list(itertools.islice(keys, 1))
    yield from itertools.chain(first, keys) if first else sampler
