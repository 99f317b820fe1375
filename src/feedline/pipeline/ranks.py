"""Which process of its job this one is."""

import os
import sys
from typing import NamedTuple

from feedline.errors import UsageError

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Deal(NamedTuple):
    """This rank gets every `world`th element, after `offset` that were dealt before."""

    rank: int = 0
    world: int = 1
    offset: int = 0

    def position(self, own: int) -> int:
        """In the unsharded order."""
        return self.offset + own * self.world + self.rank


WHOLE = Deal()
outside_a_job: Deal | None = None  # the command line sets it


def find_deal() -> Deal:
    """A framework that is up knows better than the launcher, which may have started one process for many devices."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return Deal(torch.get_rank(), torch.get_world_size())
    if jax is not None and jax.distributed.is_initialized():
        return Deal(jax.process_index(), jax.process_count())
    # An sbatch script is told the size of its job, but is one process until it calls srun.
    in_batch_script = os.environ.get("ENVIRONMENT") == "BATCH"
    for names in _LAUNCHERS[: -1 if in_batch_script else None]:
        if all(name in os.environ for name in names):
            rank, world = (os.environ[name].strip() for name in names)
            if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
                raise UsageError(f".shard() found {names[0]}={rank!r} and {names[1]}={world!r}, which is no rank")
            return Deal(int(rank), int(world))
    if outside_a_job is not None:
        return outside_a_job
    raise UsageError(
        ".shard() can't tell which rank this process is. Start the job with torchrun, srun or mpirun, initialise "
        "torch.distributed or jax.distributed first, or say which: .shard(rank=0, world=1, tail=...)."
    )
