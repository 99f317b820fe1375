"""A torch `DataLoader` as a pipeline with the same samples, batches and collation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils import data

import feedline.torch.loader  # noqa: F401  # its pickling rule lets workers do without torch
from feedline.pipeline.batching import Collation, Lookup
from feedline.pipeline.collate import collate as join_leaves
from feedline.pipeline.compiler import Compiler, Node
from feedline.pipeline.description import Pipeline
from feedline.pipeline.stacking import Allocate
from feedline.sources.objects import source
from feedline.torch import pipelines, plans
from feedline.torch.collation import _stack
from feedline.torch.worker import Identity

_SHUFFLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler  # they may draw any index


def pipeline_of(loader: data.DataLoader[Any], iterated: Pipeline) -> Pipeline:
    """`iterated` reads its dataset, if that is an iterable one."""
    dataset = loader.dataset
    if isinstance(dataset, pipelines.PipelineDataset):
        return pipelines.pipeline_of(loader, dataset)
    collate = None if pipelines.is_collated_by_default(loader) else loader.collate_fn
    samples = iterated if isinstance(dataset, data.IterableDataset) else None
    if loader.batch_size is None and loader.batch_sampler is not None:
        sampler = loader.batch_sampler
        batches = source(dataset, lambda epoch, rng: map(list, sampler))
        pipeline = batches._then("batch_sampler", _collated, collate)
    elif loader.batch_size is not None:
        pipeline = (samples or _sampled(loader)).batch(loader.batch_size, loader.drop_last)
        label, _, *sizes = pipeline._arguments
        pipeline = replace(pipeline, _arguments=(label, _collation(collate), *sizes))
    else:
        pipeline = samples or _sampled(loader)
        pipeline = pipeline if collate is None else pipeline.map(collate)
    if not loader.num_workers:
        return pipeline
    identity = plans.identify(loader, 0, dataset, loader.worker_init_fn)
    if samples is not None:  # one reader gets all of it
        identity = replace(identity, workers=1)
    return pipeline._then("DataLoader()", _set_up, identity)


def _sampled(loader: data.DataLoader[Any]) -> Pipeline:
    if type(loader.sampler) is data.SequentialSampler:
        return source(loader.dataset)
    if type(loader.sampler) in _SHUFFLERS:
        return source(loader.dataset).shuffle()
    sampler = loader.sampler
    return source(loader.dataset, lambda epoch, rng: sampler)


def _collation(collate: Any) -> Collation:
    class AsTorch(Collation):  # local, so that it travels by value and workers need not import this module
        """Refuses what torch's default does, such as None or a Pillow image."""

        def join(self, samples: Iterator[Any], capacity: int, allocate: Allocate) -> Any:
            return join_leaves(samples, capacity, None, allocate, _stack)

    return AsTorch() if collate is None else Collation(collate)


def _collated(compiler: Compiler, batches: Lookup, collate: Any) -> Node:
    batches.collation = _collation(compiler.root("collate_fn", collate))
    return batches


def _set_up(compiler: Compiler, node: Node, identity: Identity) -> Node:
    plans.set_up_by(compiler, identity)
    compiler.program.setup = lambda slot: identity.assume(slot % identity.workers)  # there may be more of ours
    return node
