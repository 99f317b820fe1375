"""`num_workers=0`: batches are made on the user's thread, from the user's own objects and generators, as in torch.

Nothing runs ahead, and nothing is copied. The rest of this file serves `state_dict`: it notes the generators' states
where a resume will have to read a stream again, or to make a batch again that a prefetcher had taken early.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from feedline.data.failures import Failed
from feedline.engine import Engine, TaskContext
from feedline.errors import CheckpointError, UsageError
from feedline.torch import advice
from feedline.torch.checkpoint import SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.dataset_state import OwnState
from feedline.torch.digests import digest_of
from feedline.torch.fetching import END, Fetcher, FetchSpec
from feedline.torch.observing import fetcher_for
from feedline.torch.sampler_states import Generators

_READ_AHEAD = 32  # batches that a prefetcher may hold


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
    """One pass. `generators` finds those that batches may draw from, if the loader can be asked for a state."""

    def __init__(
        self,
        engine: Engine,
        spec: FetchSpec,
        own: OwnState,
        opening: Opening,
        generators: Callable[[], Generators] | None,
    ) -> None:
        self._spec, self._own, self._keys, self._log = spec, own, opening.keys, opening.pass_record.inline
        self._fetcher = fetcher_for(spec, in_worker=False)
        self._timed = engine.direct_calls(spec.name)
        self._generators = generators and functools.cache(generators)
        self._is_interrupted = self.has_failed = False
        self.cursor = Cursor(own, self._fetcher)

    def __del__(self) -> None:
        if self._generators is not None:
            self.cursor.last = self._own.save(self._fetcher.iterator)

    def open(self, start: SavePoint) -> None:
        """Go to the start, or to where a loaded state was saved."""
        log, fetcher = self._log, self._fetcher
        if start.pass_record is not None:
            saved = start.pass_record.inline
            log.first, log.starts, log.read_ahead = saved.first, saved.starts.copy(), saved.read_ahead.copy()
        self.cursor.position = start.position
        if start.position and start.own is not None:
            self._own.load(start.own)
            fetcher.open()
            self._own.load_into(fetcher.iterator, start.own)
            return
        self._own.begin_anew()
        fetcher.may_be_spent = start.own is not None
        if not self._spec.is_stream or self._generators is None:
            fetcher.open()
        elif log.starts:
            self._read_again(self._generators(), start.position)
        else:
            log.starts.append(self._generators().states())
            fetcher.open()

    def _read_again(self, generators: Generators, position: int) -> None:
        """A stream that can't seek, with the draws that it began with."""
        with generators.borrowed(self._log.starts[0]):
            self._fetcher.open()
        first = self._log.first
        with generators.borrowed(self._log.starts[-1]):
            for number in range(position):
                batch = self._read(number, TaskContext())
                if batch is END:
                    raise CheckpointError(
                        f"the state is from after batch {position}, but the dataset now ends after {number}. Resume "
                        "with the data as it was, or from the end of an epoch."
                    )
                if not number:
                    first = digest_of(batch)
        if self._log.first not in (None, first):
            advice.warn_of_other_batches(self._spec.name)

    def next(self) -> Any:
        """The next batch, a `Failed`, or END. Its keys must have been drawn."""
        if self._keys is None:
            batch = self._next_of_stream()
        elif self._keys.drawn:
            batch = self._make(self._keys.drawn[0])
            del self._keys.drawn[0]  # only now, so that a batch that Ctrl-C broke off is made again
        else:
            return END
        self.cursor.position += batch is not END
        return batch

    def _next_of_stream(self) -> Any:
        if self._is_interrupted:  # its generator is dead, and must not look exhausted
            self._is_interrupted, self.has_failed, self._fetcher.iterator = False, True, None
            raise UsageError("Ctrl-C broke off this pass. Iterate again for the next one.")
        is_first = not self.cursor.position and self._generators is not None
        if is_first and self._generators is not None:
            self._log.starts[1:] = [self._generators().states()]
        self._is_interrupted = True
        batch = self._make(self.cursor.position)
        self._is_interrupted = False
        if is_first:
            self._log.first = None if type(batch) is Failed else digest_of(batch)
        return batch

    def _make(self, request: Any) -> Any:
        log, read = self._log, functools.partial(self._read, request)
        if self._generators is None or not (log.is_read_ahead or log.read_ahead):
            return self._timed(read)
        # The training draws between this batch's making and its use, so a state needs the draws that it was made with.
        generators, position = self._generators(), self.cursor.position
        log.read_ahead.pop(position - _READ_AHEAD, None)
        if position in log.read_ahead:
            with generators.borrowed(log.read_ahead[position]):
                return self._timed(read)
        if log.is_read_ahead:
            log.read_ahead[position] = generators.states()
        return self._timed(read)

    def _read(self, request: Any, context: TaskContext) -> Any:
        return self._fetcher.read(request, self._spec.marks(request, context), context)
