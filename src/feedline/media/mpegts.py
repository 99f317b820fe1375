"""Walks an MPEG-TS file. FFmpeg drops a frame whose header is damaged, or joins it to the one before, without a word.

A file is packets of one size. Each names its stream, and has a counter that goes round from 0 to 15 in that stream. A
flag marks those in which a frame's header begins.
"""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

_BYTES, _SYNC = 188, 0x47
_PREFIXES = (0, 4)  # Blu-ray discs and camcorders put a time before each packet.
# A start code, a kind of stream, a length, and flags that begin with the bits 10. The rest may lie in the next packet.
_HEADER = re.compile(rb"\0\0\x01[\xbd-\xff]..[\x80-\xbf]|.{1,6}\Z", re.DOTALL)


def prefix_bytes(file: IO[bytes]) -> int | None:
    """How many bytes come before each packet, or None if the file has another format."""
    file.seek(0)
    head = file.read(3 * (_BYTES + max(_PREFIXES)))
    return next((prefix for prefix in _PREFIXES if head[prefix :: _BYTES + prefix][:3] == bytes([_SYNC] * 3)), None)


def count_frames(file: IO[bytes], prefix: int, stream_id: int) -> int:
    """How many frames this stream has at least. Raises `ValueError` if a packet or a frame's header is damaged."""
    timed, untimed, states_lengths = 0, 0, False
    for header in _headers(file, prefix, stream_id):
        if not _HEADER.match(header):
            raise ValueError(f"it is damaged before byte {file.tell():,}")
        if header[7:8] >= b"\x80":  # It gives a time, which it may only if a frame begins after it.
            timed += 1
            states_lengths |= any(header[4:6])
        else:
            untimed += 1
    # A header without a time continues a frame that is too long for its stated length, or is this writer's habit.
    # If it is neither, it has lost its time.
    if untimed == 1 and not states_lengths:
        return timed + 1
    return timed


def _headers(file: IO[bytes], prefix: int, stream_id: int) -> Iterator[bytes]:
    """Checks the counters on the way, since FFmpeg reports only some of their gaps."""
    stride, latest = prefix + _BYTES, np.zeros(0, np.uint8)
    file.seek(0)
    while block := file.read(4096 * stride):
        if len(block) % stride or block[prefix::stride].strip(bytes([_SYNC])):
            raise ValueError(f"it is cut off or damaged before byte {file.tell():,}")
        packets = np.frombuffer(block, np.uint8).reshape(-1, stride)[:, prefix:]
        ids = (packets[:, 1] & 0x1F).astype(np.uint16) << 8 | packets[:, 2]
        packets = packets[ids == stream_id]
        flags = packets[:, 3]
        counters = np.concatenate([latest, flags & 0x0F])
        steps = np.diff(counters) & 0x0F
        has_options, has_content = flags & 0x20 > 0, flags & 0x10 > 0
        restarts = has_options & (packets[:, 4] > 0) & (packets[:, 5] & 0x80 > 0)  # The writer announces a gap.
        followers = slice(len(packets) - len(steps), None)  # all but the file's first
        if ((steps != has_content[followers]) & ~restarts[followers]).any():
            raise ValueError(f"it is damaged: packets are missing before byte {file.tell():,}")
        latest = counters[-1:]
        for packet in map(bytes, packets[has_content & (packets[:, 1] & 0x40 > 0)]):
            yield packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
