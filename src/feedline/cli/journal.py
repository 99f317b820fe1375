"""What the first pass of `check` saw, kept in a file so that memory doesn't grow with the data.

It is read back twice: for the samples that are unlike most, which can be told only once all have been seen; and to
compare each with what the second pass gives.
"""

import contextlib
import functools
import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from feedline.cli.findings import Difference, Finding, finding_of
from feedline.cli.looks import Layout, Look
from feedline.cli.norms import Norms
from feedline.data.structure import leaves
from feedline.engine import Observation, Observed

_CHUNK = 4096  # samples and elements that are written together


class Entry(NamedTuple):
    """Of one element of the output. What is wrong with a batch counts only if none of its samples explains it."""

    observations: list[Observation[Look]]
    failed: list[tuple[str, Any]]  # stages and samples
    unjoined: list[Finding]  # errors of collation

    @classmethod
    def of(cls, observed: Observed[Look]) -> "Entry":
        observations, failures = observed
        return cls(
            observations,
            [(failure.stage, failure.sample) for failure in failures if failure.skippable],
            [finding_of(failure) for failure in failures if not failure.skippable],
        )

    @property
    def samples(self) -> int:
        count = sum(len(seen.notes) for seen in self.observations if seen.of_samples)
        return count + sum(type(sample) is not list for _, sample in self.failed)

    @property
    def looks(self) -> list[Look]:
        return [look for seen in self.observations for look in seen.notes]

    def nonfinite(self) -> Iterator[Finding]:
        explained = False
        for seen in self.observations:
            for look in seen.notes if seen.of_samples or not explained else ():
                for path, what in look.nonfinite:
                    yield Finding("nonfinite", seen.stage, f"`{path}` has {what}", look.sample)
                    explained = True
            explained |= any(isinstance(pad, float | np.floating) and not np.isfinite(pad) for pad in leaves(seen.pad))


class Journal:
    def __init__(self, file: IO[bytes], is_stream: bool) -> None:
        self._file, self._is_stream = file, is_stream
        self._norms: defaultdict[int, Norms] = defaultdict(Norms)
        self._oddities = functools.lru_cache(1024)(lambda place, *key: [*self._norms[place].oddities(*key)])
        self._unwritten: list[Entry] = []
        self._size = 0
        self._last: Any = None  # the name of the latest sample

    def add(self, entry: Entry) -> None:
        self._unwritten.append(entry)
        self._size += entry.samples + 1
        self._last = next((look.sample for look in reversed(entry.looks)), self._last)
        if self._size >= _CHUNK:
            self._write()

    def _write(self) -> None:
        entries, self._unwritten, self._size = self._unwritten, [], 0
        layouts = Counter((s.place, look.layout) for entry in entries for s in entry.observations for look in s.notes)
        for (place, layout), count in layouts.items():
            self._norms[place].add(layout, count)
        # With this summary, a chunk in which nothing is odd need not be unpickled.
        summary = list(layouts), any(entry.unjoined for entry in entries)
        self._file.write(pickle.dumps((*summary, pickle.dumps(entries))))

    def _chunks(self) -> Iterator[tuple[list[tuple[int, Layout]], bool, bytes]]:
        self._file.seek(0)
        with contextlib.suppress(EOFError):
            while True:
                yield pickle.load(self._file)

    def odd_ones(self) -> Iterator[Finding]:
        """After the last entry, as only then is it known what is usual."""
        self._write()
        for norms in self._norms.values():
            norms.settle()
        for layouts, unjoined, entries in self._chunks():
            if unjoined or any(self._oddities(place, layout, False) for place, layout in layouts):
                yield from itertools.chain.from_iterable(map(self._odd_in, pickle.loads(entries)))

    def _odd_in(self, entry: Entry) -> list[Finding]:
        found: list[Finding] = []
        for seen in entry.observations:
            for look in seen.notes if seen.of_samples or not found else ():
                may_be_last = self._is_stream or look.sample == self._last  # each shard has a last one
                oddities = self._oddities(seen.place, look.layout, may_be_last)
                found += (Finding(kind, seen.stage, cause, look.sample, own) for kind, cause, own in oddities)
        return found or entry.unjoined

    def first_difference(self, again: Iterable[Entry]) -> Difference | None:
        before = (entry for _, _, entries in self._chunks() for entry in pickle.loads(entries))
        pairs = itertools.zip_longest(before, again, fillvalue=Entry([], [], []))
        return next(filter(None, itertools.starmap(_difference, pairs)), None)


def _difference(first: Entry, second: Entry) -> Difference | None:
    for one, other in itertools.zip_longest(first.looks, second.looks):
        if one is None or other is None or one.sample != other.sample:
            moved = Difference((one or other).sample, "the samples, or their order, changed")
            return _failed_once(first, second) or moved
        if one != other:
            leaves = itertools.zip_longest(zip(one.layout, one.digests), zip(other.layout, other.digests))
            return Difference(one.sample, next((f"`{(a or b)[0].path}` changed" for a, b in leaves if a != b), ""))
    return _failed_once(first, second)


def _failed_once(first: Entry, second: Entry) -> Difference | None:
    for stage, sample in first.failed + second.failed if first.failed != second.failed else ():
        if (stage, sample) not in first.failed or (stage, sample) not in second.failed:
            return Difference(sample, f"{stage} failed in only one of the passes")
    return None
