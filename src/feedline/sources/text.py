"""What the formats with a record to a line have in common: their encoding, and finding where each record ends."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.order.permutation import Positions
from feedline.sources.byte_views import BLOCK, Malformed, Window, check_not_compressed
from feedline.sources.files import File, LocalFile
from feedline.sources.framing import Format
from feedline.sources.rows import Record

LINE_END = r"(?:\r\n?|\n)"
_COUNTED_BYTES = 16 << 20  # an error further into a file isn't worth reading all before it to number its line


def line_ends(block: bytes) -> Positions:
    """Where each line ends, after its LF, CRLF or CR. What follows the last of them counts as a line."""
    codes = np.frombuffer(block, np.uint8)
    is_last = codes == ord("\n")
    if b"\r" in block:
        is_last[:-1] |= (codes[:-1] == ord("\r")) & ~is_last[1:]
    is_last[-1:] = True
    return np.flatnonzero(is_last) + 1


class Lines:
    """How a text falls into records. Those that hold nothing but the bytes in `filler` are blank."""

    filler = b" \t\r\n"
    record = re.compile(rf"[^\r\n]*+{LINE_END}".encode())

    def ends(self, block: bytes) -> Positions:
        """Of pieces that add up to the block. The last may be unfinished."""
        return line_ends(block)

    def split(self, block: bytes) -> list[bytes]:
        """Those pieces."""
        return [block[start:stop] for start, stop in itertools.pairwise([0, *self.ends(block).tolist()])]

    def are_filled(self, block: bytes, ends: Positions) -> NDArray[np.bool_]:
        """Which pieces aren't blank. Most show it by their first byte."""
        starts, is_filler = np.concatenate([[0], ends[:-1]]), np.zeros(256, np.bool_)
        is_filler[list(self.filler)] = True
        filled: NDArray[np.bool_] = ~is_filler[np.frombuffer(block, np.uint8)[starts]]
        doubtful = np.flatnonzero(~filled)
        spans = zip(starts[doubtful].tolist(), ends[doubtful].tolist())
        filled[doubtful] = [bool(block[start:stop].lstrip(self.filler)) for start, stop in spans]
        return filled

    def check_last(self, piece: bytes) -> None:
        """Raises if the file can't end like this."""


class Text(Format):
    """A record is a line with the blank ones before it."""

    def __init__(self, encoding: str, max_record_bytes: int) -> None:
        super().__init__(max_record_bytes)
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        if "\n".encode(self.encoding) != b"\n" or "2022" in self.encoding:
            self.recode_from, self.encoding = self.encoding, "utf-8"

    def text(self, data: Record) -> str:
        try:
            return str(data, self.encoding)
        except UnicodeDecodeError as error:
            around = error.object[max(0, error.start - 20) : error.end + 20]
            raise Malformed(
                f"it is not {self.encoding} text: {around!r}. Name its "
                'encoding, such as encoding="cp1252" (Excel\'s plain CSV) or encoding="utf-16" ("Unicode" on Windows).'
            ) from None

    def as_utf8(self, data: bytes) -> bytes | None:
        """For pyarrow. None if it is not text in this encoding."""
        if self.encoding == "utf-8" and data.isascii():
            return data
        try:
            text = str(data, self.encoding)
            return data if self.encoding == "utf-8" else text.encode()
        except UnicodeError:
            return None

    def head(self, window: Window, file: File) -> tuple[int, Any]:
        beginning = window.at(0, 64)
        check_not_compressed(beginning)
        if b"\0" in beginning.partition(b"\n")[0]:
            self.text(beginning)
            raise Malformed(f'it is binary, or needs encoding="utf-16-le" or the like: it begins {beginning[:16]!r}')
        return len(codecs.BOM_UTF8) * beginning.startswith(codecs.BOM_UTF8), None

    def scan_lines(self, window: Window, start: int, lines: Lines) -> Iterator[Positions]:
        """As `scan`. No array is empty."""
        at, size = start, min(BLOCK // 2, self.limit)
        while block := window.at(at, size):
            ends = lines.ends(block)
            if len(block) == size or len(ends) > 1:
                ends = ends[:-1]
            else:
                lines.check_last(block)
            if not len(ends):
                block = self.record_at(window, at, lines)
                ends = np.array([len(block)])
            found = at + ends[lines.are_filled(block, ends)]
            at += int(ends[-1])
            if (found[0] if len(found) else at) - start > self.limit:
                raise self.too_large()
            if len(found):
                yield found
                start = int(found[-1])

    def record_at(self, window: Window, start: int, lines: Lines) -> bytes:
        size = 0
        while size <= self.limit:
            size = min(max(2 * size, BLOCK), self.limit + 1)
            block = window.at(start, size)
            found = lines.record.match(block)
            if found and not (found.end() == size and block.endswith(b"\r")):  # its LF may be yet to come
                return found[0]
            if len(block) < size:
                lines.check_last(block)
                return block
        raise self.too_large()

    def place(self, file: File, number: int, offset: int) -> str:
        place = super().place(file, number, offset)
        if not isinstance(file, LocalFile) or offset > _COUNTED_BYTES or self.recode_from or self.compression(file):
            return place
        with open(file.path, "rb") as opened:
            before, record = opened.read(offset), opened.read(4096)
        before += record[: len(record) - len(record.lstrip())]
        breaks = before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")
        return f"{place}, line {breaks + 1}"


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
