"""Chooses the number of workers and the prefetch. A pure function of measurements: it reads no clock and no file.

`tune` takes one stretch's measurements and gives the setting for the next, by three rules:

- If the consumer waited and the workers were busy, the pool grows to the size that fills the cores. For workers that
  compute, that is one for each core. For workers that mostly wait, it is many.
- A step past the cores is a *trial*. If tasks then got slower, all were waiting for one thing, such as a disk, and only
  the workers that paid are kept. Without that, a slow server would get the largest pool there can be.
- If the consumer has not waited for a while, the pool shrinks to twice what it needs.

Free memory bounds every step.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from feedline.ops.stream import OPEN_SHARDS

PREFETCH = 256 << 20  # bytes, to begin with

_STARVED = 0.03  # the share of its time for which a consumer must wait before anything grows
_COMPUTING = 0.85  # the share of their time for which workers must want a CPU to count as computing
_STRIDE = 8  # the most by which one step multiplies the pool
_PER_CORE, _MOST = 64, 512
_GUESSED_WORKER = 256 << 20  # bytes, until one has been measured
_MOST_PREFETCH = 2 << 30
_CALM = 2.0  # seconds without waiting before the first shrink
_DELAY = 10.0  # seconds before a step that didn't pay is first tried again


class Machine(NamedTuple):
    """This loader's share of it."""

    cores: int
    free_bytes: float = math.inf  # negative if the limit is close
    worker_bytes: float | None = None
    most: int = _MOST  # for want of descriptors, or because its code overlaps its own calls


class Measured(NamedTuple):
    """One stretch of a pass, at one setting."""

    seconds: float
    waited: float  # the share of them for which the consumer did
    busy: float  # how many workers had a task, on average
    needed: float  # how many it takes, on average, to keep up with what the consumer took
    task_seconds: float  # without its waits for a CPU, which are long while other workers start
    computing: float  # the share of those that a worker would spend on a CPU, if it had one to itself
    reading_computing: float = 1  # the same for the readers of streams
    held_back: bool = False  # workers stood idle because the prefetch was full

    @property
    def rate(self) -> float:
        return self.busy / self.task_seconds


@dataclass(frozen=True)
class Setting:
    """What the tuner has chosen, and its memory."""

    workers: int
    readers: int
    prefetch_bytes: int
    # The rest is what the tuner remembers.
    trial: tuple[int, float] | None = None  # the workers and the rate before a step past the cores
    ceiling: int = _MOST  # more than this didn't pay, as of `rested` seconds ago
    rested: float = 0
    delay: float = _DELAY / 2  # after which the ceiling is lifted; each trial that fails doubles it
    calm: float = 0  # seconds since the consumer last waited
    worked: float = 0  # seconds of work that it took in that time
    patience: float = _CALM  # the calm that it takes to shrink
    shrunk: bool = False  # the last change was down


def first_setting(machine: Machine) -> Setting:
    """A worker for each core, if memory allows."""
    room = machine.free_bytes / _GUESSED_WORKER
    workers = int(max(1, min(machine.cores, room)))
    return Setting(workers, workers, int(max(1 << 20, min(PREFETCH, machine.free_bytes / 4))))


def tune(setting: Setting, measured: Measured, machine: Machine) -> Setting:
    setting = _judged(setting, measured)
    setting = _grown(setting, measured, machine) if measured.waited > _STARVED else _shrunk(setting, measured)
    most = _most(setting, machine)
    workers = max(1, min(setting.workers, most, math.ceil(1.5 * _to_fill(machine.cores, measured.computing) - 0.5)))
    if measured.computing >= _COMPUTING:
        workers = min(workers, machine.cores)
    readers = max(1, min(_to_fill(machine.cores, measured.reading_computing), most, OPEN_SHARDS))
    return replace(setting, workers=workers, readers=readers, prefetch_bytes=_prefetch(setting, measured, machine))


def _to_fill(cores: int, computing: float) -> int:
    """How many workers it takes to keep the cores busy."""
    return cores if computing >= _COMPUTING else math.ceil(cores / max(computing, 1e-4))


def _most(setting: Setting, machine: Machine) -> int:
    """The most workers that the machine has room for."""
    if machine.worker_bytes is None:
        by_memory = max(machine.cores, min(_STRIDE * machine.cores, 32))
    else:  # half of what is free may go to new workers, and all that is lacking comes from the old
        spare = machine.free_bytes / (2 if machine.free_bytes > 0 else 1)
        by_memory = setting.workers + math.floor(min(spare / machine.worker_bytes, _MOST))
    return min(by_memory, machine.most, _PER_CORE * machine.cores, max(_MOST, machine.cores))


def _judged(setting: Setting, measured: Measured) -> Setting:
    """Workers that wait may all be waiting for one thing, such as a disk. Then keep only as many as paid."""
    if setting.trial is None:
        rested = setting.rested + measured.seconds
        return replace(setting, rested=rested, ceiling=_MOST if rested > setting.delay else setting.ceiling)
    before, rate = setting.trial
    if not measured.waited:  # it has caught up, so its rate is the consumer's
        return replace(setting, trial=None)
    gain = measured.rate / rate
    slower = measured.busy / before / gain  # each task, than before
    if slower < 1.25 and (gain > 1.05 or measured.busy < 0.9 * setting.workers):
        return replace(setting, trial=None)
    paid = min(setting.workers, math.ceil(before * gain * 1.25)) if gain > 1.05 else before
    return replace(setting, workers=paid, trial=None, ceiling=paid, rested=0, delay=2 * setting.delay)


def _grown(setting: Setting, measured: Measured, machine: Machine) -> Setting:
    setting, now = replace(setting, calm=0, worked=0), setting.workers
    if measured.busy < 0.7 * now:  # more workers would only stand idle too
        return setting
    wanted = min(_to_fill(machine.cores, measured.computing), max(machine.cores, min(_STRIDE * now, setting.ceiling)))
    if (workers := min(wanted, _most(setting, machine))) <= now:
        return setting
    trial = (now, measured.rate) if workers > machine.cores else None
    patience = setting.patience * (4 if setting.shrunk else 1)  # or it would shrink and grow with every epoch
    return replace(setting, workers=workers, trial=trial, patience=patience, shrunk=False)


def _shrunk(setting: Setting, measured: Measured) -> Setting:
    calm, worked = setting.calm + measured.seconds, setting.worked + measured.needed * measured.seconds
    if calm < setting.patience:
        return replace(setting, calm=calm, worked=worked)
    workers = min(setting.workers, max(1, math.ceil(2 * worked / calm)))  # twice the need, for the slow samples
    return replace(setting, workers=workers, calm=0, worked=0, shrunk=setting.shrunk or workers < setting.workers)


def _prefetch(setting: Setting, measured: Measured, machine: Machine) -> int:
    """Doubled while it keeps workers idle and the consumer waiting; halved when memory runs out."""
    now = setting.prefetch_bytes
    if machine.free_bytes < 0:
        return max(1 << 20, now // 2)
    starved = measured.held_back and measured.waited > _STARVED and measured.busy < 0.9 * setting.workers
    return min(2 * now, _MOST_PREFETCH) if starved and machine.free_bytes > 4 * now else now
