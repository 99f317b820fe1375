"""`load(path)`: the samples that `.write` put into a folder, or that `.cache` put into a file, as a source."""

from collections.abc import Mapping
from typing import Any

from feedline.caching.load import load_cache
from feedline.errors import DataError
from feedline.plan.pipeline import Pipeline
from feedline.sources.files import Location, Options
from feedline.writing.folder import Folder
from feedline.writing.layout import classes_in, named_leaves, put_together, to_json
from feedline.writing.manifest import FORMATS, JOURNAL, MANIFEST, Manifest, parsed


def load(path: Location, *, storage_options: Options = None, **options: Any) -> Pipeline:
    """Stored samples as they were, with no need for the pipeline that made them. The source has a length and an index.

    Args:
        path: A folder or a URL that `Pipeline.write` has written to. Or a file that `.cache(folder)` wrote, in this
            release or an earlier one, or a folder with only one such file.
        storage_options: For fsspec, if it is a URL.
        **options: For the source of the shards' format, such as `shuffle_bytes` or `cache`.
    """
    folder = Folder(path, storage_options)
    with parsed(folder, MANIFEST) as stored:
        manifest = None if stored is None else Manifest.from_json(stored)
        if manifest is not None and not manifest.shards:
            raise ValueError("it lists no shards")
    if manifest is not None:
        # A shard that is cut between two records reads as a shorter one. A remote one is checked against the index.
        if not (folder.is_remote or options.get("skip_damaged")):
            manifest.expect_shards_in(folder, folder.sizes())
        return source_of(manifest, folder, **options)
    if folder.read(JOURNAL) is not None:
        raise DataError(f"the write to {folder} has not finished. Run it again, and it goes on where it stopped.")
    if folder.is_remote:
        raise FileNotFoundError(f"{folder} has no {MANIFEST}, so it is no folder that .write() has made")
    if options:
        raise TypeError(f"{', '.join(options)} is only for shards that .write() has made, and {folder} holds none")
    return load_cache(path)


def source_of(manifest: Manifest, folder: Folder, **options: Any) -> Pipeline:
    """The samples in the manifest's shards, and in no other file of the folder."""
    kind, files = FORMATS[manifest.format], [folder.path(shard.name) for shard in manifest.shards]
    largest = max(shard.size for shard in manifest.shards)
    rows = kind.source(files, manifest.layout, largest, storage_options=folder.options, **options)
    if kind.rows_are_samples(manifest.layout):
        return rows
    return rows.map(Restore(manifest, folder))


class Restore:
    """Makes the sample of a row. Saved states hold this class's name."""

    def __init__(self, manifest: Manifest, folder: Folder) -> None:
        self._format, self._layout = FORMATS[manifest.format], manifest.layout
        self._leaves, self._classes = named_leaves(manifest.layout), classes_in(manifest.layout, str(folder))
        self._folder = str(folder)

    def key_values(self) -> list[object]:
        return [self._format.name, to_json(self._layout), self._classes]

    def __call__(self, row: Mapping[str, Any]) -> Any:
        try:
            values = [self._format.value(row, name, leaf) for name, leaf in self._leaves]
        except ImportError:  # of torch, for a tensor
            raise
        except Exception as error:  # NumPy and JSON raise nearly every type for damaged bytes
            raise DataError(
                f"a sample in {self._folder} is not as it was written ({error!r:.200}). Restore its shard, or write "
                "to a new folder."
            ) from error
        return put_together(self._layout, iter(values), self._classes)
