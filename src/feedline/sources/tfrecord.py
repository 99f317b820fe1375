"""TFRecord files, without TensorFlow. A record is its length, that length's checksum, its data and its checksum."""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import require
from feedline.plan.pipeline import Pipeline
from feedline.sources.byte_views import (
    BLOCK,
    Malformed,
    Window,
    check_not_compressed,
    compression_by_content,
    compression_by_name,
)
from feedline.sources.catalog import find_catalog
from feedline.sources.examples import Features
from feedline.sources.files import File, Location, Locations, Options
from feedline.sources.framing import MAX_RECORD_BYTES, Format
from feedline.sources.records import Reading, records
from feedline.sources.rows import LARGE, Decoded, Record
from feedline.sources.shard_cache import ShardCache

_HEADER = struct.Struct("<QI")
_FRAME = _HEADER.size + 4
_payload = operator.itemgetter(slice(_HEADER.size, -4))
_checksum = operator.itemgetter(slice(-4, None))


def tfrecord(
    files: Locations,
    features: Mapping[str, Any] | None = None,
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
    """Records as bytes, or `tf.train.Example`s as dicts: `features={"image": bytes, "box": list[float]}`.

    A feature list of a `tf.train.SequenceExample` is declared as a list of lists: `{"frames": list[list[int]]}`.
    Its numbers are one array of shape (steps, values), or a list of arrays if the steps differ in length.

    Args:
        files: A path, a glob, a range such as `"train-{000..146}.tfrecord"`, a URL, or a list of these.
        features: The name and type of each feature to read. Without it, a sample is its record's bytes.
        stream: Read each file from end to end, several at a time, and don't count their records first.
        shuffle_files: Stream the files in a new order in each epoch.
        max_record_bytes: A larger record is taken for damage.
        storage_options: For fsspec, if the files are remote.
        index: The file that `feedline index` wrote, if it doesn't lie beside these.
        cache: Keeps what is downloaded, for later epochs.
        skip_damaged: Go on past a damaged shard, with a warning.
        shuffle_bytes: How much a shuffle of remote or compressed files mixes at a time: 256 MiB by default.
    """
    _crc32c()
    kind = TFRecord(None if features is None else Features(features), max_record_bytes)
    reading, catalog = (
        Reading(cache, skip_damaged, shuffle_bytes),
        find_catalog(kind.name, files, storage_options, index),
    )
    return records("tfrecord", kind, catalog, stream, shuffle_files, reading)


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    value: Callable[[bytes], int] = require("google_crc32c", "tfrecord").value
    return value


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(payload: bytes) -> bytes:
    """One record, as a file holds it."""
    header = _HEADER.pack(len(payload), _masked(_crc32c()(len(payload).to_bytes(8, "little"))))
    return header + payload + struct.pack("<I", _masked(_crc32c()(payload)))


def _length(header: bytes) -> int | None:
    """The length in a header that is whole and sound."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _masked(_crc32c()(header[:8])) == checksum else None


class TFRecord(Format):
    name = "tfrecord"
    mostly_copies = True

    def __init__(self, features: Features | None, max_record_bytes: int) -> None:
        super().__init__(max_record_bytes)
        self.features = features

    def key_values(self) -> list[object]:
        declared = self.features.features if self.features else []
        return [self.name, [(name, kind.__name__, depth, optional) for name, kind, depth, optional in declared]]

    def compression(self, file: File) -> str | None:
        """By content, as TensorFlow gives compressed files no suffix. A length may look like a magic number."""
        header = file.beginning(_HEADER.size)
        if _length(header) is not None:
            return None
        if compression := compression_by_content(header):
            return compression
        if len(header) > 1 and header[0] & 0x8F == 8 and int.from_bytes(header[:2]) % 31 == 0:
            return "zlib"
        return compression_by_name(file)

    def scan(self, window: Window, start: int, head: Any) -> Iterator[list[int]]:
        sizes: dict[bytes, int] = {}  # lengths repeat, so most headers have been checked before
        size = 0
        # After a large record, look at the next header alone, so that the data between needn't be read.
        while block := window.at(start, BLOCK // 4 if size < LARGE else _HEADER.size):
            ends, at, last = [], 0, len(block) - _HEADER.size
            if len(sizes) > 1 << 14:
                sizes.clear()
            try:
                while at <= last or not at:
                    header = block[at : at + 12]
                    size = sizes.get(header) or sizes.setdefault(header, self._size(header))
                    at += size
                    ends.append(start + at)
                if at > len(block) and not window.at(start + at - 1, 1):
                    ends.pop()
                    raise Malformed(f"the file is truncated: it ends inside this record of {size - _FRAME:,} bytes")
            except Malformed:
                yield ends
                raise
            yield ends
            start += at

    def _size(self, header: bytes) -> int:
        if len(header) < _HEADER.size:
            raise Malformed("the file is truncated: it ends inside this record's header")
        if (length := _length(header)) is None:
            check_not_compressed(header)
            raise Malformed("its length fails its checksum, so the file is corrupt from here on or is not a TFRecord")
        if length > self.limit:
            raise self.too_large()
        return length + _FRAME

    def decode(self, records: Sequence[Record], heads: Sequence[Any]) -> Decoded:
        is_large = len(records[0]) > LARGE
        payloads: list[Any] = list(map(_payload, [memoryview(each) for each in records] if is_large else records))
        computed = np.fromiter(map(_crc32c(), payloads), np.uint32, len(payloads))
        if _masked(computed).astype("<u4").tobytes() != b"".join(map(_checksum, records)):
            raise Malformed("it is corrupt: its data fails its checksum")
        return list(map(bytes, payloads)) if self.features is None else self.features.parse(payloads)
