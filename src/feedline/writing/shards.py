"""What a worker does with the samples of one shard: it encodes them, stores the file, and says what it has stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.errors import StructureError
from feedline.sources.index_file import Entry
from feedline.writing.folder import Folder
from feedline.writing.layout import Layout, take_apart
from feedline.writing.manifest import FORMATS, Shard, shard_name


@dataclass(frozen=True)
class ShardWriter:
    """A collate function, of numbered samples. A second call with the same samples writes the same file again."""

    folder: Folder
    format: str
    tag: str
    shard_size: int

    def __call__(self, numbered: Sequence[tuple[int, Any]]) -> tuple[Shard, Layout, Entry]:
        positions, samples = [pair[0] for pair in numbered], [pair[1] for pair in numbered]
        layout, columns = take_apart(samples)
        if not columns:
            raise StructureError(f"the sample {samples[0]!r} holds nothing to write")
        name = shard_name(positions[0] // self.shard_size, self.tag, self.format)
        contents, entry = FORMATS[self.format].encode(name, columns, positions)
        try:
            self.folder.put(name, contents)
        except FileNotFoundError as error:
            error.add_note("feedline: workers on other machines need a URL, or a folder that all of them have mounted")
            raise
        return Shard(name, len(samples), len(contents)), layout, entry
