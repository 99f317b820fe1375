"""The grammar of delimited text.

The `csv` module can't say at which byte a row ends, and its limit on a cell's size is shared by the whole process.
"""

import itertools
import re
from collections.abc import Iterator

from feedline.sources.byte_views import Malformed
from feedline.sources.text import LINE_END, Lines, excerpt

ROW_END = "\0"  # follows each of the records that are split together


class Dialect(Lines):
    """A cell is quoted only if it begins with the quote, after any spaces. Inside it, a quote is written twice."""

    def __init__(self, delimiter: str, quote: str | None, keeps_empty_rows: bool = False) -> None:
        """A line of bare delimiters is blank, or with `keeps_empty_rows`, a record."""
        self.delimiter, self.quote = delimiter, quote
        self.filler = Lines.filler + delimiter.encode()
        if keeps_empty_rows:
            self.filler = self.filler.replace(delimiter.encode(), b"")
        mark, gap = re.escape(delimiter), "" if delimiter == " " else " *+"
        spaces = self.filler.decode().replace("\r\n", "")
        self._blank_lines = re.compile(rf"(?:[{re.escape(spaces)}]*+[\r\n])*+")
        if quote is not None:
            q = re.escape(quote)
            inside, opening, bare = f"(?:[^{q}]++|{q}{q})*+", gap + q, rf"[^{mark}\r\n]*+"
            loose_cell = f"(?:{opening}{inside}{q}|(?!{opening})){bare}"
            row = f"{loose_cell}(?:{mark}{loose_cell})*+"
            self.record, self._last = re.compile(f"{row}{LINE_END}".encode()), re.compile(f"{row}{LINE_END}?".encode())
            self._pieces = re.compile(f"{row}{LINE_END}|(?s:.+)".encode())
            self._cell = re.compile(f"(?:{opening}({inside}){q}{gap}|(?!{opening})({bare})){mark}|((?s:.+))")

    def split(self, block: bytes) -> list[bytes]:
        if self.quote is None or self.quote.encode() not in block:
            return super().split(block)
        return self._pieces.findall(block)

    def check_last(self, piece: bytes) -> None:
        if self.quote is not None and not self._last.fullmatch(piece):
            raise Malformed(
                "it opens a quote that is never closed: the file is truncated, or its quotes are plain text "
                "and it needs quote=None"
            )

    def blank_lines(self, text: str) -> str:
        """Those that the text begins with."""
        found = self._blank_lines.match(text)
        return found[0] if found else ""

    def cells(self, record: str) -> list[str]:
        """Without the spaces around cells, but for those inside quotes."""
        row = record[len(self.blank_lines(record)) :].rstrip("\r\n")
        if self.quote is None or self.quote not in row:
            cells = row.split(self.delimiter)
            return [cell.strip(" ") for cell in cells] if " " in row else cells
        found = self._cell.findall(row + self.delimiter)
        if found[-1][2]:
            raise Malformed(
                f"text follows the closing quote of a cell: {excerpt(found[-1][2][:-1])}. "
                "A quote inside a quoted cell must be written twice; if quotes are plain text, pass quote=None."
            )
        return [quoted.replace(2 * self.quote, self.quote) or bare.strip(" ") for quoted, bare, _ in found]

    def columns(self, records: str, rows: int, width: int) -> list[list[str]] | None:
        """The same cells for many records in a few calls, or None if any has a blank line or anything amiss."""
        mark, quote = self.delimiter, self.quote
        if records.count(ROW_END) != rows:
            return None
        pieces = records.split(quote) if quote and quote in records else [records]
        bare = (quote or "").join(pieces[::2])  # one quote stands for each quoted stretch
        if "\r" in bare:
            bare = bare.replace("\r\n", "\n")
        flat = bare.replace("\n" + ROW_END, mark + ROW_END + mark)
        cells, are_lines = flat.split(mark)[:-1], len(flat) - len(bare) == rows and not ("\n" in flat or "\r" in flat)
        if not are_lines or cells[width :: width + 1] != [ROW_END] * rows:
            return None
        if " " in bare:
            cells = list(map(str.strip, cells, itertools.repeat(" ")))
        if quote and len(pieces) > 1:
            quoted = iter(pieces[1::2])
            cells = [next(quoted) if cell == quote else _unquoted(cell, quote, quoted) if quote in cell else cell
                     for cell in cells]  # fmt: skip
            if next(quoted, None) is not None:
                return None
        return [cells[place :: width + 1] for place in range(width)]


def _unquoted(cell: str, quote: str, quoted: Iterator[str]) -> str:
    """A cell with doubled quotes. One with text outside its quotes takes no stretch, so some are left over."""
    return cell if cell.strip(quote) else quote.join(itertools.islice(quoted, len(cell)))
