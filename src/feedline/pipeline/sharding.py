"""One rank's part of the elements, and what is left of an epoch that another number of ranks began."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.pipeline.blocks import Blocks
from feedline.pipeline.bookmarks import Bookmark, Trail
from feedline.pipeline.failures import Flawed
from feedline.pipeline.flows import Chunks, Filtered, Flow, Runner
from feedline.pipeline.permutation import Positions
from feedline.pipeline.ranks import Deal
from feedline.pipeline.run import Item
from feedline.pipeline.steps import ENDLESS, Joined, Length, Moved, Step

_UNSKIPPABLE = (
    "a failure before .shard() can't be skipped if the number of elements depends on the data, as the ranks might "
    "then disagree. Shard first, or catch the error in your function."
)


class Rest(NamedTuple):
    """`world` ranks began the epoch and took `done` elements each. Later jobs took `offset` more between them."""

    world: int
    done: int
    offset: int = 0


def share_of(length: Length, deal: Deal, even: bool) -> Length:
    if not isinstance(length, int):
        return length
    left = max(0, length - deal.offset)
    return left // deal.world if even else len(range(deal.rank, left, deal.world))


class Shard(Moved):
    def __init__(self, child: Step, deal: Deal, even: bool) -> None:
        super().__init__(child, share_of(child.length, deal, even))
        self.deal = deal
        if child.blocks and isinstance(self.length, int) and self.length:
            edges = -((deal.position(0) - child.blocks.edges) // deal.world)
            self.blocks = Blocks(edges, child.blocks.window).sliced(0, self.length)

    def move(self, positions: Positions, key: int) -> Positions:
        return positions * self.deal.world + self.deal.position(0)


class Dealt(Filtered):
    """The same for elements that can only be read in order: each rank reads them all.

    It is `fragile` behind a filter or the like, where a failure on one rank would shift what that rank takes.
    """

    def __init__(self, child: Flow, deal: Deal, even: bool, fragile: bool) -> None:
        super().__init__(child, share_of(child.length, deal, even))
        self.deal, self.even, self.fragile = deal, even, fragile and deal.world > 1

    def bookmark(self, trail: Trail, key: int, count: int) -> Bookmark:
        start = max(0, count - 1)  # the round after it may not exist
        return self.over_child(trail, key, Bookmark(start, count - start), start * self.deal.world)

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        rank, world, _ = self.deal
        held: list[Item] = []  # a round that may never be completed
        for chunk in chunks:
            flawed = [type(value) is Flawed for _, value in chunk] if self.fragile else []
            sound = flawed.index(True) if True in flawed else len(chunk)
            held += chunk[:sound]
            whole = len(held) - len(held) % world
            yield held[rank:whole:world]
            del held[:whole]
            if sound < len(chunk):
                raise chunk[sound][1].failures[0].surrender(_UNSKIPPABLE)
        if not self.even:
            yield held[rank:][:1]


class Gathered(Joined):
    """What each rank had yet to take, one element of each in turn."""

    def __init__(self, ranks: Sequence[Step], done: int) -> None:
        left = np.maximum(np.array([rank.length for rank in ranks]) - done, 0)
        endless = ranks[0].length == ENDLESS
        super().__init__(ranks, ENDLESS if endless else int(left.sum()))
        self.done, self.whole_rounds = done, 1 << 62 if endless else int(left.min())
        later = np.arange(self.whole_rounds, self.whole_rounds if endless else left.max())
        self.late_rounds, self.late_ranks = np.nonzero(later[:, None] < left)  # some ranks have run out by then

    def split(self, positions: Positions, key: int) -> tuple[Positions, Positions]:
        rounds, ranks = np.divmod(positions, len(self.children))
        if (late := rounds >= self.whole_rounds).any():
            places = positions[late] - self.whole_rounds * len(self.children)
            rounds[late], ranks[late] = self.whole_rounds + self.late_rounds[places], self.late_ranks[places]
        return ranks, rounds + self.done
