"""Shards as tar files in WebDataset's convention: a member for each leaf, such as `000000042.image.npy`.

The suffixes are those that `webdataset` decodes by default. Bytes get none, so a leaf that is named "jpg" is a JPEG
file. A leaf that is None has no member.
"""

import base64
import io
import itertools
import json
import tarfile
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.plan.pipeline import Pipeline
from feedline.sources.index_file import Entry, RecordCounter
from feedline.sources.webdataset import webdataset
from feedline.writing.formats import Contents, ShardFormat, expect_distinct
from feedline.writing.layout import Column, Layout, Leaf

_EMPTY = "__none__"  # the member of a sample that would have no other


class TarShards(ShardFormat):
    name = "tar"

    def encode(self, file: str, columns: Sequence[Column], positions: Sequence[int]) -> tuple[Contents, Entry]:
        fields = [_field(column.name, column.leaf) for column in columns]
        expect_distinct([*fields, "__key__", "__url__", _EMPTY])
        sink, edges = io.BytesIO(), [0]
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for row, position in enumerate(positions):
                members = {
                    field: _contents(leaf, values[row])
                    for field, (_, leaf, values) in zip(fields, columns)
                    if values[row] is not None
                }
                for field, contents in (members or {_EMPTY: b""}).items():
                    member = tarfile.TarInfo(f"{position:09}.{field}")
                    member.size = len(contents)
                    archive.addfile(member, io.BytesIO(contents))
                edges.append(sink.tell())
        whole, counter = sink.getbuffer(), RecordCounter()
        for start, stop in itertools.pairwise(edges):
            counter.add(whole[start:stop])
        return whole, counter.entry(file, self.name, len(whole))

    def source(self, files: list[str], layout: Layout, largest: int, **options: Any) -> Pipeline:
        return webdataset(files, max_record_bytes=largest, **options)

    def value(self, row: Mapping[str, Any], name: str, leaf: Leaf) -> Any:
        field = _field(name, leaf)
        if leaf.has_none and field not in row:
            return None
        contents, suffix = row[field], _suffix(leaf)
        if suffix == "npy":
            return leaf.restored(np.load(io.BytesIO(contents), allow_pickle=False))
        if suffix == "txt":
            return contents.decode()
        if not suffix:
            return contents
        plain = json.loads(contents)
        return list(map(base64.b64decode, plain)) if leaf.dtype == "bytes" else plain


def _suffix(leaf: Leaf) -> str:
    if leaf.kind != "python":
        return "npy"
    if leaf.ndim:
        return "json"
    return {"bytes": "", "str": "txt", "int64": "cls"}.get(leaf.dtype, "json")


def _field(name: str, leaf: Leaf) -> str:
    """What follows the first dot of a member's name. Readers take it in lower case, and a slash for a folder."""
    field, suffix = urllib.parse.quote(name, safe="").lower(), _suffix(leaf)
    return field if suffix in ("", field.rpartition(".")[2]) else f"{field}.{suffix}"


def _contents(leaf: Leaf, value: Any) -> bytes:
    suffix = _suffix(leaf)
    if suffix == "npy":
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return file.getvalue()
    if suffix == "txt":
        return str.encode(value)
    if not suffix:
        return bytes(value)
    if leaf.dtype == "bytes":
        value = [base64.b64encode(item).decode() for item in value]
    return json.dumps(value).encode()
