"""What this process may use of the machine, given the other ranks of its job."""

import math
import os
import sys

from feedline import linux
from feedline.order import launchers

_DESCRIPTORS = 8  # to allow for each worker, which holds three: the user's program needs the rest


def cpu_share() -> int:
    """An equal part of the job's CPUs on this machine, but no more than this process is bound to."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = launchers.local_ranks()
    common = allowed
    if ranks.may_be_bound:  # each to its own cores, or several to a socket, so `allowed` doesn't tell what all have
        common = max(allowed, launchers.allocated_cpus() or machine)
    return max(1, min(allowed, math.ceil(min(common, linux.cpu_quota())) // ranks.size))


def free_memory() -> float:
    return linux.free_memory() / launchers.local_ranks().size


def most_workers() -> int:
    if sys.platform == "win32":
        return 128  # select() takes 512 sockets
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS
