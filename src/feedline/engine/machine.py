"""What this process may use of the machine, given the other ranks of its job."""

import math
import os
import sys

from feedline import linux

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_DESCRIPTORS = 8  # to allow for each worker, which holds three: the user's program needs the rest


def _local_ranks() -> tuple[str | None, int]:
    name = next((name for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), None)
    return name, max(1, int(os.environ[name])) if name else 1


def cpu_share() -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    name, ranks = _local_ranks()
    if name != _LOCAL_RANKS[0] and allowed < machine:
        ranks = 1  # SLURM and MPI have bound each rank to its own CPUs; torchrun does not
    return max(1, math.ceil(min(allowed, linux.cpu_quota())) // ranks)


def free_memory() -> float:
    return linux.free_memory() / _local_ranks()[1]


def most_workers() -> int:
    if sys.platform == "win32":
        return 128  # select() takes 512 sockets
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS
