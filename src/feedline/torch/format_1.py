"""The rest of a pass over an iterable dataset, from a state of format 1.

Which samples such a pass had left was decided by rules that no other pass follows, so they are part of the format:

- The dataset's generators were seeded anew for each pass, those that were alike staying alike.
- A dataset that didn't split itself was read by one worker. Workers that a `worker_init_fn` left alike gave one copy.
"""

import dataclasses
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.order.seeds import HashedSeed, derive
from feedline.randomness import global_generators
from feedline.torch import stock, stored
from feedline.torch.checkpoint import PassRecord
from feedline.torch.duplicates import DuplicateWatch
from feedline.torch.fetching import FetchSpec
from feedline.torch.messages import StateUpdate
from feedline.torch.survey import survey
from feedline.torch.worker import WorkerSetup


def workers_of(pass_record: PassRecord) -> int:
    """Even with `num_workers=0` it had generators apart from the script's, as only a worker has now."""
    return max(1, pass_record.workers) if pass_record.split else 1


def setup_for(setup: WorkerSetup, pass_record: PassRecord, torch_iterator: stock.TorchIterator) -> WorkerSetup:
    since = pass_record.number if torch_iterator.since is None else torch_iterator.since
    settings: dict[str, Any] = vars(setup) | {"workers": setup.workers if pass_record.workers else 0}
    return _WorkerSetup(**settings, since=since, number=pass_record.number)


@dataclasses.dataclass(eq=False)
class _WorkerSetup(WorkerSetup):
    since: int  # the first pass of these workers
    number: int  # this one

    def assume(self, slot: int) -> None:
        own = list(survey(dataset=self.dataset, worker_init_fn=self.init).generators.values())
        if self.since:
            _seed_anew(own, self.since)
        super().assume(slot)
        if self.number != self.since:
            _seed_anew([*global_generators(), *own], self.number)


def _seed_anew(generators: Iterable[Any], number: int) -> None:
    for generator in generators:
        seed = derive(number) ^ derive(stored.digest(stored.state_of(generator)))
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.RandomState):
            generator.seed(divmod(seed, 1 << 32))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(HashedSeed(seed)).state  # type: ignore[arg-type]
        elif not isinstance(generator, np.random.BitGenerator):
            generator.manual_seed(seed)


class Distinct(DuplicateWatch):
    """Drops each worker whose first batch is that of worker 0."""

    _original: int | None = None

    def is_unwanted(self, worker: int, update: StateUpdate, spec: FetchSpec) -> bool:
        if not worker:
            self._original = update.digest
        return worker > 0 and update.digest is not None and update.digest == self._original
