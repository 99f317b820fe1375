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
from feedline.randomness.kinds import global_generators
from feedline.torch import randomness, stock
from feedline.torch.checkpoint import Course
from feedline.torch.fetching import Recipe
from feedline.torch.orders import Note
from feedline.torch.repeats import Repeats
from feedline.torch.survey import survey
from feedline.torch.worker import Identity


def workers_of(course: Course) -> int:
    """Even with `num_workers=0` it had generators apart from the script's, as only a worker has now."""
    return max(1, course.workers) if course.split else 1


def identity_for(identity: Identity, course: Course, draws: stock.Draws) -> Identity:
    number = course.number or 0
    settings: dict[str, Any] = vars(identity) | {"workers": identity.workers if course.workers else 0}
    return _Identity(**settings, since=number if draws.since is None else draws.since, number=number)


@dataclasses.dataclass(eq=False)
class _Identity(Identity):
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
        seed = derive(number) ^ derive(randomness.digest(randomness.state_of(generator)))
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.RandomState):
            generator.seed(divmod(seed, 1 << 32))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(HashedSeed(seed)).state  # type: ignore[arg-type]
        elif not isinstance(generator, np.random.BitGenerator):
            generator.manual_seed(seed)


class Distinct(Repeats):
    """Drops each worker whose first batch is that of worker 0."""

    _original: int | None = None

    def is_unwanted(self, worker: int, note: Note, recipe: Recipe) -> bool:
        if not worker:
            self._original = note.digest
        return worker > 0 and note.digest is not None and note.digest == self._original
