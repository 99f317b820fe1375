"""How many workers `"auto"` means."""

import math
import os

from feedline import linux

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def cpu_share() -> int:
    """The CPUs that this process may use, shared equally with the other ranks of its job on this machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    name = next((name for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), None)
    ranks = max(1, int(os.environ[name])) if name else 1
    if name != _LOCAL_RANKS[0] and allowed < machine:
        ranks = 1  # SLURM and MPI have bound each rank to its own CPUs; torchrun does not
    return max(1, math.ceil(min(allowed, linux.cpu_quota())) // ranks)
