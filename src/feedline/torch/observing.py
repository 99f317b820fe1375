"""A `Fetcher` for an observed pass, as `feedline check` makes: it shows the observer each sample and each batch."""

from collections.abc import Sequence
from typing import Any

from feedline.data.failures import NOTHING, Failed
from feedline.engine import MARK, BrokenShard, Tap, TaskContext, observe_output
from feedline.torch.fetching import END, Add, Fetcher, FetchSpec, Marks


def fetcher_for(spec: FetchSpec, in_worker: bool) -> Fetcher:
    return Fetcher(spec, in_worker) if spec.tap is None else _ObservedFetcher(spec, in_worker, spec.tap)


class _ObservedFetcher(Fetcher):
    """Reads as any other, but collates only after the samples have been shown. It gives a `Failed` for every batch."""

    def __init__(self, spec: FetchSpec, in_worker: bool, tap: Tap) -> None:
        super().__init__(spec, in_worker)
        self._tap = tap
        self._samples: list[Any] = []  # of the batch that is being read

    def read(self, request: Any, marks: Marks, context: TaskContext) -> Any:
        samples = super().read(request, marks, context)
        if samples is END:
            return END
        read = samples if type(samples) is Failed else Failed(samples, [])
        if self.spec.is_stream and read.failures:  # the samples before its error are still shown
            broken = [BrokenShard(each.stage, each.sample, each.error, each.traceback) for each in read.failures]
            read = Failed(self._samples or NOTHING, list(broken))
        if read.value is NOTHING:
            return read

        def join(samples: Any, names: Sequence[Any]) -> Any:
            try:
                return Fetcher._collate(self, samples, marks._replace(keys=names), context)
            except Exception as error:
                return Failed(NOTHING, [context.failure(error, skippable=not self.spec.is_batched)])

        names = [key for key in marks.keys if not any(key is failure.sample for failure in read.failures)]
        is_joined = self.spec.is_batched and isinstance(read.value, list) and len(read.value) <= len(names)
        if is_joined:
            names = names[: len(read.value)]  # the last batch of a stream may be short
            batch = read.holding(self._tap.batch("collate_fn", names, read.value, self.makes_copies, None, join))
        else:
            batch = read.holding(join(read.value, names))
        if batch.value is NOTHING:
            return batch
        context.progress[MARK] = marks.collating
        name = names if self.spec.is_batched else marks.keys[0]
        return batch.holding(observe_output(self._tap.observer, name, batch.value, is_joined))

    def _rows_of_tensors(self, keys: Sequence[Any]) -> None:
        return None

    def _collector(self, marks: Marks, context: TaskContext) -> tuple[list[Any], Add]:
        self._samples = []
        return self._samples, self._samples.append

    def _collate(self, samples: Any, marks: Marks, context: TaskContext) -> Any:
        return samples
