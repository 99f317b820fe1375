"""Tar files in which the neighbouring members that share a name up to its first dot are one sample.

`tar.py` reads the headers. The scan here groups the members into records, and decoding a record makes a dict of them.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.plan.pipeline import Pipeline
from feedline.sources import tar
from feedline.sources.byte_views import SIGNATURE_BYTES, Malformed, Window, check_not_compressed, compression_by_content
from feedline.sources.catalog import find_catalog
from feedline.sources.files import File, LocalFile, Location, Locations, Options
from feedline.sources.framing import MAX_RECORD_BYTES, Format
from feedline.sources.records import Reading, records
from feedline.sources.rows import Decoded, Record
from feedline.sources.shard_cache import ShardCache

# Leaves out hidden files, such as the ._x.jpg that macOS adds, and what is under a top name like __meta__.
_NAME = re.compile(r"(?!(?:\./)?__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_SAMPLES_BYTES = 256 << 10


def webdataset(
    files: Locations,
    *,
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    index: Location | None = None,
    cache: ShardCache | None = None,
    skip_damaged: bool = False,
    shuffle_bytes: int | None = None,
) -> Pipeline:
    """Samples of tar shards: `1.jpg` and `1.cls` give `{"__key__": "1", "__url__": ..., "jpg": ..., "cls": ...}`.

    Args:
        files: A path, a glob, a range such as `"train-{000..146}.tar"`, a URL, or a list of these.
        stream: Read each file from end to end, several at a time, and don't count their records first.
        shuffle_files: Stream the files in a new order in each epoch.
        max_record_bytes: A larger record is taken for damage.
        storage_options: For fsspec, if the files are remote.
        index: The file that `feedline index` wrote, if it doesn't lie beside these.
        cache: Keeps what is downloaded, for later epochs.
        skip_damaged: Go on past a damaged shard, with a warning.
        shuffle_bytes: How much a shuffle of remote or compressed files mixes at a time: 256 MiB by default.
    """
    kind, reading = Tar(max_record_bytes), Reading(cache, skip_damaged, shuffle_bytes)
    catalog = find_catalog(kind.name, files, storage_options, index)
    return records("webdataset", kind, catalog, stream, shuffle_files, reading)


class Tar(Format):
    """A record is the members of one sample, with any before or among them that belong to none."""

    name, trailer = "tar", bytes(1024)
    mostly_copies = True

    def key_values(self) -> list[object]:
        return [self.name]

    def block_head(self, file: File) -> str:
        return file.name

    def compression(self, file: File) -> str | None:
        """By content, as tar tells it. For thousands of remote shards that would be too dear, so their names tell."""
        if not isinstance(file, LocalFile):
            return super().compression(file)
        return compression_by_content(file.beginning(SIGNATURE_BYTES))

    def head(self, window: Window, file: File) -> tuple[int, Any]:
        check_not_compressed(window.at(0, SIGNATURE_BYTES))
        return 0, file.name

    def scan(self, window: Window, start: int, head: Any) -> Iterator[list[int]]:
        ends: list[int] = []
        key, end, given = None, start, start
        fields: list[str] = []
        earlier: dict[str, str] = {}  # the fields of each key so far, in one small string such as "jpg/cls"
        try:
            for member in tar.members(window.at):
                named = _NAME.fullmatch(member.name)
                if named and named[1] != key:
                    if key is not None:
                        ends.append(start := end)
                        earlier[key] = "/".join(fields)
                    key, fields = named[1], []
                    if key in earlier:
                        _check_not_split(member.name, named[2], earlier[key].split("/"))
                if named:
                    fields.append(named[2])
                if member.end - start > self.limit:
                    raise self.too_large()
                end = member.end if named else end
                if start - given > _SAMPLES_BYTES:
                    yield ends
                    ends, given = [], start
        except Malformed:
            yield ends
            raise
        yield ends if key is None else [*ends, end]

    def decode(self, records: Sequence[Record], heads: Sequence[Any]) -> Decoded:
        return list(map(_sample, records, heads))


def _check_not_split(name: str, field: str, earlier_fields: list[str]) -> None:
    """A key that comes again with a field that it had is another sample. With a new field, it is the rest of one."""
    if field not in earlier_fields:
        raise Malformed(
            f"{name!r} is not next to the other members of its sample, so the shard would give parts of samples. "
            "Make it again with its members sorted, as `tar --sort=name` does."
        )


def _sample(record: Record, url: str) -> dict[str, Any]:
    sample: dict[str, Any] = {"__key__": "", "__url__": url}
    for member in tar.members(lambda offset, size: bytes(record[offset : offset + size]), len(record)):
        if named := _NAME.fullmatch(member.name):
            sample["__key__"], field = named[1], named[2].lower()
            if field in sample:
                raise Malformed(f"it holds {member.name!r} twice")
            if not member.is_plain:
                raise Malformed(
                    f"{member.name!r} is a link or a special or sparse file. "
                    "Make the shard with `tar --dereference --hard-dereference`, and without --sparse."
                )
            sample[field] = bytes(record[member.start : member.start + member.size])
    return sample
