"""Checks the rate and the length in a FLAC file's header, which no checksum covers. libsndfile takes both on trust.

The samples lie in frames. Each begins with its number, its length and its rate, and ends with a checksum. So the first
one tells the true rate, and the last one how long the sound really is.
"""

import os
import re
from typing import IO, NamedTuple

SIGNATURE = b"fLaC"

_SYNC = re.compile(rb"\xff\xf8(?=.{8})", re.DOTALL)
_MOST_FRAME_BYTES, _MOST_STARTS = 1 << 16, 16  # that are looked at
_SAMPLES = [0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << step for step in range(8))]  # of a frame, by its code
_RATES = [0, 88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000, 0, 0, 0, 0]
_LENGTH_BYTES = {6: 1, 7: 2}  # with these codes, a frame's length follows its number
_RATE_BYTES_AND_UNIT = {12: (1, 1000), 13: (2, 1), 14: (2, 10)}  # and with these, its rate follows that
_HEAD_BYTES = 16  # of a frame, at most


class _Frame(NamedTuple):
    number: int
    samples: int
    rate: int  # 0 if it leaves that to the file's header


def start_of(file: IO[bytes]) -> int | None:
    """Where its signature lies, which some programs put behind an ID3 tag. None if it is no FLAC file."""
    file.seek(0)
    tag, start = file.read(10), 0
    if tag.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    file.seek(start)
    return start if file.read(4) == SIGNATURE else None


def check_header(file: IO[bytes], start: int, size: int) -> None:
    """Raises `ValueError` if the frames have another rate than the header states, or end at another sample."""
    file.seek(start)
    header = file.read(26)
    frame_samples, frame_bytes = int.from_bytes(header[10:12]), int.from_bytes(header[15:18])  # the most of each
    rate, stated = int.from_bytes(header[18:21]) >> 4, int.from_bytes(header[21:26]) & (1 << 36) - 1
    first = _first_frame(file, start)
    if first is None:  # the decoder will tell
        return
    if first.rate not in (0, rate):
        raise ValueError(f"it is damaged: its header states {rate:,} samples a second, and it has {first.rate:,}")
    if not stated or header[8:10] != header[10:12]:  # it was written to a pipe, or its frames differ in length
        return
    if first.number:  # a part that was copied out of a longer file keeps the numbers of its frames
        return
    file.seek(max(0, size - min(frame_bytes or _MOST_FRAME_BYTES, _MOST_FRAME_BYTES)))
    tail = file.read()
    # Samples may look like the start of a frame. The checksums, which are slow, tell a true one.
    for at in reversed([sync.start() for sync in _SYNC.finditer(tail)][-_MOST_STARTS:]):
        if frame := _parsed(tail[at : at + _HEAD_BYTES]):
            end = frame.number * frame_samples + frame.samples
            if end == stated:
                return
            if _crc(tail[at:], 0x8005, 16) == 0:
                raise ValueError(
                    f"it is cut off, damaged, or several files joined: its header states {stated:,} samples, and its "
                    f"last frame ends at {end:,}"
                )


def _first_frame(file: IO[bytes], start: int) -> _Frame | None:
    file.seek(start + len(SIGNATURE))
    while block := file.read(4):  # of metadata: a flag for the last one, a kind and a length
        file.seek(int.from_bytes(block[1:]), os.SEEK_CUR)
        if block[0] & 0x80:
            break
    head = file.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0")
    return _parsed(head) if head.startswith((b"\xff\xf8", b"\xff\xf9")) else None


def _parsed(head: bytes) -> _Frame | None:
    """None if these bytes begin no frame."""
    ones = 8 - (head[4] ^ 0xFF).bit_length()  # its number is coded as a character is in UTF-8
    number, at = head[4] & 0x7F >> ones, 4 + max(ones, 1)
    for byte in head[5:at]:
        number = number << 6 | byte & 0x3F
    length_code, rate_code = divmod(head[2], 16)
    length_bytes = _LENGTH_BYTES.get(length_code, 0)
    samples = _SAMPLES[length_code] or 1 + int.from_bytes(head[at : at + length_bytes])
    at += length_bytes
    rate_bytes, unit = _RATE_BYTES_AND_UNIT.get(rate_code, (0, 0))
    rate = _RATES[rate_code] or unit * int.from_bytes(head[at : at + rate_bytes])
    if not length_code or _crc(head[: at + rate_bytes + 1], 0x07, 8):
        return None
    return _Frame(number, samples, rate)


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
