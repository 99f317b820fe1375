"""`source(obj, order=fn)`: data that is read at the keys which the user's function gives.

The function runs in one worker, as a stream of keys. Those are then sent out with the tasks that read them.
"""

import functools
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from feedline.ops.base import Context, Opened, UserObject
from feedline.ops.source import IndexedSource
from feedline.ops.stream import Interleave
from feedline.order.seeds import generator
from feedline.tasks.batching import Collation, Lookup
from feedline.tasks.indexed import Given, Source
from feedline.tasks.program import Stream
from feedline.tasks.sequential import SequentialNode
from feedline.tasks.stages import Function

_KEYS_PER_READ = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class OrderedSource(IndexedSource):
    """It has no index, since only running the function tells which key comes at a position.

    Args:
        order: A function of the epoch and a NumPy generator, which gives keys, or lists of keys.
        collation: Joins the samples of each list into a batch.
    """

    order: Function
    collation: Collation = field(default_factory=Collation)

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [("order", self.order), ("collate_fn", self.collation.function)]

    def may_be_endless(self) -> bool:
        return True

    def open(self, context: Context) -> Opened:
        data = self.current()
        opener = functools.partial(_open_order, self.order)
        stream = Stream(
            f"the order of {self.label}", opener, repeatable=True, gives_keys=True, regrouped=context.group > 1
        )
        keys = Interleave(context.first_stream, stream, max(context.group, _KEYS_PER_READ), None)
        source = Source(context.name, data, None)
        lengths = [len(data) if isinstance(data, Sized) else None, stream.shard_count, None]
        return Opened(looked_up(keys, source, self.collation, context), source, lengths)


def looked_up(keys: SequentialNode, source: Source, collation: Collation, context: Context) -> Lookup:
    """The indexed node that reads a source at some keys. A shard calls this too, with its rank's keys.

    Args:
        keys: The sequential node that gives them.
        source: Holds the data.
        collation: As for `OrderedSource`.
        context: Of the operator that is being lowered.
    """
    node = Lookup(Given(keys), source, collation)
    node.is_unbatched = context.demand.unbatches > 0
    return node


def _open_order(order: Function, shard: int, epoch: int, seed: int) -> Iterator[Any]:
    yield from order(epoch, generator(seed, "order"))
