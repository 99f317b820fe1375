"""The manifest of a written folder: its shards in order, and the layout of their samples. docs/formats.md has its form.

Its name begins with an underscore, so that pyarrow and Spark pass over it when they read the folder.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from feedline.checksums import checksum_of, expect_unchanged
from feedline.errors import DataError
from feedline.writing import layout as layouts
from feedline.writing.folder import Folder
from feedline.writing.formats import ShardFormat
from feedline.writing.layout import Layout
from feedline.writing.parquet import ParquetShards
from feedline.writing.tar import TarShards
from feedline.writing.tfrecord import TFRecordShards

MANIFEST = "_manifest.feedline.json"
JOURNAL = "_journal.feedline.json"
VERSION = 1  # of the manifest, the journal, and the way in which each format holds a layout
FORMATS: Mapping[str, ShardFormat] = {each.name: each for each in (ParquetShards(), TarShards(), TFRecordShards())}

_SHARD = re.compile(rf"\d{{6,}}-([0-9a-f]{{8}})\.(?:{'|'.join(FORMATS)})")


class Shard(NamedTuple):
    """One file of samples."""

    name: str
    samples: int
    size: int  # in bytes


def shard_name(number: int, tag: str, format: str) -> str:
    """The tag stands for the write, so no file of the user's, or of another write, can have this name."""
    return f"{number:06}-{tag}.{format}"


def tag_of(name: str) -> str | None:
    """The tag in the name of a shard. Any other name has none."""
    found = _SHARD.fullmatch(name)
    return found[1] if found else None


@dataclass
class Manifest:
    """Of the shards that have been written so far."""

    format: str
    layout: Layout
    shards: list[Shard]

    def add(self, shard: Shard, layout: Layout) -> None:
        """Raises, and stays as it is, if the shard's samples are unlike those before."""
        joint = layouts.merged(self.layout, layout) if self.shards else layout
        FORMATS[self.format].check(joint)
        self.layout = joint
        self.shards.append(shard)

    def expect_shards_in(self, folder: Folder, sizes: Mapping[str, int]) -> None:
        """Raises unless each shard is among these files, with the size that it was written with."""
        for shard in self.shards:
            if sizes.get(shard.name) != shard.size:
                raise DataError(
                    f"the shard {shard.name} in {folder} is missing, or is not as it was written. Restore it, or write "
                    "to a new folder. Workers on other machines need a URL, or a folder that all of them have mounted."
                )

    def to_json(self) -> dict[str, Any]:
        return {"format": self.format, "layout": layouts.to_json(self.layout), "shards": self.shards}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        shards = [Shard(*shard) for shard in stored["shards"]]
        if stored["format"] not in FORMATS or not all(tag_of(shard.name) for shard in shards):
            raise ValueError("it names files that are no shards")
        return cls(stored["format"], layouts.from_json(stored["layout"]), shards)


def store(folder: Folder, name: str, contents: Mapping[str, Any]) -> None:
    """Writes a manifest or a journal."""
    folder.put(name, json.dumps({"version": VERSION, **contents, "checksum": checksum_of(contents)}).encode())


@contextlib.contextmanager
def parsed(folder: Folder, name: str) -> Iterator[dict[str, Any] | None]:
    """A manifest or a journal, or None if there is none. Whatever is amiss in it, now or in the block, is named."""
    text = folder.read(name)
    try:
        yield None if text is None else _contents(json.loads(text), folder)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{name} in {folder} is damaged ({error!r}). Restore it, or write to a new folder.") from None


def _contents(stored: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """What `store` was given."""
    if stored["version"] > VERSION:
        raise DataError(f"{folder} was written in version {stored['version']} of the format: upgrade feedline")
    contents = {name: value for name, value in stored.items() if name not in ("version", "checksum")}
    expect_unchanged(stored, contents)
    return contents
