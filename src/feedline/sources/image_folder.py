"""`image_folder(root)`: images in a folder for each class, listed once and in torchvision's order."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.plan.pipeline import Pipeline
from feedline.sources.files import Location, Options, is_url, without_secrets
from feedline.sources.folders import is_folder, walk, walk_remote
from feedline.sources.listing import ListedFiles, Listing, split_chain
from feedline.sources.stores import open_store

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_NOT_DATA = (".", "__MACOSX", "@eaDir")  # hidden, or what a zip tool or a NAS has added


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder(Pipeline):
    """The pipeline that `image_folder` gives. `classes` holds the name of each label."""

    classes: Sequence[str] = ()

    @functools.cached_property
    def paths(self) -> Sequence[str]:
        """The path of each image, in order. It is a tuple, since changing it could not change the pipeline."""
        listing = self._listing()
        return tuple(listing[row][0] for row in range(len(listing)))

    @property
    def labels(self) -> NDArray[np.int64]:
        """The label of each image, in order, as `.split(stratify=)` takes them."""
        return self._listing().labels.astype(np.int64)

    def _listing(self) -> Listing:
        assert isinstance(self._operator, ListedFiles)
        listing: Listing = self._operator.data
        return listing


def image_folder(
    root: Location, *, classes: Sequence[str] | None = None, storage_options: Options = None
) -> ImageFolder:
    """`(path, label)` for each image under `root/<class>/`. The result has `classes`, `paths` and `labels`.

    The images are the jpg, jpeg, jfif, png, webp, gif, bmp, tif, tiff, ppm, pgm and avif files, in any case. The folder
    is listed once, now.

    Args:
        root: A folder or a URL.
        classes: The names to use, in place of the sorted folders. Give a validation set those of the training set.
        storage_options: For fsspec, when it lists a remote folder.
    """
    root = os.fspath(root)
    found = _remote_images(root, storage_options) if is_url(root) else _local_images(os.path.expanduser(root))
    root = without_secrets(root)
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
    listing = Listing([found.get(name, []) for name in names])
    return ImageFolder(ListedFiles(f"image_folder({root!r})", listing, portable="image_folder"), classes=names)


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
    store, top = open_store(root, options)
    folders, files = walk_remote(store, top, _counts)
    before, after = split_chain(root)
    found: dict[str, list[str]] = {folder: [] for folder in folders if "/" not in folder}
    for path in sorted(files, key=lambda path: path.rpartition("/")):
        name, _, within = path.partition("/")
        if within:
            images = found.setdefault(name, [])
            if _is_image(within):
                images.append(f"{before.removesuffix('/')}/{path}{after}")
    return found
