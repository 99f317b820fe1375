"""Images in a folder for each class."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import DataError
from feedline.ops.source import IndexedSource
from feedline.plan.pipeline import Pipeline
from feedline.sources.files import Location, Options, file_system, is_url
from feedline.sources.folders import is_folder, walk, walk_remote
from feedline.tasks.provenance import DataFiles

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_NOT_DATA = (".", "__MACOSX", "@eaDir")  # hidden, or what a zip tool or a NAS has added


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder(Pipeline):
    classes: Sequence[str] = ()  # the name of each label


def image_folder(
    root: Location, *, classes: Sequence[str] | None = None, storage_options: Options = None
) -> ImageFolder:
    """`(path, label)` for each image under `root/<class>/`. The names of the labels are in its `classes`.

    classes: the names to use, in place of the sorted folders. Give a validation set those of the training set.
    """
    root = os.fspath(root)
    found = _remote_images(root, storage_options) if is_url(root) else _local_images(os.path.expanduser(root))
    if not any(found.values()):
        raise DataError(f"{root} has no images in a folder for each class, such as cat/1.jpg")
    names = sorted(found) if classes is None else list(classes)
    if classes is None and (empty := [name for name in names if not found[name]]):
        raise DataError(
            f"the folders {empty} in {root} hold no {', '.join(EXTENSIONS)} files. Remove them, or pass classes=[...]."
        )
    if unnamed := sorted(name for name in found.keys() - names if found[name]):
        raise DataError(f"{root} has images in the folders {unnamed}, which are not among classes={names}")
    if len(set(names)) < len(names):
        raise ValueError(f"classes must be distinct, not {names}")
    listing = _Listing([found.get(name, []) for name in names])
    return ImageFolder(_ListedImages(f"image_folder({root!r})", listing, portable="image_folder"), classes=names)


class _ListedImages(IndexedSource):
    def files_of(self, data: "_Listing") -> DataFiles:
        return DataFiles(listings=[data])


class _Listing:
    """In arrays, which the workers share. A million tuples would be pickled for each pass, and copied by each."""

    def __init__(self, paths_by_label: list[list[str]]) -> None:
        paths = [path.encode("utf-8", "surrogatepass") for paths in paths_by_label for path in paths]
        self._text = np.frombuffer(b"".join(paths), np.uint8)
        self._edges = np.cumsum([0, *map(len, paths)])
        self._labels = np.repeat(np.arange(len(paths_by_label)), list(map(len, paths_by_label)))

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[str, int]:
        path = self._text.data[self._edges[row] : self._edges[row + 1]]
        return str(path, "utf-8", "surrogatepass"), self._labels.item(row)


def _counts(name: str) -> bool:
    return not name.startswith(_NOT_DATA)


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _local_images(root: str) -> dict[str, list[str]]:
    root = os.path.join(os.getcwd(), root)
    found = {}
    for name in filter(_counts, os.listdir(root)):
        folder = os.path.join(root, name)
        if is_folder(folder):
            files = sorted(walk(folder, _counts, above=(os.path.realpath(root),)))
            found[name] = [os.path.join(parent, file) for parent, file in files if _is_image(file)]
    return found


def _remote_images(root: str, options: Options) -> dict[str, list[str]]:
    system, top = file_system(root, options)
    folders, files = walk_remote(system, top, _counts)
    # In a chain such as zip://train::s3://bucket/images.zip, the path is in the first link that has one.
    cut = (root + "::").index("::", root.index("://"))
    before, after = root[:cut].removesuffix("/"), root[cut:]
    found: dict[str, list[str]] = {folder: [] for folder in folders if "/" not in folder}
    for path in sorted(files, key=lambda path: path.rpartition("/")):
        name, _, within = path.partition("/")
        if within:
            images = found.setdefault(name, [])
            if _is_image(within):
                images.append(f"{before}/{path}{after}")
    return found
