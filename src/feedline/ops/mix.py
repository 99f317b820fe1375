"""`mix([a, b], weights)`: a seeded blend of several inputs, by arithmetic on positions if every input is indexed.

Element `k` of a part with weight `w` falls due at a random time between `k / w` and `(k + 1) / w`, and the blend is
in order of those times. So it keeps to the weights over any stretch, and its length doesn't depend on the seed.
"""

import bisect
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.ops.concat import IndexedConcat
from feedline.order.permutation import Positions
from feedline.order.seeds import generator
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item
from feedline.tasks.indexed import ENDLESS, IndexedNode, Joined, Length, Slice
from feedline.tasks.sequential import Chunks, Runner, SequentialNode

_BLOCK = 1024  # of time, in which the weights, adding up to 1, make as many elements due
_MOST_BLOCKS = 1024  # that are laid out together for a shuffle, which would otherwise lay out one for each element


@dataclass(frozen=True, eq=False)
class Mix(Operator):
    weights: tuple[float, ...]  # above 0, and adding up to 1
    until_first: bool  # it ends when one input does, and not when all have

    only_moves = True

    def cuts(self) -> bool:
        return self.until_first

    def series(self, inputs: Sequence[Node]) -> str:
        return "mix"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        lengths = [node.length for node in inputs if node.length is not None]
        if len(lengths) < len(inputs):  # then only reading the inputs shows where the mix ends
            schedule = Schedule(self.weights, [ENDLESS] * len(inputs), self.until_first, context.number)
            return SequentialMix(context.all_sequential(inputs), schedule, self.until_first, None)
        schedule = Schedule(self.weights, lengths, self.until_first, context.number)
        if nodes := seekable_nodes(inputs):
            return IndexedMix(nodes, schedule)
        return SequentialMix(context.all_sequential(inputs), schedule, self.until_first, schedule.length)


class Schedule:
    """Which part each element of the mix comes from. It is laid out a block of time at a time, each seeded alone."""

    def __init__(self, weights: Sequence[float], lengths: Sequence[float], until_first: bool, number: int) -> None:
        self.weights, self.lengths, self.number = weights, list(lengths), number
        self.end = (min if until_first else max)(length / weight for length, weight in zip(lengths, weights))

    def counts(self, time: float) -> list[int]:
        """How many elements of each part come before this time."""
        time = min(time, self.end)
        return [int(min(length, time * weight + 0.5)) for length, weight in zip(self.lengths, self.weights)]

    @property
    def length(self) -> int | float:
        return ENDLESS if self.end == ENDLESS else sum(self.counts(self.end))

    def block(self, block: int, seed: int) -> tuple[Positions, Positions]:
        """The part of each element in a block, and its position in that part."""
        spans = list(zip(self.counts(block * _BLOCK), self.counts((block + 1) * _BLOCK)))
        inner = np.concatenate([np.arange(start, stop, dtype=np.int64) for start, stop in spans])
        parts = np.repeat(np.arange(len(spans), dtype=np.int64), [stop - start for start, stop in spans])
        due = (inner + generator(seed, "mix", self.number, block).random(len(inner))) / np.take(self.weights, parts)
        order = np.argsort(due, kind="stable")
        return parts[order], inner[order]

    def block_of(self, position: int) -> int:
        latest = 1 + position // _BLOCK
        while sum(self.counts(latest * _BLOCK)) <= position:  # blocks thin out as parts run out
            latest *= 2
        return bisect.bisect_right(range(latest), position, key=lambda block: sum(self.counts(block * _BLOCK))) - 1


