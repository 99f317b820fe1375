"""The pipeline for the rest of an epoch, when a job resumes with another number of ranks.

Each of the earlier ranks had taken equally many elements. So the pipeline is copied once for each of them, what the
copies had left is interleaved, and that is sharded anew. The maps and batches at the end stay where they are, after the
new shard, which is why a position is counted in the elements that go into them.
"""

from dataclasses import replace

from feedline.errors import CheckpointError
from feedline.ops.cache import Cache
from feedline.ops.remainder import Remainder, Remaining
from feedline.ops.shard import Shard
from feedline.order.ranks import ShardSpec
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import inputs_of, operator_of, rebuilt, traits_of


def remainder_of(pipeline: Pipeline, remainder: Remainder, shard_spec: ShardSpec) -> Pipeline:
    """The part of the remainder that `shard_spec` gives this rank."""
    operator, even = operator_of(pipeline), traits_of(pipeline).even
    if operator.takes() is not None:
        return rebuilt(pipeline, inputs=[remainder_of(inputs_of(pipeline)[0], remainder, shard_spec)])
    if isinstance(operator, Shard):  # then the ranks had simply taken the first elements between them
        taken = remainder.done * remainder.world + remainder.offset
        return rebuilt(pipeline, replace(operator, given=shard_spec._replace(offset=taken)))
    ranks = [_as_rank(pipeline, ShardSpec(rank, remainder.world)) for rank in range(remainder.world)]
    remaining = Pipeline(Remaining("the rest", remainder.done), tuple(ranks))
    shard = Shard("shard", shard_spec._replace(offset=remainder.offset), even, fragile=False)
    return rebuilt(pipeline, shard, [remaining])


def step_size(pipeline: Pipeline) -> int:
    """How many of the elements that `remainder_of` deals out go into each of the pipeline's own."""
    takes = operator_of(pipeline).takes()
    return 1 if takes is None else takes * step_size(inputs_of(pipeline)[0])


def _as_rank(pipeline: Pipeline, shard_spec: ShardSpec) -> Pipeline:
    """The pipeline as an earlier rank had it. What comes before a shard is the same object for all ranks."""
    operator = operator_of(pipeline)
    if isinstance(operator, Shard):
        return rebuilt(pipeline, replace(operator, given=shard_spec))
    if isinstance(operator, Cache) and operator.sharded:
        raise CheckpointError(
            f"{operator.label} holds one rank's part, so the rest of this epoch can't be dealt anew. Resume with "
            f"{shard_spec.world} ranks, or from the end of an epoch."
        )
    return rebuilt(pipeline, inputs=[_as_rank(each, shard_spec) for each in inputs_of(pipeline)])
