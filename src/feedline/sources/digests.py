"""Tells files that have been rewritten from files that have only moved, by their sizes and a sample of their bytes.

A saved state holds a `Digest`. It says how it was sampled, and a resume samples in that way wherever the files now lie.
"""

import functools
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import xxhash

from feedline.pipeline.provenance import DataFiles
from feedline.sources.files import File, LocalFile, any_remote, each, is_url

_GROUPS = 16  # of files, each with a digest of its own, so that a small state can still say which files differ
_LISTED = 1024  # files that stand for a whole listing
_REMEMBERED = 16  # sets of files
_LOCAL_FILES, _LOCAL_PIECES, _LOCAL_BYTES = 50_000, 1024, 16 << 20  # budgets, for all files together
_REMOTE_FILES, _REMOTE_PIECES, _REMOTE_BYTES = 32, 8, 1 << 20

logger = logging.getLogger("feedline")


class Sampling(NamedTuple):
    files: int  # at most so many are read, evenly spread
    pieces: int  # of each, from its first byte to its last. A single piece is read without asking for a range.
    piece_bytes: int


class Digest(NamedTuple):
    sampling: Sampling
    contents: list[str] | None  # for each group of files; None if they could no longer be read
    places: str  # of their paths
    versions: str  # of their sizes, and their times of modification or ETags

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "sampling": list(self.sampling), "contents": self.contents and list(self.contents)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        sampling, contents = Sampling(*value["sampling"]), value["contents"]
        if not all(type(number) is int and number > 0 for number in sampling):
            raise ValueError(sampling)
        if contents is not None:
            contents = list(map(str, contents))
        return cls(sampling, contents, str(value["places"]), str(value["versions"]))


class FileSet:
    """The files of one plan. Nothing is read until a state is saved or loaded, and then only once."""

    def __init__(self, found: DataFiles) -> None:
        self._found = found

    def to_json(self) -> dict[str, Any]:
        return self.digest.to_json()

    def change_since(self, saved: Digest) -> str | None:
        """Words for how these files differ from those of the digest, if they do."""
        files = self._files
        if saved.contents is None:
            if self._versions() == saved.versions:
                return None
            return "its files could not be read when it was saved, and their sizes or times have changed since"
        contents = self._contents(saved.sampling)
        if len(contents) != len(saved.contents):
            return "it is of another number of files"
        for group, before, now in zip(self._groups(), saved.contents, contents):
            if before != now:
                return f"{_name(files[group.start : group.stop])} is not as it was when the state was saved"
        if self._is_thin(saved.sampling) and self._places() == saved.places and self._versions() != saved.versions:
            return f"{_name(files)} has been written to since the state was saved"
        return None

    @functools.cached_property
    def _listed(self) -> list[tuple[str, int]]:
        listings = self._found.listings
        return [listing[row] for listing in listings for row in _evenly(len(listing), _LISTED)]

    @functools.cached_property
    def _files(self) -> list[File]:
        local = [path for path, _ in self._listed if not is_url(path) and os.path.isfile(path)]
        return [*self._found.indexed, *self._found.streamed, *map(LocalFile.at, local)]

    @functools.cached_property
    def digest(self) -> Digest:
        sampling, contents = self._sampling(), None
        try:
            contents = _remembered.get(self._memo_key(sampling)) or self._contents(sampling)
        except Exception as error:  # the state is still worth having, as the files may only have been moved
            logger.warning("this state knows its files only by size and time, as they can't be read: %r", error)
        return Digest(sampling, contents, self._places(), self._versions())

    def _places(self) -> str:
        return _hash(file.path for file in self._files)

    def _versions(self) -> str:
        return _hash((file.size, file.version) for file in self._files)

    def _sampling(self) -> Sampling:
        files = self._files
        most_files, all_pieces, all_bytes = _LOCAL_FILES, _LOCAL_PIECES, _LOCAL_BYTES
        if any_remote(files):
            most_files, all_pieces, all_bytes = _REMOTE_FILES, _REMOTE_PIECES, _REMOTE_BYTES
        count = max(1, min(len(files), most_files))
        pieces = max(3, all_pieces // count)
        if any(file.size is None or file.path.startswith(("http://", "https://")) for file in self._found.streamed):
            pieces = 1  # the server may answer each request for a range with the whole file
        return Sampling(count, pieces, max(1024, all_bytes // (count * pieces)))

    def _is_thin(self, sampling: Sampling) -> bool:
        """Whether the sample passes over whole files, or over their ends."""
        if len(self._files) > sampling.files:
            return True
        sizes = [file.size for file in self._files]
        return sampling.pieces == 1 and any(size is None or size > sampling.piece_bytes for size in sizes)

    def _groups(self) -> list[range]:
        count = len(self._files)
        groups = max(1, min(count, _GROUPS))
        edges = [count * group // groups for group in range(groups + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _memo_key(self, sampling: Sampling) -> str:
        return _hash([sampling, self._places(), self._versions(), *self._listed])

    def _contents(self, sampling: Sampling) -> list[str]:
        files = self._files
        chosen = _evenly(len(files), sampling.files)
        digests = each(lambda number: _sample(files[number], sampling), chosen, any_remote(files))
        samples = dict(zip(chosen, digests))
        names = _hash((os.path.basename(path), label) for path, label in self._listed)
        contents = [
            _hash([names, *((files[number].size, samples.get(number)) for number in group)]) for group in self._groups()
        ]
        if all(file.version is not None for file in files):
            if len(_remembered) >= _REMEMBERED:
                _remembered.clear()
            _remembered[self._memo_key(sampling)] = contents
        return contents


_remembered: dict[str, list[str]] = {}  # so that each epoch doesn't read the same bytes again


def _sample(file: File, sampling: Sampling) -> int:
    _, pieces, piece_bytes = sampling
    if pieces == 1 or not file.size:
        return xxhash.xxh3_64_intdigest(_head(file, piece_bytes))
    if file.size <= pieces * piece_bytes:
        starts, sizes = [0], [file.size]
    else:
        starts, sizes = _evenly(file.size - piece_bytes + 1, pieces), [piece_bytes] * pieces
    return xxhash.xxh3_64_intdigest(b"".join(file.read(starts, sizes)))


def _head(file: File, size: int) -> bytes:
    head = b""
    with file.open(reading_ahead=False) as opened:
        while len(head) < size and (piece := opened.read(size - len(head))):
            head += piece
    file.check_unchanged()
    return head


def _evenly(count: int, most: int) -> list[int]:
    """At most `most` of the numbers below `count`, from the first to the last."""
    if count <= most:
        return list(range(count))
    return [(count - 1) * step // max(1, most - 1) for step in range(most)]


def _hash(values: Iterable[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(list(values)).encode())[:12]


def _name(files: Sequence[File]) -> str:
    if not files:
        return "the list of files"
    if len(files) == 1:
        return files[0].name
    return f"one of the {len(files):,} files from {files[0].name} to {files[-1].name}"
