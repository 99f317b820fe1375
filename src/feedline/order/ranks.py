"""Which process of its job this one is."""

from typing import NamedTuple

from feedline.errors import UsageError
from feedline.order import launchers


class ShardSpec(NamedTuple):
    """This rank gets every `world`th element, after `offset` that were dealt before."""

    rank: int = 0
    world: int = 1
    offset: int = 0

    def position(self, own: int) -> int:
        """In the unsharded order."""
        return self.offset + own * self.world + self.rank


WHOLE = ShardSpec()
outside_a_job: ShardSpec | None = None  # the command line sets it


def find_shard_spec() -> ShardSpec:
    """A framework that is up knows better than the launcher, which may have started one process for many devices."""
    for ask in (launchers.framework_rank, launchers.launched_rank):
        if (found := ask()) is not None:
            return ShardSpec(*found)
    if outside_a_job is not None:
        return outside_a_job
    raise UsageError(
        ".shard() can't tell which rank this process is. Start the job with torchrun, srun or mpirun, initialise "
        "torch.distributed or jax.distributed first, or say which: .shard(rank=0, world=1, tail=...)."
    )
