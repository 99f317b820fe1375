"""The pipeline for the rest of an epoch, when a job resumes with other ranks or another batch size.

The maps, batches and takes at the end of a pipeline only make steps of *samples*, so a `Remainder` counts those. The
samples are then dealt anew, under the same last operators, in one of three ways:

- If they come from `.shard`, the earlier ranks had simply taken the first ones between them. Where those read shards
  of their own, `ops/shard.py` reads them all again.
- If they can seek, the pipeline is copied for each earlier rank, and what the copies had left is sharded anew.
- Otherwise the ranks can't change, and each passes over those that it has had.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple, Self

from feedline.errors import CheckpointError
from feedline.ops.cache import Cache
from feedline.ops.redealing import Job
from feedline.ops.remainder import Remaining, Resumed, under_steps
from feedline.ops.shard import SequentialShard, Shard, deals_whole_shards
from feedline.ops.take import Take
from feedline.order.blocks import NEWEST, Order
from feedline.order.ranks import ShardSpec
from feedline.plan.compiler import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import inputs_of, operator_of, rebuilt, traits_of
from feedline.tasks.bookmarks import Bookmark

_SIZE = re.compile(r"^(batch|take)\(\d+")


class Remainder(NamedTuple):
    """`world` ranks began the epoch and took `done` samples each. Later jobs took `offset` more between them."""

    world: int
    done: int
    offset: int = 0
    later: tuple[Job, ...] = ()  # each job that had another number of ranks than the one before, from its offset
    own: bool = False  # the samples are not dealt anew: each rank goes on with its own
    origin: Bookmark | None = None  # a short cut through the samples, if they are a stream

    def after(self, done: int, world: int, next_world: int) -> Self:
        """Once `world` ranks have taken `done` more each, and `next_world` are to go on."""
        if self.done or self.offset or self.later:
            rest = self._replace(offset=self.offset + done * world)
        else:
            rest = self._replace(done=done)
        return rest if world == next_world else rest._replace(later=(*rest.later, Job(rest.offset, next_world)))

    def to_json(self) -> list[Any]:
        later = [list(job) for job in self.later]
        return [self.world, self.done, self.offset, later, self.own, self.origin and self.origin.to_json()]

    @classmethod
    def from_json(cls, value: list[Any]) -> Self:
        """Format 1 has only the first three."""
        rest = cls(*value)
        later = tuple(Job(*job) for job in rest.later)
        numbers = [*rest[:3], *(number for job in later for number in job)]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError(value)
        return rest._replace(later=later, origin=rest.origin and Bookmark.from_json(rest.origin))


def _split(pipeline: Pipeline, order: Order) -> tuple[Pipeline, list[Pipeline]]:
    """The samples, and the pipelines that then make steps of them, from the first to the last."""
    steps = []
    # In version 1 of the order, what a `.take` had left was dealt anew, in whole batches.
    while operator_of(pipeline).takes() is not None or (isinstance(operator_of(pipeline), Take) and order.version > 1):
        steps.append(pipeline)
        [pipeline] = inputs_of(pipeline)
    return pipeline, steps[::-1]


def step_size(pipeline: Pipeline, order: Order = NEWEST) -> int:
    """How many samples go into each of the pipeline's elements."""
    size = 1
    for step in _split(pipeline, order)[1]:
        size *= operator_of(step).takes() or 1
    return size


def outline_of_samples(pipeline: Pipeline) -> str:
    """What a state knows the pipeline by: its outline, without the sizes that may change."""
    samples, steps = _split(pipeline, NEWEST)
    names = (_SIZE.sub(r"\1(n", operator_of(step).state_name()) for step in steps)
    return ".".join([samples._outline(portable=True), *names])


def can_deal_anew(pipeline: Pipeline, plan: Plan, order: Order, earlier_world: int) -> bool:
    """Whether the rest of an epoch can go to any number of ranks, from a short cut that the state has."""
    if plan.seekable:
        return True
    shard, way = operator_of(_split(pipeline, order)[0]), under_steps(plan.root)
    if order.version == 1 or not (isinstance(shard, Shard) and len(way) > 1 and isinstance(way[-2], SequentialShard)):
        return False
    return not deals_whole_shards(way[-1], shard.even, earlier_world)


def ends_in_shard(pipeline: Pipeline, order: Order) -> bool:
    """If so, the rest of an epoch can go to any number of ranks, if only by a replay."""
    return order.version > 1 and isinstance(operator_of(_split(pipeline, order)[0]), Shard)


def remainder_of(pipeline: Pipeline, remainder: Remainder, shard_spec: ShardSpec, order: Order) -> Pipeline:
    """The part of the remainder that `shard_spec` gives this rank."""
    samples, steps = _split(pipeline, order)
    rest = _samples_left(samples, remainder, shard_spec)
    # A take counts from the start of the epoch, as if this job's steps had taken all the samples that are gone.
    gone = (remainder.done * remainder.world + remainder.offset) // shard_spec.world
    for step in steps:
        operator = operator_of(step)
        gone //= operator.takes() or 1
        if isinstance(operator, Take):
            operator = replace(operator, count=max(0, operator.count - gone))
        rest = rebuilt(step, operator, [rest])
    return rest


def _samples_left(samples: Pipeline, remainder: Remainder, shard_spec: ShardSpec) -> Pipeline:
    operator, (world, done, offset, later, own, origin) = operator_of(samples), remainder
    if own:
        return rebuilt(samples, Resumed("the rest", done, origin), [samples])
    first = done * world if isinstance(operator, Shard) else 0
    jobs = Job(0, world), *(job._replace(start=first + job.start) for job in later)
    given = shard_spec._replace(offset=first + offset)
    if isinstance(operator, Shard):
        return rebuilt(samples, replace(operator, given=given, jobs=jobs, origin=origin, done=done))
    ranks = [_as_rank(samples, ShardSpec(rank, world)) for rank in range(world)]
    remaining = Pipeline(Remaining("the rest", done), tuple(ranks))
    return rebuilt(samples, Shard("shard", given, traits_of(samples).even, False, jobs), [remaining])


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
