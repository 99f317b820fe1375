"""How much a loader may have under way. With `workers="auto"`, the autoscaler changes it while passes run."""

from dataclasses import dataclass

from feedline.engine.tuner import PREFETCH


@dataclass
class Capacity:
    """Only the thread that drives writes to it."""

    workers: int  # 0 runs nothing ahead of the consumer
    readers: int  # the workers that hold the iterators of streams
    prefetch_bytes: int = PREFETCH  # unless the user has given a budget
    held_back: bool = False  # set by a pass when `prefetch_bytes` is what keeps it from sending more tasks
    cores: int | None = None  # if the pool is tuned: workers beyond this many were the autoscaler's idea
