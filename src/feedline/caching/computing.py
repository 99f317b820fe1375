"""The passes that a cache makes over the plan before it: to fill itself, or to compute a few elements again.

Each is an ordinary pass of the loader's engine, over a copy of that plan in which one more sequential node chooses the
elements and the seed. Its tasks record what they read, and its failures are handed back and not raised.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.caching.fingerprint import Fingerprinter
from feedline.caching.named_files import NamedFiles
from feedline.caching.reads import Reads, recorded
from feedline.caching.records import checksum
from feedline.caching.table import MissingRow
from feedline.data.copying import copy_value
from feedline.data.failures import Failed
from feedline.data.structure import child, child_path, fields
from feedline.errors import FeedlineError
from feedline.order.seeds import Drew
from feedline.plan.compiler import Plan
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.sequential import Chunks, Runner, SequentialNode
from feedline.tensors import is_tensor

RunPass = Callable[[Plan], Iterable[Any]]  # makes a pass on the loader's workers, with each skipped sample in its place
Choice = Callable[[SequentialNode, Runner], Chunks]  # some of a sequential node's items

MOST_SPOTS = 8  # elements that are computed again as a check

_SEED = 0  # of the elements that are stored, whatever the loader's seed is
_OTHER_SEED = 1
_TRIAL_SEEDS, _TRIAL_ELEMENTS = range(2, 8), 16
_RANDOM = (
    "the code before .cache() draws random numbers, so the cache would give one epoch's draws in every epoch. Move the "
    "random part after it, as in source.map(decode).cache().map(augment). If the draws are meant to stay fixed, make a "
    "generator from the sample, as in rng = numpy.random.default_rng(index)."
)
_UNREPEATABLE = (
    "the code before .cache() gave another {} when it was run again, so it probably draws random numbers, which the "
    "cache would repeat in every epoch. Move the random part after it, as in source.map(decode).cache().map(augment). "
    "Add a process id, a time or a count after it too. To keep the first results on purpose, cache on disk with a "
    "version: .cache(folder, version='1')."
)
_ROUNDING = 1e-3  # of an array's largest number

logger = logging.getLogger("feedline")


class RandomCacheError(FeedlineError, ValueError):
    """The code before a cache draws at random."""


class Upstream:
    """The plan before a cache, and the passes over it.

    Args:
        plan: What gives the cache's elements.
        run: Makes a pass on the loader's workers.
    """

    def __init__(self, plan: Plan, run: RunPass) -> None:
        self.plan, self._run = plan, run
        self.has_run = False
        self.reads = Reads()

    def elements(self, missing_rows: dict[int, MissingRow], has_version: bool) -> Iterator[Any]:
        """All of them, to be stored. One that failed is None, and goes into `missing_rows`. Raises if they draw.

        That a generator moved proves nothing, since a function may seed it from the sample, or draw only the delay of
        a retry. So from the first draw on, the elements are computed under two seeds, and must come out the same.
        Some draws can't be watched at all, so a few elements are computed again at the end.
        """
        bookmarks: dict[int, Bookmark] = {}
        length = int(self.plan.root.length or 0) if self.plan.seekable else MOST_SPOTS
        spots, kept = set(self.spots(length, min(length, MOST_SPOTS))), {}
        for row, element in enumerate(self._stable_elements(bookmarks)):
            if type(element) is Failed:
                missing_rows[row] = MissingRow(len(element.failures), bookmarks[row], element)
                element = None
            elif row in spots and (self.plan.seekable or not missing_rows):
                kept[row] = copy_value(element)
            yield element
        if (place := self._first_unlike(kept)) is not None:
            if not has_version:
                raise RandomCacheError(_UNREPEATABLE.format(place))
            logger.warning("%s comes out otherwise each time, and .cache() keeps the first for every epoch", place)

    def _first_unlike(self, kept: dict[int, Any]) -> str | None:
        """Words for a part of these elements that is different when it is computed again."""
        with contextlib.suppress(Exception):  # a failure now says nothing against them
            for row, element in zip(kept, self.some(list(kept)) if kept else ()):
                if type(element) is Failed:
                    if not self.plan.seekable:  # the rest may have shifted
                        break
                elif (path := _difference(kept[row], element)) is not None:
                    return f"`{path}` at position {row}"
        return None

    def _stable_elements(self, bookmarks: dict[int, Bookmark]) -> Iterator[Any]:
        done = 0
        try:
            for element in self._pass(functools.partial(_noting_failures, 0, bookmarks), watches_draws=True):
                yield element
                done += 1
            return
        except Drew:
            pass
        self._try_seeds(done)
        expected, found = self._checksums(functools.partial(_stretch, done, None, _OTHER_SEED)), []
        for element in self._pass(functools.partial(_noting_failures, done, bookmarks)):
            found.append(_checksum(element))
            yield element
        if not _agree(expected, found):
            raise RandomCacheError(_RANDOM)

    def _try_seeds(self, start: int) -> None:
        """On a few elements, so that a plain mistake is refused before the whole has been computed."""
        trials = (self._checksums(functools.partial(_stretch, start, _TRIAL_ELEMENTS, seed)) for seed in _TRIAL_SEEDS)
        if not all(itertools.starmap(_agree, itertools.pairwise(trials))):
            raise RandomCacheError(_RANDOM)

    def retry(self, missing_rows: dict[int, MissingRow]) -> dict[int, Any]:
        """What is computed now in the place of each. Some may be missing, if the data has become shorter."""
        if not self.plan.seekable:
            return dict(zip(missing_rows, self._pass(functools.partial(_at_bookmarks, list(missing_rows.values())))))
        found = dict(zip(missing_rows, self._pass(functools.partial(_at_rows, list(missing_rows), _SEED))))
        recovered = [row for row, element in found.items() if type(element) is not Failed]
        if recovered:
            expected = self._checksums(functools.partial(_at_rows, recovered, _OTHER_SEED))
            if not _agree(expected, [_checksum(found[row]) for row in recovered]):
                raise RandomCacheError(_RANDOM)
        return found

    def spots(self, length: int, count: int) -> list[int]:
        """Rows for `some`: if it can, from all over, at uneven intervals, which no period in the data can match."""
        if not self.plan.seekable:
            return list(range(count))
        edges = [length * part // max(1, count) for part in range(count + 1)]
        return [start + zlib.crc32(b"%d" % start) % (stop - start) for start, stop in itertools.pairwise(edges)]

    def some(self, rows: Sequence[int]) -> list[Any]:
        """The elements in these rows, which must be the first ones unless the plan can seek. Failures aren't raised."""
        if self.plan.seekable:
            return list(self._quiet_pass(functools.partial(_at_rows, rows, _SEED)))
        return list(self._quiet_pass(functools.partial(_stretch, 0, len(rows), _SEED)))

    def _checksums(self, choice: Choice) -> list[int | None]:
        return list(map(_checksum, self._quiet_pass(choice)))

    def _quiet_pass(self, choice: Choice) -> Iterator[Any]:
        for [element] in self._pass(functools.partial(_boxed, choice)):
            yield element

    def _pass(self, choice: Choice, watches_draws: bool = False) -> Iterable[Any]:
        self.has_run = True
        return self._run(recorded(_narrowed(self.plan, choice, watches_draws), self.reads))


