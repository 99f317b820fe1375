"""Tells files that have been rewritten from files that have only moved, by their sizes and a sample of their bytes.

A saved state holds a `Digest`. It says how it was sampled, and a resume samples in that way wherever the files now lie.
"""

import functools
import itertools
import logging
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import xxhash

from feedline.data.structure import leaves
from feedline.sources.arrays import Arrays
from feedline.sources.files import File, LocalFile, RemoteFile, any_remote, each, is_url, without_secrets
from feedline.sources.rows import FileTable
from feedline.tasks.provenance import DataFiles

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
    in_place: Sequence[str] = ()  # of the local files that are read only in part: of their inodes, and of their times

    def to_json(self) -> dict[str, Any]:
        lists = {name: list(value) for name, value in self._asdict().items() if isinstance(value, (list, tuple))}
        return {**self._asdict(), **lists}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        sampling, contents = Sampling(*value["sampling"]), value["contents"]
        if not all(type(number) is int and number > 0 for number in sampling):
            raise ValueError(sampling)
        if contents is not None:
            contents = list(map(str, contents))
        return cls(sampling, contents, str(value["places"]), str(value["versions"]), list(value.get("in_place", ())))


class FileSet:
    """The files of one plan. Nothing is read until a state is saved or loaded, and then only once."""

    def __init__(self, found: DataFiles, sources: Sequence[Any]) -> None:
        """`sources` are the data of the plan's indexed sources."""
        self._found, self._mapped = found, _mapped_files(sources)
        self._labels = [label for data in sources if isinstance(data, FileTable) for label in data.labels()]

    def __bool__(self) -> bool:
        return bool(self._found or self._mapped)

    def to_json(self) -> dict[str, Any]:
        return self.digest.to_json()

    def change_since(self, saved: Digest) -> str | None:
        """Words for how these files differ from those of the digest, if they do."""
        files = self._files
        if saved.contents is None:
            if self._versions() == saved.versions:
                return None
            return "its files could not be read when it was saved, and their sizes or times have changed since"
        known = _remembered.get(self._memo_key(saved.sampling)) if all(map(_is_from_index, files)) else None
        contents = known or self._contents(saved.sampling)
        if len(contents) != len(saved.contents):
            return "it is of another number of files"
        for group, old, new in zip(self._groups(), saved.contents, contents):
            if old != new:
                return f"{_name(files[group.start : group.stop])} is not as it was when the state was saved"
        versions = {saved.versions, self._versions()} - {""}
        if self._is_thin(saved.sampling) and self._places() == saved.places and len(versions) > 1:
            return f"{_name(files)} has been written to since the state was saved"
        before, now = saved.in_place, self._in_place(saved.sampling)
        if before and now and now[0] == before[0] and now[1] != before[1]:
            return f"{_name(files)} has been written to in place (if it was only touched, use a copy of it)"
        return None

    def is_untouched_since(self, saved: Digest) -> bool:
        return self._places() == saved.places and self._versions() == saved.versions

    def _in_place(self, sampling: Sampling) -> list[str]:
        """A file that was moved keeps its time, and a copy has another inode. One that was edited does neither."""
        whole = sampling.pieces * sampling.piece_bytes
        large = [file for file in self._files if isinstance(file, LocalFile) and (file.size or 0) > whole]
        try:
            inodes = [(status.st_dev, status.st_ino) for status in (os.stat(file.path) for file in large)]
        except OSError:
            return []
        return [_hash([platform.node(), *inodes]), _hash(file.version for file in large)] if large else []

    @functools.cached_property
    def _listed(self) -> list[tuple[str, int]]:
        listings = self._found.listings
        return [listing[row] for listing in listings for row in _evenly(len(listing), _LISTED)]

    @functools.cached_property
    def _files(self) -> list[File]:
        local = [path for path, _ in self._listed if not is_url(path) and os.path.isfile(path)]
        return [*self._found.indexed, *self._found.streamed, *self._mapped, *map(LocalFile.at, local)]

    @functools.cached_property
    def digest(self) -> Digest:
        sampling, contents = self._sampling(), None
        try:
            contents = _remembered.get(self._memo_key(sampling)) or self._contents(sampling)
        except Exception as error:  # the state is still worth having, as the files may only have been moved
            logger.warning("this state knows its files only by size and time, as they can't be read: %r", error)
        return Digest(sampling, contents, self._places(), self._versions(), self._in_place(sampling))

    def _places(self) -> str:
        return _hash(without_secrets(file.path) for file in self._files)

    def _versions(self) -> str:
        """It is empty if an index has told of the files, as their store was then not asked."""
        if any(map(_is_from_index, self._files)):
            return ""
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
        # An index is read when its source is made, so what it tells of counts as the same for as long as that lives.
        stores = [file.store.token for file in self._files if _is_from_index(file)]
        return _hash(
            [sampling, *(file.path for file in self._files), *stores, self._versions(), *self._listed, *self._labels]
        )

    def _contents(self, sampling: Sampling) -> list[str]:
        files = self._files
        chosen = _evenly(len(files), sampling.files)
        digests = each(lambda number: _sample(files[number], sampling), chosen, any_remote(files))
        samples = dict(zip(chosen, digests))
        names = _hash([*((os.path.basename(path), label) for path, label in self._listed), *self._labels])
        contents = [
            _hash([names, *((files[number].size, samples.get(number)) for number in group)]) for group in self._groups()
        ]
        if all(file.version is not None or _is_from_index(file) for file in files):
            if len(_remembered) >= _REMEMBERED:
                _remembered.clear()
            _remembered[self._memo_key(sampling)] = contents
        return contents


_remembered: dict[str, list[str]] = {}  # so that each epoch doesn't read the same bytes again


def _is_from_index(file: File) -> TypeGuard[RemoteFile]:
    return isinstance(file, RemoteFile) and file.is_from_index


def _mapped_files(sources: Sequence[Any]) -> list[File]:
    """Behind the arrays that are mapped read-only. One that can be written to may change as the program means it to."""
    paths = []
    for data in sources:
        for array in leaves(data.structure) if isinstance(data, Arrays) else [data]:
            while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
                array = array.base
            if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
                paths.append(os.fspath(array.filename))
    return [LocalFile.at(path) for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _sample(file: File, sampling: Sampling) -> int:
    _, pieces, piece_bytes = sampling
    if pieces == 1 or not file.size:
        return xxhash.xxh3_64_intdigest(file.beginning(piece_bytes))
    if file.size <= pieces * piece_bytes:
        starts, sizes = [0], [file.size]
    else:
        starts, sizes = _evenly(file.size - piece_bytes + 1, pieces), [piece_bytes] * pieces
    return xxhash.xxh3_64_intdigest(b"".join(file.read(starts, sizes)))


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
