"""Small files of each format, written without feedline, whose sample `i` is known by the number `i`."""

import io
import json
import struct
import tarfile
from collections.abc import Callable
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def tfrecord_header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def tfrecord_bytes(payloads):
    return b"".join(tfrecord_header(len(payload)) + payload + checksum(payload) for payload in payloads)


def tar_bytes(members, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5  # a fraction makes a pax header, as WebDataset's writer does
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet_bytes(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def text_of(number):
    return "x" * (1 + number % 7)


class Kind(NamedTuple):
    source: Callable
    content: Callable  # of the numbers
    number: Callable  # of a sample

    def write(self, path, numbers):
        path.write_bytes(self.content(list(numbers)))
        return path

    def numbers(self, samples):
        return [int(self.number(sample)) for sample in samples]


KINDS = {
    "tfrecord": Kind(fl.tfrecord, lambda numbers: tfrecord_bytes(b"%d" % number for number in numbers), int),
    "tar": Kind(
        fl.webdataset,
        lambda numbers: tar_bytes((f"{i}.{field}", b"%d" % i) for i in numbers for field in ("id", "txt")),
        lambda sample: sample["id"],
    ),
    "jsonl": Kind(
        fl.jsonl,
        lambda numbers: "".join(json.dumps({"id": i, "text": text_of(i)}) + "\n" for i in numbers).encode(),
        lambda sample: sample["id"],
    ),
    "csv": Kind(
        fl.csv,
        lambda numbers: "".join(["id,text\n", *(f"{i},{text_of(i)}\n" for i in numbers)]).encode(),
        lambda sample: sample["id"],
    ),
    "parquet": Kind(
        fl.parquet,
        lambda numbers: parquet_bytes({"id": numbers, "text": list(map(text_of, numbers))}, row_group_size=16),
        lambda sample: sample["id"],
    ),
}
STREAMABLE = ["tfrecord", "tar", "jsonl", "csv"]


def read(pipeline, **options):
    with fl.Loader(pipeline, **{"workers": 0, "seed": 0, **options}) as loader:
        return list(loader)


def read_skipping(pipeline, **options):
    """The sound samples, and the messages of the others."""
    with fl.Loader(pipeline, **{"workers": 0, "max_errors": 10_000, **options}) as loader:
        return list(loader), [str(failure.error) for failure in loader.errors]
