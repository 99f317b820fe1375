"""Workers that are started anew for each snapshot: by a fork of the user's process, or clean.

That is how `fl.Forked` and torch's loader work. Each pass has a pool of its own, so what must outlast a pass is kept
here: which way workers start, the spawner, and the spare buffers.
"""

import dataclasses
import os
import weakref
from collections.abc import Callable

from feedline.arguments import whole_number
from feedline.tasks.program import Program
from feedline.workers.pool import Snapshot, WorkerPool
from feedline.workers.processes import ProcessPool, launcher
from feedline.workers.snapshots import PickledSnapshot

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Forked:
    """`workers=fl.Forked(n)`: `n` processes that are forks of this one, made when a pass begins.

    They see everything that this process holds, and nothing is pickled. If a fork deadlocks before the loader's first
    batch, clean workers take over.

    Args:
        count: The number of processes, at least 1.
    """

    count: int

    def __post_init__(self) -> None:
        whole_number("the number of forked workers", self.count, least=1)
        if not hasattr(os, "fork"):
            raise ValueError(f"this system can't fork: give workers={self.count} for clean processes")


class FreshWorkers:
    """Makes a loader's pools, one for each snapshot, and remembers which way they start.

    Args:
        count: The workers in each pool.
        forks: Begin with forks. Once that has failed, all later pools are clean.
        sees_gpus: Clean workers keep the GPUs of the user's process, as torch's do.
    """

    def __init__(self, count: int, forks: bool, sees_gpus: bool = False) -> None:
        self.count, self._forks, self._sees_gpus = count, forks, sees_gpus
        self._spare_buffers: dict[int, dict[int, list[memoryview]]] = {}
        self._spawner: weakref.finalize[..., FreshWorkers] | None = None

    def pool(self) -> WorkerPool:
        """The pool for the next snapshot."""
        if self._forks:
            from feedline.workers.forked import ForkedPool  # which Windows can't import

            return ForkedPool(self.count, self.turn_clean, self._spare_buffers)
        if self._spawner is None or not self._spawner.alive:
            spawner = launcher()
            spawner.acquire()  # so that it keeps its imports from pass to pass
            self._spawner = weakref.finalize(self, spawner.release, False)
        return _CleanPool(self)

    def turn_clean(self, shipped: PickledSnapshot) -> PickledSnapshot:
        """From now on, workers are clean. Gives the snapshot as they are to get it."""
        self._forks = False
        if not self._sees_gpus:
            return shipped
        variables = {name: value for name, value in shipped.environment.variables.items() if name not in _GPU_VARIABLES}
        variables |= {name: os.environ[name] for name in _GPU_VARIABLES if name in os.environ}
        return dataclasses.replace(shipped, environment=shipped.environment._replace(variables=variables))

    def close(self) -> None:
        """Let go of what was kept between passes."""
        self._spare_buffers.clear()
        if self._spawner is not None and self._spawner.detach():
            launcher().release(True)


class _CleanPool(ProcessPool):
    serves_one_snapshot = True

    def __init__(self, origin: FreshWorkers) -> None:
        super().__init__(origin.count)
        self._origin = origin

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        shipped = super().snapshot(program, settle)
        assert isinstance(shipped, PickledSnapshot)
        return self._origin.turn_clean(shipped)
