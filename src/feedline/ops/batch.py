"""`.batch(n)`: consecutive elements, joined in the worker that makes them.

Batch `i` is the positions from `i * n` on, so a task makes whole batches. After a filter a sequential node first counts
the elements off, and sends each batch's members with a task. The nodes are in `tasks/batching.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.ops.base import Context, Demand, Node, Operator, UserObject
from feedline.tasks import batching
from feedline.tasks.batching import Collation


@dataclass(frozen=True, eq=False)
class Batch(Operator):
    collation: Collation
    size: int
    drop_last: bool

    def takes(self) -> int:
        return self.size

    def demand(self, downstream: Demand) -> Demand:
        stacks = self.collation.function is None  # which copies, whereas the user's function may edit its samples
        unbatches = max(0, downstream.unbatches - 1)
        return Demand(self.size, read_only=stacks, unbatches=unbatches, stacked=stacks and self.size > 1)

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [("collate", self.collation.function)]

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node = batching.Batch(context.aligned(inputs[0]), self.label, self.collation, self.size, self.drop_last)
        node.is_unbatched = context.demand.unbatches > 0
        return node
