"""Files that are samples themselves: `files(glob)`, and the list of paths that it shares with `image_folder`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.ops.source import IndexedSource
from feedline.plan.pipeline import Pipeline
from feedline.sources.files import Locations, Options, find_each, is_url, matches
from feedline.sources.stores import open_store
from feedline.tasks.provenance import DataFiles


def files(patterns: Locations, *, storage_options: Options = None) -> Pipeline:
    """The path of each file, for a `.map` to read: absolute if it is local, and otherwise a URL.

    The files are listed once, now. The matches of each glob are sorted, and no match is an error.

    Args:
        patterns: A glob such as `"clips/**/*.wav"`, a path, a range, a URL, or a list of these.
        storage_options: For fsspec, when it lists a remote folder.
    """
    paths = find_each(patterns, lambda pattern: _paths(pattern, storage_options))
    return Pipeline(ListedFiles("files(...)", _Paths(Listing([paths])), portable="files"))


def _paths(pattern: str, options: Options) -> list[str]:
    found = [file.path for file in matches(pattern, options)]
    if not is_url(pattern):
        return found
    # fsspec's paths lack the protocol and may lack the host, so the pattern's own are put back.
    link, rest = split_chain(pattern)
    inner = open_store(pattern, options)[1]
    shared = len(os.path.commonprefix([link[::-1], inner[::-1]]))  # noqa: RUF071  # it is their ends that agree
    return [link[: len(link) - shared] + path[len(inner) - shared :] + rest for path in found]


def split_chain(url: str) -> tuple[str, str]:
    """A chain such as `zip://train::s3://bucket/images.zip`, cut after the first link that has a path."""
    cut = (url + "::").index("::", url.index("://"))
    return url[:cut], url[cut:]


class Listing:
    """`(path, label)` for each file. It is held in arrays, which the workers share: a million tuples would be pickled
    for each pass, and copied by each worker."""

    def __init__(self, paths_by_label: Sequence[Sequence[str]]) -> None:
        paths = [path.encode("utf-8", "surrogatepass") for paths in paths_by_label for path in paths]
        self._text = np.frombuffer(b"".join(paths), np.uint8)
        self._edges = np.cumsum([0, *map(len, paths)])
        self.labels = np.repeat(np.arange(len(paths_by_label)), list(map(len, paths_by_label)))

    def key_values(self) -> list[object]:
        return [self._text, self._edges, self.labels]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[str, int]:
        path = self._text.data[self._edges[row] : self._edges[row + 1]]
        return str(path, "utf-8", "surrogatepass"), self.labels.item(row)


@dataclass(frozen=True)
class _Paths:
    """A listing without its labels."""

    listing: Listing

    def key_values(self) -> list[object]:
        return [self.listing]

    def __len__(self) -> int:
        return len(self.listing)

    def __getitem__(self, row: int) -> str:
        return self.listing[row][0]


class ListedFiles(IndexedSource):
    """It tells saved states and caches of its files, so that they notice when those change."""

    def files_of(self, data: Listing | _Paths) -> DataFiles:
        return DataFiles(listings=[data.listing if isinstance(data, _Paths) else data])
