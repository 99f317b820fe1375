"""Keeps each rank to a stretch of blocks when a job goes on with another number of ranks.

A shuffle of blocks is arranged for the job that began the epoch: every `world`th position lies in one stretch. Another
number of ranks, taking turns, would each touch all the stretches. So what is left of those is laid end to end, and cut
into a stretch for each new rank. That is done within each lap, which is thus finished before the next begins.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.ops.repeat import IndexedRepeat
from feedline.ops.shuffle import IndexedShuffle
from feedline.order.dealing import into_stretches, out_of_stretches
from feedline.order.permutation import Positions
from feedline.tasks.indexed import ENDLESS, IndexedNode, Moved, nodes_in


class Job(NamedTuple):
    """`world` ranks took turns from the position `start` on."""

    start: int
    world: int


def redealt(node: IndexedNode, jobs: Sequence[Job]) -> IndexedNode:
    """The node's elements, arranged for the last of these jobs. Those before its start are no longer to be read."""
    if len(jobs) < 2:
        return node
    shuffles = [each for each in nodes_in(node) if isinstance(each, IndexedShuffle) and each.windows]
    if not shuffles:
        return node
    period = _period(node, max(int(each.length or 0) for each in shuffles))
    for earlier, job in itertools.pairwise(jobs):
        node = Redealt(node, earlier.world, job, period)
    return node


def _period(node: IndexedNode, shuffled: int) -> int:
    """Whole laps, of about as many positions as the longest shuffle has."""
    copies = getattr(node, "copies", 1)  # of one rank's pipeline, if the node is made of those
    repeat = next((each for each in nodes_in(node) if isinstance(each, IndexedRepeat)), None)
    if repeat is None:
        return max(1, shuffled if node.length == ENDLESS else int(node.length or 0))
    lap = int(repeat.children[0].length or 1) * copies
    return lap * max(1, round(shuffled / lap))


class Redealt(Moved):
    """From one stretch for each of `before` ranks, to one for each rank of the `job`."""

    def __init__(self, child: IndexedNode, before: int, job: Job, period: int) -> None:
        super().__init__(child, child.length)
        self.before, self.job, self.period = before, job, period

    def move(self, positions: Positions, seed: int) -> Positions:
        lap_starts = positions - positions % self.period
        starts, stops = np.maximum(lap_starts, self.job.start), lap_starts + self.period
        if isinstance(self.length, int):
            stops = np.minimum(stops, self.length)
        places = into_stretches(positions - starts, stops - starts, self.job.world)
        moved: Positions = starts + out_of_stretches(places, stops - starts, self.before)
        return moved
