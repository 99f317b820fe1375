"""Checks the length in a FLAC file's header, which no checksum covers. libsndfile stops reading there without a word.

The samples lie in frames. Each begins with its number and its length, and ends with a checksum. So the last one tells
how long the sound really is.
"""

import os
import re
from typing import IO

SIGNATURE = b"fLaC"

_SYNC = re.compile(rb"\xff\xf8(?=.{8})", re.DOTALL)
_MOST_FRAME_BYTES, _MOST_STARTS = 1 << 16, 16  # that are looked at
_SAMPLES = [0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << step for step in range(8))]  # of a frame, by its code
_STATED_IN_BYTES = {6: 1, 7: 2}  # with these codes, a frame's length follows its number


def check_length(file: IO[bytes], size: int) -> None:
    """Raises `ValueError` if the last frame ends after the samples that the header states."""
    file.seek(0)
    header = file.read(26)
    frame_samples, frame_bytes = int.from_bytes(header[10:12]), int.from_bytes(header[15:18])  # the most of each
    stated = int.from_bytes(header[21:26]) & (1 << 36) - 1
    if not stated or header[8:10] != header[10:12]:  # it was written to a pipe, or its frames differ in length
        return
    file.seek(max(0, size - min(frame_bytes or _MOST_FRAME_BYTES, _MOST_FRAME_BYTES)))
    tail = file.read()
    # Samples may look like the start of a frame. The checksums, which are slow, tell a true one.
    starts = [sync.start() for sync in _SYNC.finditer(tail)][-_MOST_STARTS:]
    ends = {start: _end_of(tail[start : start + 16], frame_samples) for start in starts}
    for start, end in reversed(ends.items()):
        if end > stated and _crc(tail[start:], 0x8005, 16) == 0 and _begins_at_zero(file):
            raise ValueError(f"it is damaged: its header states {stated:,} samples, and it has {end:,}")


def _begins_at_zero(file: IO[bytes]) -> bool:
    """A part that was copied out of a longer file keeps the numbers of its frames."""
    file.seek(len(SIGNATURE))
    while block := file.read(4):  # of metadata: a flag for the last one, a kind and a length
        file.seek(int.from_bytes(block[1:]), os.SEEK_CUR)
        if block[0] & 0x80:
            break
    return file.read(5)[4:] == b"\0"


def _end_of(header: bytes, frame_samples: int) -> int:
    """The number of the sample after a frame, or 0 if this is no frame's header."""
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # its number is coded as a character is in UTF-8
    number, at = header[4] & 0x7F >> ones, 4 + max(ones, 1)
    for byte in header[5:at]:
        number = number << 6 | byte & 0x3F
    code = header[2] >> 4
    extra = _STATED_IN_BYTES.get(code, 0)
    samples = _SAMPLES[code] or 1 + int.from_bytes(header[at : at + extra])
    rate_bytes = {12: 1, 13: 2, 14: 2}.get(header[2] & 0x0F, 0)
    if not code or _crc(header[: at + extra + rate_bytes + 1], 0x07, 8):
        return 0
    return number * frame_samples + samples


def _crc(data: bytes, polynomial: int, bits: int) -> int:
    """It is 0 for data that ends in its own checksum."""
    crc, top = 0, 1 << bits
    for byte in data:
        crc ^= byte << bits - 8
        for _ in range(8):
            crc <<= 1
            if crc & top:
                crc ^= top | polynomial
    return crc
