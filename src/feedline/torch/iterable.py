"""Reads an `IterableDataset`: each worker iterates over its own copy and makes its own batches, as in torch.

If nothing has told the copies apart by their first item, they would all give the same, so only worker 0 goes on.
A `worker_init_fn` may have told them apart in any way, so after one the copies are compared in the user's process.
"""

import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.engine.ledger import Receipt
from feedline.errors import CheckpointError, ShippingError
from feedline.pipeline.structure import own, steady
from feedline.torch import randomness
from feedline.torch.collation import join
from feedline.torch.worker import Identity
from feedline.transport import shipping
from feedline.transport.generator_kinds import global_generators
from feedline.transport.pickling import received_classes
from feedline.workers.generators import Generators, States, restore

_SEEDING_ONLY = {"pl_worker_init_function", "seed_worker"}
_FRAMEWORKS = {"lightning", "lightning_fabric", "transformers"}


class Made(NamedTuple):
    batch: Any
    worker: int
    copy: str | None  # equal for two workers if `worker_init_fn` has left them with equal datasets
    told: bool  # the dataset may know how many workers there are


class Reader:
    """`size` is None for no batching. `since` is the epoch in which torch would have started these workers."""

    def __init__(
        self, identity: Identity, function: Callable[[Any], Any] | None, size: int | None, drop_last: bool, since: int
    ) -> None:
        self.identity, self.function, self.size, self.drop_last, self.since = identity, function, size, drop_last, since
        self._generators: shipping.NamedGenerators | None = None
        self._as_set_up: States | None = None
        self._copy: str | None = None

    def open(self, worker: int, epoch: int, key: int) -> Iterator[Made]:
        """Workers often shuffle alike and then take their own part, so their generators must stay as torch has them."""
        if self._generators is None:
            self._generators = shipping.survey(_reach_of(self.identity))
        generators = Generators(self._generators)
        return self._read(worker, epoch, generators, self._as_set_up or generators.save())

    def _read(self, worker: int, epoch: int, generators: Generators, states: States) -> Iterator[Made]:
        identity, own_ones = self.identity, [generator for _, generator in self._generators or ()]
        restore(states)
        if self._as_set_up is None:
            if self.since:  # each pass starts from the same copy, and `self.rng` would repeat itself
                _vary(own_ones, self.since)
            self._set_up(worker)
            self._as_set_up = generators.save()
        if epoch != self.since:  # not from where the last pass left them, which a resumed job doesn't know
            _vary([*filter(None, global_generators()), *own_ones], epoch)
        for batch in self._batches(self._items(worker)):
            told = identity.asked and not identity.alone
            yield Made(batch, worker, None if identity.asked else self._copy, told or not only_seeds(identity.init))

    def _set_up(self, worker: int) -> None:
        identity = self.identity
        if not identity.workers:
            return identity.seed(worker)
        identity.assume(worker)
        if identity.workers > 1 and not (identity.asked or only_seeds(identity.init)):
            self._copy = _state_of(identity)
        return None

    def _items(self, worker: int) -> Iterator[Any]:
        identity = self.identity
        identity.asked, identity.alone = identity.asked and not identity.alone, False
        items = iter(identity.dataset)
        first = list(itertools.islice(items, 1))
        identity.alone = not identity.asked and self._copy is None
        return itertools.chain(first, items) if first and not (identity.alone and worker) else iter(())

    def _batches(self, items: Iterator[Any]) -> Iterator[Any]:
        if self.size is None:
            yield from map(own, items if self.function is None else map(self.function, items))
            return
        for start in itertools.count(0, self.size):
            group = itertools.islice(items, self.size)
            samples = list(steady(group) if self.size > 1 else group)
            if len(samples) >= (self.size if self.drop_last else 1):
                batch = join(self.function, iter(samples), range(start, start + len(samples)), np.empty)
                yield batch if self.function is None else own(batch)
            if len(samples) < self.size:
                return


def _vary(generators: list[Any], epoch: int) -> None:
    """New draws for each epoch, alike in two workers wherever their generators were alike."""
    Generators([(randomness.digest(randomness.state_of(each)), each) for each in generators]).reseed(epoch)


class Distinct:
    """The batches, but for those of workers whose dataset is the same as worker 0's.

    It drops as many as `receipt` has counted already, and counts the rest there.
    """

    def __init__(self, results: Iterator[Made], receipt: Receipt, hear: Callable[[Made], None]) -> None:
        self._results, self._receipt, self._unwanted, self._hear = results, receipt, receipt.position, hear
        self._original: str | None = None

    def __iter__(self) -> "Distinct":
        return self

    def __next__(self) -> Any:
        for made in self._results:
            if not made.worker:
                self._original = made.copy
            elif made.copy is not None and made.copy == self._original:
                continue
            self._hear(made)
            if not self._unwanted:
                self._receipt.position += 1
                return made.batch
            self._unwanted -= 1
        if missing := self._unwanted:
            position, self._unwanted = self._receipt.position, 0
            raise CheckpointError(
                f"the state is from after batch {position}, but the dataset now ends after "
                f"{position - missing}. Resume with the data as it was, or from the end of an epoch."
            )
        raise StopIteration


def only_seeds(init: Any) -> bool:
    """Whether a `worker_init_fn` is none, or the one by which Lightning or Transformers seeds the global generators."""
    function = getattr(init, "func", init)
    home = str(getattr(function, "__module__", "")).partition(".")[0]
    return init is None or (home in _FRAMEWORKS and getattr(function, "__name__", "") in _SEEDING_ONLY)


def _reach_of(identity: Identity) -> Any:
    """The user's objects. In a worker a class of the script pickles as a token, so its contents are listed too."""
    classes = [{name: value for name, value in vars(cls).items() if name != "_abc_impl"} for cls in received_classes()]
    return identity.dataset, identity.init, classes


def _state_of(identity: Identity) -> str:
    """A digest of the places where `worker_init_fn` can leave word of a shard. Unreadable ones differ from any."""
    try:
        packing = shipping.pack((_reach_of(identity), dict(os.environ), os.getcwd()), [])
    except ShippingError:
        return os.urandom(16).hex()
    return randomness.digest(repr((packing.shipment, [zlib.crc32(array.data) for array in packing.arrays])))
