"""The grammar of delimited text: where a row ends, and for the rows that pyarrow isn't given, its cells.

The `csv` module can't say at which byte a row ends, and its limit on a cell's size is shared by the whole process.
"""

import re

import numpy as np
from numpy.typing import NDArray

from feedline.order.permutation import Positions
from feedline.sources.byte_views import Malformed
from feedline.sources.text import LINE_END, Lines, excerpt, line_ends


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
        self._beside_quote = np.zeros(256, np.bool_)
        self._beside_quote[list(f"{delimiter}\r\n{quote or ''}".encode())] = True

    def ends(self, block: bytes) -> Positions:
        if self.quote is None or self.quote.encode() not in block:
            return line_ends(block)
        quotes = self.regular_quotes(np.frombuffer(block, np.uint8))
        if quotes is None:
            return np.cumsum(list(map(len, self._pieces.findall(block))), dtype=np.int64)
        ends = line_ends(block)
        is_outside = quotes.searchsorted(ends) % 2 == 0
        is_outside[-1] = True
        rows: Positions = ends[is_outside]
        return rows

    def regular_quotes(self, codes: NDArray[np.uint8]) -> Positions | None:
        """Where the quotes are, if each opens a cell, closes one or is doubled. Then they need only be counted."""
        if self.quote is None:
            return np.empty(0, np.int64)
        quotes = np.flatnonzero(codes == ord(self.quote))
        neighbours = quotes + 1
        neighbours[::2] -= 2
        return quotes if self._beside_quote[codes.take(neighbours, mode="clip")].all() else None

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
