"""Tells whether a file that another plan has filled holds this one's elements, by computing a few of them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.caching.disk import DiskCache
from feedline.caching.portrait import spread
from feedline.caching.records import Writer
from feedline.errors import DataError
from feedline.pipeline.bookmarks import Bookmark
from feedline.pipeline.compiler import Plan
from feedline.pipeline.failures import NOTHING, Flawed
from feedline.pipeline.flows import Chunks, Flow, Runner
from feedline.pipeline.lanes import Lane
from feedline.pipeline.ordering import Take

Elements = Callable[[Plan], Iterable[Any]]
Spot = tuple[int | None, int]  # an element's position, if that is known, and the checksum of its record

_SPOTS = 64
_END = -1  # in place of a checksum, at the position after the last

logger = logging.getLogger("feedline")


def file_that_fits(paths: list[Path], plan: Plan, elements: Elements) -> tuple[Path | None, bool]:
    """The file, if there is one, and whether it could be checked."""

    def compute(classes: tuple[type, ...]) -> list[Spot]:
        spots = [(position, _checksum(element, classes)) for position, element in _sound_spots(plan, elements)]
        return spots if any(checksum != _END for _, checksum in spots) else []

    computed = functools.cache(compute)
    for path in paths:
        try:
            cache = DiskCache(path)
        except DataError:  # it is damaged, or holds the classes of another program
            continue
        classes = tuple(cache.classes)
        spots = computed(classes)
        if spots and _holds(cache, spots):
            return path, True
        # A name with no portrait says nothing against the file, and nor do elements that differ each time.
        if len(paths) == 1 and (not spots or ("-" not in path.name and compute(classes) != spots)):
            logger.warning(
                "using the cache %s unchecked, as the code before .cache() fails or gives other results each time. "
                "If it was filled from other data, name another folder or version.",
                path,
            )
            return path, False
    return None, False


def _holds(cache: DiskCache, spots: list[Spot]) -> bool:
    stored = np.append(cache.checksums, _END)
    return all(checksum in (stored if place is None else stored[place : place + 1]) for place, checksum in spots)


def _checksum(element: Any, classes: tuple[type, ...]) -> int:
    if element is NOTHING:
        return _END
    writer, checksum = Writer(may_pickle=False), 0
    writer.classes += classes
    for piece in writer.pieces(element):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _sound_spots(plan: Plan, elements: Elements) -> Iterator[tuple[int | None, Any]]:
    with contextlib.suppress(Exception):  # the data may be gone, now that there is a cache of it
        yield from (spot for spot in elements(_spot_plan(plan)) if type(spot[1]) is not Flawed)


def _spot_plan(plan: Plan) -> Plan:
    with_tables = plan.with_tables
    assert with_tables is not None
    return dataclasses.replace(plan, flow=_Spots(plan), with_tables=lambda tables: _spot_plan(with_tables(tables)))


class _Spots(Flow):
    """Some of a plan's elements, each in a pair with its position. Inside a pair, a failure is not raised."""

    def __init__(self, plan: Plan) -> None:
        self.flow, self.seekable = plan.flow, plan.seekable

    def chunks(self, runner: Runner, key: int, at: Bookmark) -> Chunks:
        flow = self.flow
        if not self.seekable:
            positions = iter(range(_SPOTS))
            yield from _paired(positions, Take(flow, _SPOTS, None).chunks(runner, key, at))
            yield [(None, (end, NOTHING)) for end in itertools.islice(positions, 1)]
        # Behind a filter these have no position, but they tell apart two sources that begin alike.
        if isinstance(flow, Lane) and flow.step.given is None and isinstance(flow.positions, int):
            places = spread(flow.positions, _SPOTS)
            yield from _paired(places if self.seekable else (), flow.visit(runner, key, places))


def _paired(positions: Iterable[int], chunks: Chunks) -> Chunks:
    left = iter(positions)
    with contextlib.closing(chunks):
        for chunk in chunks:
            yield [(sample, (next(left, None), element)) for sample, element in chunk]
