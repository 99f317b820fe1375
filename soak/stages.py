"""The user's code of the generated pipelines. Workers import this module, so it stays light."""

import asyncio
import faulthandler
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

SHOW_STACKS = signal.SIGURG  # which feedline leaves alone, and other processes ignore
STARTED = "soak worker"  # the name of a process that has got as far as the user's code

# On import, which is the one thing that happens both in the soak and in its workers.
faulthandler.register(SHOW_STACKS)


def show_start(soak: int, *_: object) -> None:
    """Tells the saboteur that this worker's start is over, after which `timeout` applies to it."""
    if os.getpid() != soak:
        Path("/proc/self/comm").write_text(STARTED)


def announced(readers: Path, elements: Iterable[int], seconds: float) -> Iterable[int]:
    """Records which process reads a stream: only that one's death may end a pass."""
    with readers.open("a") as file:
        print(os.getpid(), file=file)
    return (dawdle(x, seconds) for x in elements)


def dawdle(x: int, seconds: float) -> int:
    """Uneven, so that results come out of order."""
    if seconds and x % 3 == 0:
        time.sleep(3 * seconds)
    return x


async def doze(x: int, seconds: float) -> int:
    await asyncio.sleep(seconds * (x % 5))
    return x


def wait_or_compute(x: int, seconds: float) -> int:
    """Waiting makes the tuner start workers, and computing makes it retire them."""
    if x < 600:
        time.sleep(seconds)
    else:
        end = time.thread_time() + seconds / 8
        while time.thread_time() < end:
            pass
    return x


def inflate(x: int, width: int) -> dict[str, Any]:
    return {"id": x, "name": str(x), "large": np.arange(width, dtype=np.int64) + x, "small": np.float32([x, -x])}
