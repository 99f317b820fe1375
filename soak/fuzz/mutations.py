"""Random damage: to bytes, to text, and to the values in a JSON document."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Mutation = Callable[[random.Random, bytes], bytes]

_EXTREMES = [0, 1, 2, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]
_MARKS = ['"', '""', ",", ";", "\t", " ", "\n", "\r", "\r\n", "\\", "\0", "\ufeff", "\x0c", "\x85", "\u2028", "é"]
_MARKS += ["{", "}", "[", "]", ":", "0", "-", "+", ".", "e", "_", "x", "٣", "\\u", "\\ud800", '"id":1,', "sep=;\n"]
_MARKS += ["null", "NaN", "inf", "true", "1e999", "9" * 19, "9" * 5000, "[" * 5000]
_VALUES = [None, True, -1, 0, 1, 2, 7, 0.5, 2**31, 2**63, 10**30, "", "x", "O", [], [0], [[]], [1, 2, 3], {}, {"x": 0}]


def of_bytes(rng: random.Random, data: bytes) -> bytes:
    """Most changes keep the length, or everything behind them would be out of place and never be reached."""
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        if not changed:
            break
        at, length, roll = _place(rng, len(changed)), rng.choice([1, 2, 4, 8, 64, 512]), rng.random()
        if roll < 0.3:
            changed[at] ^= 1 << rng.randrange(8)
        elif roll < 0.6:
            width = rng.choice([1, 2, 4, 8])
            changed[at : at + width] = (rng.choice(_EXTREMES) % 256**width).to_bytes(
                width, rng.choice(["little", "big"])
            )
        elif roll < 0.75:
            changed[at : at + length] = rng.choice([bytes(length), rng.randbytes(length)])
        elif roll < 0.85:
            del changed[at : at + rng.choice([length, len(changed)])]
        else:
            other = _place(rng, len(changed))
            changed[at : at + rng.choice([0, length])] = changed[other : other + length]
    return bytes(changed)


def _place(rng: random.Random, size: int) -> int:
    """Headers and footers lie near the ends."""
    near = min(size - 1, int(rng.expovariate(1 / 100)))
    return rng.choice([near, size - 1 - near, rng.randrange(size), rng.randrange(size)])


def of_text(rng: random.Random, data: bytes) -> bytes:
    if rng.random() < 0.15:
        return of_bytes(rng, data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice(_MARKS).encode() + data[at + rng.choice([0, 0, 1, 2]) :]
    return data


def of_json(rng: random.Random, data: bytes) -> bytes:
    """It is still JSON, with one value replaced, dropped or repeated."""
    document = [json.loads(data)]
    places = list(_places(document))
    (holder, key), roll = rng.choice(places[1:]), rng.random()
    if roll < 0.15:
        del holder[key]
    elif roll < 0.25 and isinstance(holder, list):
        holder.insert(key, holder[key])
    elif roll < 0.5 and type(holder[key]) is int:
        holder[key] += rng.choice([-1, 1, 5, 1000])
    else:
        holder[key] = rng.choice(_VALUES)
    return json.dumps(document[0]).encode()


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys: Sequence[Any] = ()
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        yield from _places(value[key])
