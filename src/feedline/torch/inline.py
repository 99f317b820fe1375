"""`num_workers=0`: batches are made on the user's thread, from the user's own objects and generators, as in torch.

Nothing runs ahead, and nothing is copied. The rest of this file serves `state_dict`: it notes the generators' states
where a resume will have to read a stream again, or to make a batch again that a prefetcher had taken early.
"""

import functools
import weakref
from typing import Any

from feedline.data.failures import Failed
from feedline.engine import Engine, TaskContext
from feedline.torch import advice
from feedline.torch.checkpoint import SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.dataset_state import OwnState, State
from feedline.torch.digests import digest_of
from feedline.torch.fetching import END, Fetcher, FetchSpec
from feedline.torch.observing import fetcher_for
from feedline.torch.sampler_states import LocalState
from feedline.torch.sampling import READ_AHEAD
from feedline.torch.survey import Generators


class Cursor:
    """How far the user has got. It is kept for `state_dict`, so it doesn't keep the dataset's iterator alive."""

    def __init__(self, own: OwnState, fetcher: Fetcher) -> None:
        self.position = 0
        self.last: bytes | None = None  # the dataset's own state, once the iterator has gone
        self._own, self._fetcher, self._is_stream = own, weakref.ref(fetcher), fetcher.spec.is_stream

    def fill_in(self, point: SavePoint) -> SavePoint:
        fetcher = self._fetcher()
        own = self.last if fetcher is None else self._own.save(fetcher.iterator)
        return point._replace(position=self.position, own=own)

    def before_latest(self, point: SavePoint) -> SavePoint:
        point = self.fill_in(point)
        is_past_it = self._is_stream and point.own is not None
        return point if is_past_it else point._replace(position=self.position - 1)


class InlineBatches:
    """One pass. Unless its loader `saves`, nobody can ask for a state, and nothing is noted for one."""

    def __init__(self, engine: Engine, spec: FetchSpec, opening: Opening, local: LocalState, saves: bool) -> None:
        self._spec, self._local, self._saves = spec, local, saves
        self._keys, self._log = opening.keys, opening.pass_record.inline
        self._fetcher = fetcher_for(spec, in_worker=False)
        self._timed = engine.direct_calls(spec.name)
        self._is_interrupted = self.has_failed = False
        self._is_first = True
        self.cursor = Cursor(local.own, self._fetcher)

    def __del__(self) -> None:
        if self._saves:
            self.cursor.last = self._local.own.save(self._fetcher.iterator)

    def open(self, start: SavePoint) -> None:
        """Go to the start, or to where a loaded state was saved."""
        log, fetcher, local = self._log, self._fetcher, self._local
        if start.pass_record is not None:
            saved = start.pass_record.inline
            log.first, log.starts, log.read_ahead = saved.first, saved.starts.copy(), saved.read_ahead.copy()
        self.cursor.position = start.position
        seeks = start.position > 0 and start.own is not None
        local.look_again()
        if self._saves:
            local.attributes.before_pass()
        if self._spec.is_stream and local.awaited:
            self._set_up_stream(log.starts[0] if log.starts and not seeks else local.awaited)
        if seeks:
            local.own.load(start.own)
            fetcher.open()
            local.own.load_into(fetcher.iterator, start.own)
            return
        local.own.begin_anew()
        fetcher.may_be_spent = start.own is not None
        if log.starts:
            self._read_again(local.generators, start.position)
            return
        if self._spec.is_stream and self._saves:
            log.starts.append(local.generators.states())
        fetcher.open()

    def _set_up_stream(self, needed: State) -> None:
        """A stream may use up what it reads, so it is read for nothing only if it lacks generators that are needed."""

        def read() -> None:
            self._fetcher.open()
            self._read(0, TaskContext())

        if needed.keys() - self._local.generators.keys():
            self._local.set_up_by(read)

    def _read_again(self, generators: Generators, position: int) -> None:
        """A stream that can't seek, with the draws that it began with."""
        with generators.borrowed(self._log.starts[0]):
            self._fetcher.open()
        first = self._log.first
        with generators.borrowed(self._log.starts[-1]):
            for number in range(position):
                batch = self._read(number, TaskContext())
                if batch is END:
                    raise advice.ends_too_soon("the dataset", position, f"after {number}")
                if not number:
                    first = digest_of(batch)
        if self._log.first not in (None, first):
            advice.warn_of_other_batches(self._spec.name)

    def next(self) -> Any:
        """The next batch, a `Failed`, or END. Its keys must have been drawn."""
        if self._keys is None:
            batch = self._next_of_stream()
        elif self._keys.drawn:
            request = self._keys.drawn[0]
            if self._local.awaited:
                self._local.set_up_by(lambda: self._read(request, TaskContext()))
            batch = self._make(request)
            del self._keys.drawn[0]  # only now, so that a batch that Ctrl-C broke off is made again
        else:
            self._local.attributes.after_pass()
            return END
        if self._is_first:
            self._is_first, self._local.awaited = False, {}
            self._local.look_again()
            if self._saves:
                self._local.attributes.after_first_batch()
        if batch is END:
            self._local.attributes.after_pass()
        self.cursor.position += batch is not END
        return batch

    def _next_of_stream(self) -> Any:
        if self._is_interrupted:  # its generator is dead, and must not look exhausted
            self._is_interrupted, self.has_failed, self._fetcher.iterator = False, True, None
            raise advice.broken_off("this pass")
        is_first = self._saves and not self.cursor.position
        if is_first:
            self._log.starts[1:] = [self._local.generators.states()]
        self._is_interrupted = True
        batch = self._make(self.cursor.position)
        self._is_interrupted = False
        if is_first:
            self._log.first = None if type(batch) is Failed else digest_of(batch)
        return batch

    def _make(self, request: Any) -> Any:
        log, read = self._log, functools.partial(self._read, request)
        if not (log.is_read_ahead or log.read_ahead):
            return self._timed(read)
        # The training draws between this batch's making and its use, so a state needs the draws that it was made with.
        generators, position = self._local.generators, self.cursor.position
        log.read_ahead.pop(position - READ_AHEAD, None)
        if position in log.read_ahead:
            with generators.borrowed(log.read_ahead[position]):
                return self._timed(read)
        if log.is_read_ahead:
            log.read_ahead[position] = generators.states()
        return self._timed(read)

    def _read(self, request: Any, context: TaskContext) -> Any:
        return self._fetcher.read(request, self._spec.marks(request, context), context)
