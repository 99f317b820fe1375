"""What the frameworks and the launchers of distributed jobs say about this process.

Launchers nest: SLURM may start mpirun or torchrun once on each node, and their ranks inherit its variables, which are
then about another process. So the innermost launcher is asked first.
"""

import os
import sys
from typing import NamedTuple

from feedline import frameworks
from feedline.errors import UsageError

Rank = tuple[int, int]  # and the number of ranks

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def framework_rank() -> Rank | None:
    """None unless a framework has joined a distributed job."""
    return next(filter(None, (framework.rank() for framework in frameworks.imported())), None)


def launched_rank() -> Rank | None:
    """None unless the launcher's variables are known to be about this program."""
    if _has("RANK", "WORLD_SIZE"):  # torchrun, Accelerate, DeepSpeed
        return _read_rank("RANK", "WORLD_SIZE")
    if _started_by_lightning():
        # It doesn't say how many ranks come before this node's.
        return _read_rank("LOCAL_RANK", "WORLD_SIZE") if _is_on_one_machine() else None
    if _has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return _read_rank("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # srun can set PMI's variables too, but only MPICH's and Intel's mpiexec set MPI_LOCALNRANKS.
    if _has("PMI_RANK", "PMI_SIZE") and (_has("MPI_LOCALNRANKS") or not _started_at_slurm_prompt()):
        return _read_rank("PMI_RANK", "PMI_SIZE")
    if _started_at_slurm_prompt():
        return None
    if _has("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        return _read_rank("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # An sbatch script is told the size of its job, but is one process until it calls srun.
    if _has("SLURM_PROCID", "SLURM_NTASKS") and os.environ.get("ENVIRONMENT") != "BATCH":
        return _read_rank("SLURM_PROCID", "SLURM_NTASKS")
    return None


class LocalRanks(NamedTuple):
    """The ranks of the job that run on this machine."""

    size: int
    may_be_bound: bool = False  # whether their launcher may have given each only some of the job's CPUs


def local_ranks() -> LocalRanks:
    """It decides only how many workers a rank starts, so where no launcher tells, it is an estimate."""
    if size := _number("LOCAL_WORLD_SIZE") or _number("LOCAL_SIZE"):  # torchrun's; DeepSpeed's
        return LocalRanks(size)
    if not _started_by_lightning():
        if size := _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _number("MPI_LOCALNRANKS") or _number("PMI_LOCAL_SIZE"):
            return LocalRanks(size, may_be_bound=True)
        if (size := _slurm_tasks_here()) > 1 and not _started_at_slurm_prompt():
            return LocalRanks(size, may_be_bound=True)
    # Lightning's launcher and `torch.multiprocessing.spawn` tell only the size of the whole job.
    _, world = framework_rank() or (0, _number("WORLD_SIZE") or 1)
    if world == 1 or _is_on_one_machine():
        return LocalRanks(world)
    gpus = max((framework.ranks_on_this_machine() for framework in frameworks.imported()), default=0)
    return LocalRanks(min(world, max(gpus, _number("LOCAL_RANK") + 1)))


def allocated_cpus() -> int:
    """Those that SLURM has given the job on this machine; 0 outside SLURM."""
    return _number("SLURM_CPUS_ON_NODE")


def _started_by_lightning() -> bool:
    return _has("NODE_RANK", "LOCAL_RANK", "WORLD_SIZE") and not _has("RANK")


def _is_on_one_machine() -> bool:
    return os.environ.get("MASTER_ADDR", "localhost") in _LOOPBACK


def _started_at_slurm_prompt() -> bool:
    """After `srun -n8 --pty bash`, a program that is typed in runs once, though the variables say task 0 of 8.

    An srun that is typed in there starts real tasks, which inherit the signs of the prompt. But their input is a pipe.
    """
    has_signs = _has("SLURM_PTY_PORT") or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if not has_signs or os.environ.get("SLURM_PROCID") != "0":
        return False
    if (_number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")) == 1:  # then the variables are right anyway
        return False
    task = _number("SLURM_TASK_PID")
    if task == os.getpid():  # srun has started this very process in each task
        return hasattr(sys, "ps1")  # and it is Python's own prompt
    try:
        return not os.readlink(f"/proc/{task}/fd/0").startswith("pipe:")
    except OSError:
        return True


def _slurm_tasks_here() -> int:
    """srun lists the tasks of each node, as in `4(x2),3`. 0 if srun didn't start this process."""
    node = _number("SLURM_NODEID")
    for entry in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        tasks, _, times = entry.removesuffix(")").partition("(x")
        node -= int(times) if times.isdecimal() else 1
        if node < 0 and tasks.isdecimal():
            return int(tasks)
    return 0


def _has(*names: str) -> bool:
    return all(name in os.environ for name in names)


def _number(name: str) -> int:
    """0 if the variable holds none."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _read_rank(rank_name: str, world_name: str) -> Rank:
    rank, world = os.environ[rank_name].strip(), os.environ[world_name].strip()
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise UsageError(f".shard() found {rank_name}={rank!r} and {world_name}={world!r}, which is no rank")
    return int(rank), int(world)
