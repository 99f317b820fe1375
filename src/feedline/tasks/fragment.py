"""A fragment: a tree of indexed nodes that runs as one task, with no message between its nodes.

Running a task has two steps. `lay_out` asks the tree for the task's positions, which does all the index arithmetic and
none of the work. `computation.py` then pulls the elements through. To find out where a dead worker was, the user's
process takes the first step alone.
"""

import functools
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.data.memory import Allocate
from feedline.order.ranks import WHOLE, ShardSpec
from feedline.tasks.batching import Batch
from feedline.tasks.context import Name, TaskContext
from feedline.tasks.indexed import IndexedNode
from feedline.tasks.task import Compute


class Layout(NamedTuple):
    """One task, or several that are fetched together, laid out and yet to run."""

    starts: Sequence[int]  # the first position of each task
    elements: Iterable[Any]  # iterating over it does the work
    samples: Sequence[Name]  # the name of the sample at each position
    starters: list[tuple[int, Callable[[], None]]]  # as in `TaskContext`


@dataclass
class Fragment:
    """The tree, and how its positions are cut into tasks."""

    node: IndexedNode
    size: int  # positions in a task
    named: bool  # its results say which samples they are, for a later fragment to name in errors
    regrouped: bool  # its results are taken apart again, so small arrays may travel stacked
    shard_spec: ShardSpec = WHOLE  # so that ranks with one seed draw differently

    def lay_out(
        self, task: Compute, progress: MutableSequence[int] | None, allocate: Allocate
    ) -> tuple[list[Layout], TaskContext]:
        """The layouts of the tasks that `task` stands for, in order, and the context that they share."""
        node, starts = self.node, task.merged or (task.start,)
        context = TaskContext(progress, allocate, task.items, task.start * node.grain)
        context.output, context.skipped_calls = node, task.skipped_calls
        if task.merged and self.fetches_together:
            return [Layout(starts, *node.fetch(np.array(starts, np.int64), task.seed, context), [])], context
        layouts = []
        for start, stop in zip(starts, [*(start + self.size for start in starts[:-1]), task.stop]):
            fetched = node.fetch(np.arange(start, stop, dtype=np.int64), task.seed, context)
            layouts.append(Layout((start,), *fetched, context.starters))
            context.starters = []  # they hold the context, and a cycle would keep its buffers from being used again
        return layouts, context

    def can_merge(self, task: Compute, following: Compute) -> bool:
        """Whether one merged task can stand for both. It tells where each starts, so all but its last must be full."""
        if self.node.in_turn or (task.items and task.stop != following.start):
            return False
        if self.fetches_together:
            return task.stop - task.start == 1 == following.stop - following.start
        return task.stop - task.start == self.size

    @functools.cached_property
    def fetches_together(self) -> bool:
        """Whether merged tasks, of one position each, share one layout. Overlapping calls begin a task at a time."""
        node = self.node
        return node.separable and not node.leads and (self.size == 1 or (node.aligned and not node.single))

    @functools.cached_property
    def name(self) -> str:
        """Its named nodes, from the source up."""
        names = []
        node: IndexedNode | None = self.node
        while node is not None:
            names.append(getattr(node, "name", ""))
            node = getattr(node, "child", None) or getattr(node, "children", [None])[0]
        return ".".join(filter(None, reversed(names)))

    @property
    def makes_copies(self) -> bool:
        """Whether its elements are new arrays, which share nothing with the user's objects."""
        return isinstance(self.node, Batch) and self.node.collation.function is None

    def copies_at_once(self, task: Compute) -> bool:
        """Whether each element must be copied as it is made, because the user's code goes on to make another."""
        is_one = self.node.aligned and task.stop - task.start == 1 and not task.merged
        return not (is_one or self.node.stable or self.makes_copies)
