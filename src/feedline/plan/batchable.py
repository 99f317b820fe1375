"""Tells each table which of its rows a pipeline reads, so that it can name a null among them before the first batch.

A stretch of positions is followed down to the sources. Where rows are drawn at random, any of them counts as read.
"""

import numpy as np

from feedline.ops.split import SplitPart
from feedline.order.blocks import grouped
from feedline.tasks.batching import Batch
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined, Slice, Source

_PROBES = 256  # positions that show which parts of a concat, a mix or a repeat are reached
_FAR = 1 << 40  # stands for the end of an endless node


def check_batchable(node: IndexedNode, start: int = 0, stop: int = _FAR) -> None:
    """Raises if a row that the node needs for these positions is known not to fit a batch."""
    length = _FAR if node.length is None or node.length == ENDLESS else int(node.length)
    stop = min(stop, length)
    if start >= stop:
        return
    if isinstance(node, Source):
        if node.tabular:
            node.data.check_batchable(start, stop)
    elif isinstance(node, Slice):
        check_batchable(node.child, node.start + start, node.start + stop)
    elif isinstance(node, Batch):
        check_batchable(node.child, start * node.size, stop * node.size)
    elif isinstance(node, Joined) and stop < _FAR:
        numbers, inner = node.split(np.linspace(start, stop - 1, _PROBES).astype(np.int64), 0)
        for number, own in grouped(numbers):
            check_batchable(node.part(number, 0)[0], int(inner[own].min()), int(inner[own].max()) + 1)
    elif hasattr(node, "child") and (node.scatters or isinstance(node, SplitPart) or stop - start == length):
        check_batchable(node.child)
