"""Reads a map-style dataset: one task for each of the sampler's keys, or lists of keys."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from feedline.pipeline.batching import Batch, Collation
from feedline.pipeline.flows import Fed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, Run
from feedline.pipeline.steps import Fetched, Given
from feedline.pipeline.structure import steady
from feedline.torch.collation import join
from feedline.torch.worker import Identity

Reading = Literal["one key", "key by key", "__getitems__", "rows of tensors"]

_TRIAL = 64  # batches after which a dataset that has not looked at its worker is taken not to care


class _Marks(NamedTuple):
    each: range
    together: int
    collating: int


class Asked(NamedTuple):
    """A batch from a worker whose dataset has looked at which worker that is."""

    batch: Any


class Fetch(Batch):
    """The first failure ends its batch, and the pass can go on, as in torch."""

    def __init__(self, identity: Identity, reading: Reading, function: Callable[[Any], Any] | None) -> None:
        super().__init__(Given(Fed()), "collate_fn", Collation(function), 1, False)
        self.identity, self.reading, self.runs_user_code = identity, reading, True
        self.source = f"the dataset {type(identity.dataset).__name__}"

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        requests = list(self.child.fetch(positions, key, run).elements)
        singly = self.reading == "one key"
        names = requests if singly else list(map(list, requests))
        each = [range(0) if singly else run.marks(self.source, keys) for keys in names]
        marks = map(_Marks, each, run.marks(self.source, names), run.marks(self.name, names))
        return Fetched(map(self._try, positions.tolist(), requests, names, marks, itertools.repeat(run)), names)

    def _try(self, position: int, request: Any, keys: list[Any], marks: _Marks, run: Run) -> Any:
        self.identity.take_turn(position)
        run.progress[MARK] = marks.together
        try:
            batch = self._make(request, keys, marks, run)
        except BaseException as error:
            return run.flaw(error)
        return Asked(batch) if self.identity.asked else batch

    def _make(self, request: Any, keys: list[Any], marks: _Marks, run: Run) -> Any:
        dataset, function = self.identity.dataset, self.collation.function
        if self.reading == "rows of tensors" and set(map(type, keys)) == {int}:
            with contextlib.suppress(IndexError):  # key by key, the error names its sample
                return dataset[keys]
        if self.reading in ("key by key", "rows of tensors"):
            samples = self._each(keys, marks, run)
            return join(function, steady(samples) if len(keys) > 1 else samples, keys, self.allocator(run))
        found = dataset[request] if self.reading == "one key" else self._together(request, marks, run)
        run.progress[MARK] = marks.collating
        if function is not None:  # `__getitems__` may give it anything, such as a finished batch
            return function(found)
        return join(None, iter(found), keys if len(found) == len(keys) else range(len(found)), self.allocator(run))

    def _each(self, keys: list[Any], marks: _Marks, run: Run) -> Iterator[Any]:
        dataset, progress = self.identity.dataset, run.progress
        for key, progress[MARK] in zip(keys, marks.each):
            yield dataset[key]
        progress[MARK] = marks.collating

    def _together(self, keys: Sequence[Any], marks: _Marks, run: Run) -> Any:
        read = self.identity.dataset.__getitems__
        try:
            return read(keys)
        except Exception as error:
            failure = error
        for key, run.progress[MARK] in zip(keys, marks.each):  # the sample that is at fault, if one is, raises here
            try:
                read([key])
            except type(failure):
                raise
            except Exception:
                break
        run.progress[MARK] = marks.together
        raise failure


class Turns:
    """In torch, batch k is made by worker k modulo their number. That costs speed, so it holds only if it shows."""

    def __init__(self) -> None:
        self._seen = 0
        self._asked = False

    def watch(self, step: Fetch, results: Iterator[Any], in_order: bool) -> Iterator[Any]:
        def decide() -> None:
            step.in_turn = in_order and (self._asked or self._seen < _TRIAL or step.identity.init is not None)

        def unwrap(result: Any) -> Any:
            self._seen += 1
            if type(result) is Asked:
                self._asked, result = True, result.batch
            decide()
            return result

        decide()
        return map(unwrap, results)
