"""The formats of records, each against another reader of the same bytes, and read in each way that feedline has."""

import codecs
import contextlib
import csv
import functools
import gzip
import io
import json
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import feedline as fl
from feedline.sources.messages import message_class
from soak import files
from soak.fuzz import mutations
from soak.fuzz.target import Sample, agreed, expect, read


def tar(folder: Path) -> Iterator[Sample]:
    def check(content: bytes) -> None:
        (path := folder / "shard.tar").write_bytes(content)
        samples = agreed(lambda: read(fl.webdataset(path)), lambda: read(fl.webdataset(path, stream=True)))
        found = [value for sample in samples for name, value in sample.items() if isinstance(value, bytes)]
        with contextlib.suppress(tarfile.TarError, ValueError, OverflowError, MemoryError):  # it is stricter in places
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                members = [(each.name, archive.extractfile(each).read()) for each in archive if each.isreg()]
            if [name for name, _ in members] == names:
                expect(found, [value for _, value in members])

    def with_sound_checksums(rng: random.Random, content: bytes) -> bytes:
        blocks = bytearray(mutations.of_bytes(rng, content[:-1024]) + bytes(1024))
        for at in range(0, len(blocks) - 511, 512):
            if blocks[at + 257 : at + 262] == b"ustar":
                blocks[at + 148 : at + 156] = b" " * 8
                blocks[at + 148 : at + 155] = b"%06o\0" % sum(blocks[at : at + 512])
        return bytes(blocks)

    names = [f"{key}.{field}" for key in ("a", "folder/" * 15 + "b", "é") for field in ("txt", "cls")]
    for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        content = files.tar([(name, name.encode()) for name in names], format).rstrip(b"\0")
        content += bytes(-len(content) % 512 + 1024)
        yield Sample(content, mutations.of_bytes, check)
        yield Sample(content, with_sound_checksums, check)


def tfrecord(folder: Path) -> Iterator[Sample]:
    payloads = [bytes([number]) * (number * 7 % 40) for number in range(20)]

    def found_in(content: bytes) -> list[bytes]:
        (path := folder / "shard.tfrecord").write_bytes(content)
        return agreed(lambda: read(fl.tfrecord(path)), lambda: read(fl.tfrecord(path, stream=True)))

    def check(content: bytes) -> None:
        expect(found_in(content), list(files.tfrecord_payloads(content)))

    def check_compressed(content: bytes) -> None:
        expect(found_in(content), payloads if content else [])

    yield Sample(files.tfrecord(payloads), mutations.of_bytes, check)
    yield Sample(gzip.compress(files.tfrecord(payloads), mtime=0), mutations.of_bytes, check_compressed)


def example(folder: Path) -> Iterator[Sample]:
    """Many records are parsed together by a trick, which must give what protobuf makes of each alone."""
    features = {"label": int, "box": list[float], "name": str, "parts": list[bytes] | None}
    message = message_class("Example")()
    stored = message.features.feature
    stored["label"].int64_list.value.append(300)
    stored["box"].float_list.value.extend([0.5, 2])
    stored["name"].bytes_list.value.append("é".encode())
    stored["parts"].bytes_list.value.extend([b"a", b"bc"])
    stored["unread"].int64_list.value.append(1)
    sound = message.SerializeToString(deterministic=True)

    def check(payload: bytes) -> None:
        (path := folder / "shard.tfrecord").write_bytes(files.tfrecord([sound] * 9 + [payload] + [sound] * 9))

        def singly() -> list[Any]:
            with mock.patch("feedline.sources.examples.entries", return_value=None):
                return read(fl.tfrecord(path, features, stream=True))

        try:
            wanted = singly()
        except fl.DataError:  # together, damage to a feature that nobody reads goes unseen
            found = read(fl.tfrecord(path, features, stream=True))
            expect(found[:9] + found[10:], found[:1] * 18)
        else:
            agreed(lambda: wanted, lambda: read(fl.tfrecord(path, features, stream=True)))

    yield Sample(sound, mutations.of_bytes, check)


def _rows() -> list[dict[str, Any]]:
    texts = ["plain", 'a "quote"', "two\nlines", "a,b;c", "é"]
    return [{"id": 10 + n, "text": texts[n % 5], "weight": n + 0.25, "flag": n % 2 == 0} for n in range(40)]


def delimited(folder: Path) -> Iterator[Sample]:
    path = folder / "table.csv"

    def check_guesses(content: bytes) -> None:
        path.write_bytes(content)

        def without_pyarrow() -> list[Any]:
            with mock.patch("feedline.sources.arrow_csv.parse", return_value=None):
                return read(fl.csv(path, stream=True))

        agreed(without_pyarrow, lambda: read(fl.csv(path)))

    def check_cells(content: bytes) -> None:
        """With nothing to guess, the cells are those that Python's `csv` finds, but for spaces and blank lines."""
        path.write_bytes(content)
        names = list("abcd")
        options = {"names": names, "types": dict.fromkeys(names, str), "empty_rows": "skip"}
        found = read(fl.csv(path, delimiter=",", quote='"', **options))
        rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), skipinitialspace=True)
        wanted = [[cell.strip() for cell in row[:4]] for row in rows if "".join(row).strip(" \t")]
        if not content.startswith(b"sep="):
            expect([[cell.strip() for cell in row.values()] for row in found], wanted)

    for dialect in {}, {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}:
        yield Sample(files.delimited(_rows(), **dialect), mutations.of_text, check_cells)
    for dialect in {}, {"delimiter": ";", "lineterminator": "\n"}, {"delimiter": "\t"}:
        yield Sample(files.delimited(_rows(), **dialect), mutations.of_text, check_guesses)


def json_lines(folder: Path) -> Iterator[Sample]:
    rows = [{**row, "tokens": [row["id"], 2], "unread": {"a": None}} for row in _rows()[:8]]

    def check(columns: list[str] | None, stream: bool, content: bytes) -> None:
        (path := folder / "rows.jsonl").write_bytes(content)
        found = read(fl.jsonl(path, columns, stream=stream))
        lines = [line for line in content.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip(b" \t")]
        assert len(found) == len(lines), f"it gave {len(found)} rows for {len(lines)} lines"
        for row, line in zip(found, lines):
            try:
                wanted = json.loads(line.strip(b" \t").decode("utf-8-sig"))
            except (ValueError, RecursionError):
                assert columns, "it read a line that is no JSON"  # pyarrow passes over a value that nobody reads
            else:
                expect(row, {name: wanted[name] for name in columns} if columns else wanted)

    for columns in None, ["id", "text", "weight", "flag", "tokens"], ["weight"]:
        for stream in False, True:
            yield Sample(files.json_lines(rows), mutations.of_text, functools.partial(check, columns, stream))