class IndexedMix(Joined):
    """Looks positions up in the schedule. It keeps the last block that it laid out, as neighbours come next."""

    def __init__(self, children: Sequence[IndexedNode], schedule: Schedule) -> None:
        super().__init__(children, schedule.length)
        self.schedule = schedule
        self._last: tuple[int, int, Positions, Positions] = (-1, 0, np.empty(0, np.int64), np.empty(0, np.int64))

    @property
    def is_long(self) -> bool:
        """Too long to be laid out whole, so that positions which lie far apart are slow to find."""
        return self.schedule.end > _MOST_BLOCKS * _BLOCK

    def in_blocks(self) -> IndexedNode:
        """What it takes of each part, one after another."""
        counts = self.schedule.counts(self.schedule.end)
        parts = [Slice(child, 0, count).in_blocks() for child, count in zip(self.children, counts)]
        return IndexedConcat(parts, self.length)

    def split(self, positions: Positions, seed: int) -> tuple[Positions, Positions]:
        parts, inner = np.empty_like(positions), np.empty_like(positions)
        if len(positions) and np.ptp(positions) > len(positions) + _BLOCK and not self.is_long:
            self._lay_out_all(seed)
        pending = np.arange(len(positions))
        while len(pending):
            start, block_parts, block_inner = self._block_at(int(positions[pending[0]]), seed)
            offsets = positions[pending] - start
            here = (offsets >= 0) & (offsets < len(block_parts))
            parts[pending[here]], inner[pending[here]] = block_parts[offsets[here]], block_inner[offsets[here]]
            pending = pending[~here]
        return parts, inner

    def _lay_out_all(self, seed: int) -> None:
        if self._last[0] != seed or len(self._last[2]) != self.length:
            parts, inner = zip(
                *(self.schedule.block(block, seed) for block in range(int(self.schedule.end // _BLOCK) + 1))
            )
            self._last = seed, 0, np.concatenate(parts), np.concatenate(inner)

    def _block_at(self, position: int, seed: int) -> tuple[int, Positions, Positions]:
        last = self._last
        if last[0] != seed or not last[1] <= position < last[1] + len(last[2]):
            block = self.schedule.block_of(position)
            last = self._last = seed, sum(self.schedule.counts(block * _BLOCK)), *self.schedule.block(block, seed)
        return last[1:]


class SequentialMix(SequentialNode):
    """Follows the schedule over parts that are read in order.

    A resume point is a block, and each part's items before it.
    """

    def __init__(
        self, children: Sequence[SequentialNode], schedule: Schedule, until_first: bool, length: Length
    ) -> None:
        self.inputs, self.schedule, self.until_first, self.length = children, schedule, until_first, length
        self.finite = (any if until_first else all)(child.finite for child in children)

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        at = log.find(self, seed, count)
        return at._replace(inner=[child.bookmark(log, seed, taken) for child, taken in zip(self.inputs, at.point[1:])])

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        first, *taken = at.point or (0, *(0 for _ in self.inputs))
        with contextlib.ExitStack() as stack:
            sources = [
                stack.enter_context(contextlib.closing(child.resume(runner, seed, at.child(number))))
                for number, child in enumerate(self.inputs)
            ]
            held = [deque[Item]() for _ in sources]
            ended: set[int] = set()
            for block in itertools.takewhile(lambda block: block * _BLOCK < self.schedule.end, itertools.count(first)):
                runner.resume_log.record(self, seed, sum(taken), block, *taken)
                ready: list[Item] = []
                for part in self.schedule.block(block, seed)[0].tolist():
                    while not held[part] and part not in ended:
                        if ready:
                            yield ready
                        ready = []
                        held[part] += yield from _next_items(sources[part])
                        if not held[part]:
                            ended.add(part)
                    if held[part]:
                        ready.append(held[part].popleft())
                        taken[part] += 1
                    elif self.until_first or len(ended) == len(sources):
                        yield ready
                        return
                yield ready


def _next_items(chunks: Chunks) -> Generator[Sequence[Item], None, Sequence[Item]]:
    """Waits, in the way of sequential nodes, for a chunk with something in it. Gives an empty one at the end."""
    for chunk in chunks:
        if chunk:
            return chunk
        yield []
    return []


def normalised(weights: Sequence[float], count: int) -> list[float]:
    """The user's weights for `count` pipelines, checked and scaled to add up to 1."""
    if len(weights) != count or not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
        raise ValueError(f"mix needs a weight of 0 or more for each of its {count} pipelines, not {weights}")
    return [float(weight / sum(weights)) for weight in weights]
