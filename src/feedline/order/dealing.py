"""Arithmetic between two ways of dealing positions out to ranks: one each in turn, or one stretch each.

`.shard()` always deals in turn. For a rank to get a stretch of the data all the same, the order before it is arranged
so that every `world`th position belongs to one stretch. The first stretches are longer by one, if they can't be equal.
"""

import numpy as np

from feedline.order.permutation import Positions


def stretch_starts(ranks: Positions, length: Positions | int, world: int) -> Positions:
    """Where each of these ranks' stretches begins."""
    starts: Positions = ranks * (length // world) + np.minimum(ranks, length % world)
    return starts


def into_stretches(positions: Positions, length: Positions | int, world: int) -> Positions:
    """For the `i`th position that a rank is dealt in turn, the `i`th of its stretch."""
    turns, ranks = np.divmod(positions, world)
    moved: Positions = stretch_starts(ranks, length, world) + turns
    return moved


def out_of_stretches(positions: Positions, length: Positions | int, world: int) -> Positions:
    """The inverse of `into_stretches`."""
    short, longer = length // world, length % world
    among_longer = positions < longer * (short + 1)
    ranks = np.where(among_longer, positions // (short + 1), (positions - longer) // np.maximum(short, 1))
    moved: Positions = (positions - stretch_starts(ranks, length, world)) * world + ranks
    return moved
