"""Images in a folder for each class."""

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feedline.errors import DataError
from feedline.pipeline.compiler import Compiler
from feedline.pipeline.description import Pipeline
from feedline.sources.files import Location, Options, file_system, is_url

EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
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
    samples = [(path, number) for number, name in enumerate(names) for path in found.get(name, ())]
    label = f"image_folder({root!r})"
    return ImageFolder(label, Compiler.source, (label, samples), classes=names)


def _counts(name: str) -> bool:
    return not name.startswith(_NOT_DATA)


def _is_image(name: str) -> bool:
    return _counts(name) and name.lower().endswith(EXTENSIONS)


def _local_images(root: str) -> dict[str, list[str]]:
    root = os.path.join(os.getcwd(), root)
    folders = {name: os.path.join(root, name) for name in os.listdir(root) if _counts(name)}
    return {
        name: [os.path.join(*image) for image in sorted(_walk(folder, (os.path.realpath(root),)))]
        for name, folder in folders.items()
        if os.path.isdir(folder)
    }


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The folder and name of each image. `os.walk` would pass over an unreadable folder, and go round a loop."""
    if (real := os.path.realpath(folder)) in above:
        raise DataError(f"{folder} is a link to a folder that holds it")
    with os.scandir(folder) as listing:
        entries = [(entry.name, entry.is_dir()) for entry in listing if _counts(entry.name)]
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(os.path.join(folder, name), (*above, real))
        elif _is_image(name):
            yield folder, name


def _remote_images(root: str, options: Options) -> dict[str, list[str]]:
    system, top = file_system(root, options)
    if not (paths := system.find(top)):
        raise FileNotFoundError(errno.ENOENT, "No files under", root)
    # In a chain such as zip://train::s3://bucket/images.zip, the path is in the first link that has one.
    cut = (root + "::").index("::", root.index("://"))
    before, after = root[:cut].removesuffix("/"), root[cut:]
    found: dict[str, list[str]] = {}
    for path in sorted(paths, key=lambda path: path.rpartition("/")):
        inner = path.removeprefix(top).lstrip("/")
        parts = inner.split("/")
        if len(parts) > 1 and all(map(_counts, parts[:-1])):
            images = found.setdefault(parts[0], [])
            if _is_image(parts[-1]):
                images.append(f"{before}/{inner}{after}")
    return found
