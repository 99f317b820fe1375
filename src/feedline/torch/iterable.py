"""Reads an `IterableDataset`: each worker iterates over its own copy and makes its own batches, as in torch.

If nothing has told the copies apart by their first item, they would all give the same, so only worker 0 goes on.
A `worker_init_fn` may have told them apart in any way, so after one the copies are compared in the user's process.
"""

import hashlib
import itertools
import operator
import os
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ShippingError
from feedline.pipeline.structure import own, steady
from feedline.torch.collation import join
from feedline.torch.worker import Identity
from feedline.transport import shipping
from feedline.transport.pickling import received_classes
from feedline.workers.generators import Generators, States, restore

_SEEDING_ONLY = {"pl_worker_init_function", "seed_worker"}
_FRAMEWORKS = {"lightning", "lightning_fabric", "transformers"}


class Made(NamedTuple):
    batch: Any
    worker: int
    copy: bytes | None  # equal for two workers if `worker_init_fn` has left them with equal datasets


class Reader:
    """`size` is None for no batching."""

    def __init__(
        self, identity: Identity, function: Callable[[Any], Any] | None, size: int | None, drop_last: bool
    ) -> None:
        self.identity, self.function, self.size, self.drop_last = identity, function, size, drop_last
        self._generators: shipping.NamedGenerators | None = None
        self._copy: bytes | None = None

    def open(self, worker: int, epoch: int, key: int) -> Iterator[Made]:
        """Workers often shuffle alike and then take their own part, so their generators must stay as torch has them."""
        fresh = self._generators is None or not self.identity.workers
        if self._generators is None:
            self._generators = shipping.survey(_reach_of(self.identity))
        return self._read(worker, epoch, fresh, Generators(self._generators).save())

    def _read(self, worker: int, epoch: int, fresh: bool, states: States) -> Iterator[Made]:
        restore(states)
        if fresh:
            self._set_up(worker, epoch)
        for batch in self._batches(self._items(worker)):
            yield Made(batch, worker, None if self.identity.asked else self._copy)

    def _set_up(self, worker: int, epoch: int) -> None:
        identity = self.identity
        if epoch:  # each pass starts from the same copy, and `self.rng` would repeat itself
            Generators([(_digest(pickle.dumps(found)).hex(), found) for _, found in self._generators or ()]).reseed(
                epoch
            )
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
            samples = list(steady(itertools.islice(items, self.size)) if self.size > 1 else itertools.islice(items, 1))
            if len(samples) >= (self.size if self.drop_last else 1):
                batch = join(self.function, iter(samples), range(start, start + len(samples)), np.empty)
                yield batch if self.function is None else own(batch)
            if len(samples) < self.size:
                return


def without_duplicates(results: Iterator[Made]) -> Iterator[Any]:
    """The batches, but for those of workers whose dataset is the same as worker 0's."""
    original = None

    def is_new(made: Made) -> bool:
        nonlocal original
        if not made.worker:
            original = made.copy
        return not made.worker or made.copy is None or made.copy != original

    return map(operator.itemgetter(0), filter(is_new, results))  # not a generator, which Ctrl-C would end


def only_seeds(init: Any) -> bool:
    """Whether a `worker_init_fn` is none, or the one by which Lightning or Transformers seeds the global generators."""
    function = getattr(init, "func", init)
    home = str(getattr(function, "__module__", "")).partition(".")[0]
    return init is None or (home in _FRAMEWORKS and getattr(function, "__name__", "") in _SEEDING_ONLY)


def _reach_of(identity: Identity) -> Any:
    """The user's objects. In a worker a class of the script pickles as a token, so its contents are listed too."""
    classes = [{name: value for name, value in vars(cls).items() if name != "_abc_impl"} for cls in received_classes()]
    return identity.dataset, identity.init, classes


def _state_of(identity: Identity) -> bytes:
    """A digest of the places where `worker_init_fn` can leave word of a shard. Unreadable ones differ from any."""
    try:
        packing = shipping.pack((_reach_of(identity), dict(os.environ), os.getcwd()), [])
    except ShippingError:
        return os.urandom(16)
    return _digest(repr((packing.shipment, [zlib.crc32(array.data) for array in packing.arrays])).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
