"""Reads a map-style dataset: one task for each of the sampler's keys, or lists of keys."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from feedline.pipeline.batching import Batch, Collation
from feedline.pipeline.flows import Fed
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, Run
from feedline.pipeline.steps import Fetched, Given
from feedline.pipeline.structure import steady
from feedline.torch.collation import join

Reading = Literal["one key", "key by key", "__getitems__"]


class Fetch(Batch):
    """The first failure ends its batch, and the pass can go on, as in torch."""

    def __init__(self, dataset: Any, reading: Reading, function: Callable[[Any], Any] | None, in_turn: bool) -> None:
        super().__init__(Given(Fed()), "collate_fn", Collation(function), 1, False)
        self.dataset, self.reading = dataset, reading
        self.source = f"the dataset {type(dataset).__name__}"
        self.runs_user_code, self.in_turn = True, in_turn

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        requests = list(self.child.fetch(positions, key, run).elements)
        groups = [[request] if self.reading == "one key" else list(request) for request in requests]
        names = requests if self.reading == "one key" else groups
        calls = [self._lay_out(*each, run) for each in zip(requests, groups, names)]
        return Fetched((call() for call in calls), names)

    def _lay_out(self, request: Any, keys: list[Any], name: Any, run: Run) -> Callable[[], Any]:
        each = run.marks(self.source, keys)
        [together], [collating] = run.marks(self.source, [name]), run.marks(self.name, [name])
        function = self.collation.function

        def make() -> Any:
            try:
                if self.reading == "key by key":
                    samples = self._each(keys, each, collating, run)
                    return join(function, steady(samples) if len(keys) > 1 else samples, keys, self.allocator(run))
                run.progress[MARK] = together
                found = self.dataset[request] if self.reading == "one key" else self._together(request, each, run)
                run.progress[MARK] = collating
                if function is not None:  # `__getitems__` may give it anything, such as a finished batch
                    return function(found)
                names = keys if len(found) == len(keys) else range(len(found))
                return join(None, iter(found), names, self.allocator(run))
            except BaseException as error:
                return run.flaw(error)

        return make

    def _each(self, keys: list[Any], marks: range, collating: int, run: Run) -> Iterator[Any]:
        dataset, progress = self.dataset, run.progress
        for key, progress[MARK] in zip(keys, marks):
            yield dataset[key]
        progress[MARK] = collating

    def _together(self, keys: Sequence[Any], marks: range, run: Run) -> Any:
        together = run.progress[MARK]
        try:
            return self.dataset.__getitems__(keys)
        except Exception as error:
            failure = error
        for key, run.progress[MARK] in zip(keys, marks):  # the sample that is at fault, if one is, raises here
            try:
                self.dataset.__getitems__([key])
            except type(failure):
                raise
            except Exception:
                break
        run.progress[MARK] = together
        raise failure
