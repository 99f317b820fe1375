"""How far a DataLoader has got, and how it gets there again: what `state_dict` and `load_state_dict` call.

Every pass is opened through the `Checkpointer`, which notes in a `PassRecord` the state that the sampler was opened in.
A saved state is that record and a position. To resume, the generators are put back for the while, the sampler is opened
as it was then, and the keys are drawn again up to the position. What the workers had come to is in their own records
(`replay.py`). A loaded state stays pending until the first `next()`, since frameworks make iterators that they drop.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch.utils import data

from feedline.lookahead import Received
from feedline.torch import pipelines, sampler_states, stock, stored
from feedline.torch.advice import warn
from feedline.torch.attribute_watch import LOST
from feedline.torch.checkpoint import BETWEEN, Checkpoint, PassRecord, SavePoint, Seed, outline_of
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import WorkerRecord
from feedline.torch.sampler_states import LocalState, SamplerState
from feedline.torch.sampling import KeyQueue

_NO_STATE = SamplerState({}, {}, {})


class Opening(NamedTuple):
    """A pass as `iter()` leaves it."""

    torch_iterator: stock.TorchIterator
    keys: KeyQueue | None  # for a map-style dataset
    pass_record: PassRecord
    start: SavePoint  # its `pass_record`, if any, is the one that was loaded


# Called at the moment at which torch starts its workers: the seed is drawn, and the sampler has given no key yet.
TakeDataset = Callable[[stock.TorchIterator, PassRecord, SavePoint], None]


class Persistent(Protocol):
    """The iterator of persistent workers."""

    torch_iterator: stock.TorchIterator | None

    def workers_at_rest(self) -> list[WorkerRecord] | None: ...


class Checkpointer:
    """Opens one DataLoader's passes, and saves and loads its place.

    Args:
        saves: Whether it can be asked for a state. If not, it is spared the work of noting how each pass was opened.
    """

    def __init__(self, saves: bool) -> None:
        self.saves = saves
        self.passes = 0  # that have begun
        self.reached: Callable[[], SavePoint] = Received(BETWEEN)  # on demand, as it takes a while to work out
        self.earlier = BETWEEN  # before the latest batch, if the consumer may hold that one back
        self.loads = 0
        self.just_loaded = False  # no pass has begun since
        self.synchronised: list[Any] = []  # generators that a framework keeps alike on all ranks
        self._unfinished: Checkpoint | None = None  # loaded from the middle of a pass
        self._left: Checkpoint | None = None  # the same, once the script has turned to the next pass
        self._between = BETWEEN  # what was loaded of the workers and the dataset, for a pass from its start
        self._torch_iterator: stock.TorchIterator | None = None  # loaded, of persistent workers
        self._pass_record: PassRecord | None = None  # of the latest pass
        self._origins: dict[str, str] | None = None
        self._local: LocalState | None = None

    def stand_at(self, point: SavePoint) -> None:
        self.reached, self.earlier = Received(point), point

    def reached_by_reading_ahead(self) -> SavePoint:
        """For whatever takes batches before the training loop wants them."""
        if self._pass_record is not None:
            self._pass_record.inline.is_read_ahead = True
        return self.reached()

    def local_state(self, loader: data.DataLoader[object]) -> LocalState:
        self._local = self._local or LocalState(loader)
        return self._local

    def save(self, loader: data.DataLoader[object], point: SavePoint, persistent: Persistent | None) -> Checkpoint:
        """The state of a loader whose user is at `point`."""
        self.follow_epochs(loader)
        if self._unfinished is not None:
            return self._unfinished
        if isinstance(loader.dataset, PipelineDataset):
            point = point._replace(pipeline=point.pipeline or pipelines.next_state(loader, loader.dataset))
        elif point.pass_record is None and self.just_loaded:
            point = self._between
        elif point.pass_record is None and persistent is not None:
            point = point._replace(workers=persistent.workers_at_rest())
        elif point.pass_record is None and not loader.num_workers:
            point = point._replace(own=self.local_state(loader).own.save(None))
        torch_iterator = self._torch_iterator if self.just_loaded or persistent is None else persistent.torch_iterator
        seed = None if torch_iterator is None else Seed(torch_iterator.base_seed, torch_iterator.since)
        rank, _ = sampler_states.rank_and_world_of(loader)
        generators = self.local_state(loader).awaited | sampler_states.all_generators_of(loader).states()
        now = sampler_states.capture(loader)._replace(generators=generators)
        lost = None if point.own else self.local_state(loader).attributes.lost()
        return Checkpoint(outline_of(loader), rank, self.passes, seed, self._note_origins(loader), now, point, lost)

    def load(self, loader: data.DataLoader[object], saved: Checkpoint) -> None:
        """Set the generators now, and keep the rest of the state for the next pass."""
        saved.expect_to_fit(loader)
        if isinstance(loader.dataset, PipelineDataset):
            pipelines.take_seed(loader, loader.dataset, saved.point.pipeline)
        self.local_state(loader).attributes.in_earlier_passes = saved.lost
        if saved.lost:
            warn(LOST.format(saved.lost))
        origins = self._note_origins(loader)
        if saved.rank != sampler_states.rank_and_world_of(loader)[0]:
            kept = [path for path, each in sampler_states.generators_of(loader).items() if each in self.synchronised]
            alike = {*kept, *(path for path, _ in origins.items() & saved.origins.items())}
            saved = saved.for_another_rank(alike, sampler_states.seeds_from(loader))
        self._torch_iterator = saved.seed and _torch_iterator_with(loader, saved.seed, saved.now)
        pass_record = saved.point.pass_record
        self.local_state(loader).own.load(saved.point.own)
        self.local_state(loader).expect(saved.now.generators if saved.passes and not loader.num_workers else {})
        if pass_record is None:
            sampler_states.restore(loader, saved.now)
            self._unfinished, self._between = None, saved.point
        else:
            sampler_states.restore(loader, SamplerState(saved.now.generators, pass_record.opened.epochs, {}))
            self._unfinished, self._between = saved, BETWEEN
        self.passes, self.loads, self.just_loaded, self._left = saved.passes, self.loads + 1, True, None
        self.stand_at(BETWEEN)

    def _note_origins(self, loader: data.DataLoader[object]) -> dict[str, str]:
        """Two ranks' generators are alike if they were so when the loader first met them."""
        if self._origins is None:
            generators = sampler_states.all_generators_of(loader).items()
            self._origins = {path: stored.digest(stored.origin_of(each)) for path, each in generators}
        return self._origins

    def follow_epochs(self, loader: data.DataLoader[object]) -> None:
        """If the script has set another epoch than that of the loaded pass, the rest of that pass is not wanted."""
        if self._unfinished is not None and (pass_record := self._unfinished.point.pass_record) is not None:
            known = pass_record.opened.epochs.items() | (pass_record.begun or _NO_STATE).epochs.items()
            epochs = sampler_states.epochs_of(loader).items()
            if chosen := {path: epoch for path, epoch in epochs - known if path in pass_record.opened.epochs}:
                self.leave_loaded_pass(loader)
                sampler_states.restore(loader, SamplerState({}, chosen, {}))

    def leave_loaded_pass(self, loader: data.DataLoader[object]) -> None:
        """Go on as the run that saved it would have, had it broken off the pass there."""
        saved, self._unfinished = self._unfinished, None
        if saved is not None:
            sampler_states.restore(loader, saved.now._replace(generators={}))
            if loader.persistent_workers and len(saved.point.workers or ()) == loader.num_workers:
                self._left = saved

    def reopen_left_pass(self, loader: data.DataLoader[object], take: TakeDataset) -> Opening | None:
        """The pass that was left, if persistent workers had been given more of it. Call `rest_at` afterwards."""
        saved, self._left = self._left, None
        if saved is None:
            return None
        present = sampler_states.capture(loader)
        try:
            return self._reopen(loader, saved, take)
        finally:
            sampler_states.restore(loader, present)

    def rest_at(self, torch_iterator: stock.TorchIterator, workers: Sequence[WorkerRecord] | None) -> None:
        self._torch_iterator, self._between = torch_iterator, SavePoint(workers=workers)

    @property
    def loaded_position(self) -> int:
        return 0 if self._unfinished is None else self._unfinished.point.position

    def open(
        self, loader: data.DataLoader[object], torch_iterator: stock.TorchIterator | None, take: TakeDataset
    ) -> Opening:
        """Open the next pass, or the loaded one. `torch_iterator` is that of the last pass, if there was one."""
        if self.saves:
            self._note_origins(loader)
        if self._unfinished is not None:
            opening = self._reopen(loader, self._unfinished, take)
        elif not loader.persistent_workers:
            opening, self._torch_iterator = self._open(loader, self._between, None, take), None
        elif self.just_loaded:
            opening = self._open(loader, self._between, self._torch_iterator, take)
            self._torch_iterator = opening.torch_iterator
        else:
            opening = self._open(loader, BETWEEN, torch_iterator, take)
        if opening.keys is not None:
            opening.keys.reach(opening.start.position)
        self._pass_record = opening.pass_record
        self.stand_at(opening.start._replace(pass_record=opening.pass_record))
        return opening

    def _reopen(self, loader: data.DataLoader[object], saved: Checkpoint, take: TakeDataset) -> Opening:
        """Open a saved pass as it was opened then, draw its keys again, and give the generators back."""
        pass_record, present = saved.point.pass_record, sampler_states.capture(loader, with_samplers=False).generators
        assert pass_record is not None
        try:
            sampler_states.restore(loader, pass_record.opened)
            opening = self._open(loader, saved.point, None if pass_record.new_seed else self._torch_iterator, take)
            if pass_record.begun is not None:
                sampler_states.restore(loader, pass_record.begun)
            if opening.keys is not None:
                opening.keys.draw_again(pass_record.key_log, saved.point.position, saved.point.first_to_redo())
        finally:
            borrowed = {path: state for path, state in present.items() if path in saved.now.generators}
            sampler_states.restore(loader, SamplerState(borrowed, {}, {}))
        if pass_record.key_log.first not in (None, opening.pass_record.key_log.first):
            warn(
                "the sampler doesn't repeat the order that it had when the state was saved, so the rest of this epoch "
                "may repeat or miss samples. Give it state_dict() and load_state_dict() for what it keeps from epoch "
                "to epoch."
            )
        return opening

    def _open(
        self,
        loader: data.DataLoader[object],
        start: SavePoint,
        torch_iterator: stock.TorchIterator | None,
        take: TakeDataset,
    ) -> Opening:
        """As torch opens a pass; or as it did the one that `start` is in."""
        old = start.pass_record
        workers = old.workers if old is not None and start.position else loader.num_workers
        opened = sampler_states.capture(loader) if self.saves else _NO_STATE
        pass_record = PassRecord(workers, torch_iterator is None, opened)
        pass_record.number = self.passes if old is None else old.number
        if old is not None and start.position:
            pass_record.is_of_format_1, pass_record.split = old.is_of_format_1, old.split
        torch_iterator = torch_iterator or stock.TorchIterator(loader)
        if old is not None and self._torch_iterator is not None:
            torch_iterator.since = self._torch_iterator.since
        take(torch_iterator, pass_record, start)
        order = torch_iterator.open_sampler(loader, has_workers=workers > 0)
        if isinstance(loader.dataset, data.IterableDataset):
            return Opening(torch_iterator, None, pass_record, start)
        if self.just_loaded and pass_record.opened.samplers:
            order = _unless_spent(order, torch_iterator.sampler)
        weak_loader = weakref.ref(loader)  # which may hold this pass

        def note_first() -> None:
            if self.saves and (alive := weak_loader()) is not None:
                pass_record.begun = sampler_states.capture(alive, with_samplers=False)

        lead = loader.num_workers * (loader.prefetch_factor or 1)
        keys = KeyQueue(torch_iterator.sampler, order, lead, note_first)
        pass_record.key_log = keys.key_log
        return Opening(torch_iterator, keys, pass_record, start)

    def begin(self, loader: data.DataLoader[object], opening: Opening) -> None:
        """The first `next()` uses up a pass, or the rest of the loaded one."""
        torch_iterator, keys, pass_record, start = opening
        if start.pass_record is None:  # other iterators may have begun since this one was made
            pass_record.number = max(pass_record.number, self.passes)
        self.passes, self.just_loaded = max(self.passes, pass_record.number + 1), False
        self._unfinished, self._between = None, BETWEEN
        self._torch_iterator = None if pass_record.new_seed or loader.persistent_workers else torch_iterator
        if torch_iterator.since is None:
            torch_iterator.since = pass_record.number
        if keys is None and self.saves:
            pass_record.begun = sampler_states.capture(loader, with_samplers=False)


def _torch_iterator_with(loader: data.DataLoader[object], seed: Seed, now: SamplerState) -> stock.TorchIterator:
    torch_iterator = stock.TorchIterator(loader)
    torch_iterator.since, torch_iterator.is_used = seed.since, True
    if sampler_states.seeds_from(loader) in now.generators:  # or else each rank has seeds of its own
        torch_iterator.base_seed = seed.value
    return torch_iterator


def _unless_spent(keys: Iterator[Any], sampler: Any) -> Iterator[Any]:
    """A sampler that counts its place itself, and was saved after its last key, first gives the empty rest."""
    first = list(itertools.islice(keys, 1))
    yield from itertools.chain(first, keys) if first else sampler
