"""Writes and reads the file formats with other code than feedline's."""

import csv
import io
import json
import struct
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq

Row = Mapping[str, Any]


def parquet(rows: Sequence[Row], group: int = 16) -> bytes:
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=group)
    return file.getvalue()


def json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def delimited(rows: Sequence[Row], **dialect: Any) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def tar(members: Iterable[tuple[str, bytes]], format: int = tarfile.PAX_FORMAT) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(payloads: Iterable[bytes]) -> bytes:
    parts = [part for payload in payloads for part in (struct.pack("<Q", len(payload)), payload)]
    return b"".join(part + _checksum(part) for part in parts)


def tfrecord_payloads(content: bytes) -> Iterator[bytes]:
    """Raises `ValueError` at the first record that is not whole and sound."""
    file = io.BytesIO(content)
    while length := file.read(8):
        if file.read(4) != _checksum(length):
            raise ValueError("a length fails its checksum")
        payload = file.read(int.from_bytes(length, "little"))
        if file.read(4) != _checksum(payload):
            raise ValueError("a record fails its checksum")
        yield payload