def _difference(first: Any, second: Any, path: str = "element") -> str | None:
    """The way to a part that differs. Rounding doesn't count, as a GPU's sums seldom come out the same twice."""
    names = fields(first)
    if names is not None and names == fields(second):
        for name in names:
            found = _difference(child(first, name), child(second, name), child_path(path, first, name))
            if found is not None:
                return found
        return None
    digest = Fingerprinter(NamedFiles(), keeps_random_state=False).digest
    if digest(first) == digest(second):
        return None
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # they are no dense arrays of one shape
        one, other = (np.asarray(each.tolist() if is_tensor(each) else each) for each in (first, second))
        if one.dtype.kind in "fc" and one.shape == other.shape:
            largest = np.abs(one[np.isfinite(one)]).max(initial=0)
            if np.allclose(one, other, rtol=0, atol=_ROUNDING * largest, equal_nan=True):
                return None
    return path


def _checksum(element: object) -> int | None:
    return None if type(element) is Failed else checksum(element, [], may_pickle=True)


def _agree(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Up to a failure that only one has, as that may have shifted the rest."""
    for one, other in zip(first, second):
        if one != other:
            return one is None or other is None
    return len(first) == len(second)


def _narrowed(plan: Plan, choice: Choice, watches_draws: bool) -> Plan:
    """The same plan, whose passes give only the chosen items."""
    with_tables = plan.with_tables
    assert with_tables is not None
    return dataclasses.replace(
        plan,
        program=dataclasses.replace(plan.program, watches_draws=watches_draws),
        root=_Chosen(plan.root, choice),
        with_tables=lambda tables: _narrowed(with_tables(tables), choice, watches_draws),
    )


class _Chosen(SequentialNode):
    def __init__(self, root: SequentialNode, choice: Choice) -> None:
        self._root, self._choice = root, choice

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        return self._choice(self._root, runner)


def _stretch(start: int, count: int | None, seed: int, root: SequentialNode, runner: Runner) -> Chunks:
    """So many items from `start` on, or with None all the rest."""
    chunks = root.resume(runner, seed, root.bookmark(ResumeLog(), seed, start))
    return chunks if count is None else _first(count, chunks)


def _first(count: int, chunks: Chunks) -> Chunks:
    with contextlib.closing(chunks):
        while count > 0 and (chunk := next(chunks, None)) is not None:
            yield chunk[:count]
            count -= len(chunk)


def _noting_failures(start: int, bookmarks: dict[int, Bookmark], root: SequentialNode, runner: Runner) -> Chunks:
    """All from `start` on, with a bookmark for each failure, by which it can be tried again alone."""
    rows = itertools.count(start)
    with contextlib.closing(_stretch(start, None, _SEED, root, runner)) as chunks:
        for chunk in chunks:
            for (_, element), row in zip(chunk, rows):
                if type(element) is Failed:
                    bookmarks[row] = root.bookmark(runner.resume_log, _SEED, row)
            yield chunk


def _at_rows(rows: Sequence[int], seed: int, root: SequentialNode, runner: Runner) -> Chunks:
    assert isinstance(root, ParallelMap)
    return root.visit(runner, seed, rows)


def _at_bookmarks(missing_rows: Sequence[MissingRow], root: SequentialNode, runner: Runner) -> Chunks:
    for missing in missing_rows:
        yield from _first(1, root.resume(runner, _SEED, missing.bookmark))


def _boxed(choice: Choice, root: SequentialNode, runner: Runner) -> Chunks:
    """Inside a list, a failure is neither raised nor counted."""
    with contextlib.closing(choice(root, runner)) as chunks:
        for chunk in chunks:
            yield [(sample, [element]) for sample, element in chunk]
