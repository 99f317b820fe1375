"""A torch `DataLoader` as a pipeline with the same samples, batches and collation."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from feedline.cli.rewriting import collated
from feedline.data.copying import copy_value
from feedline.data.stacking import Allocate
from feedline.plan.pipeline import Pipeline
from feedline.sources.objects import source
from feedline.tasks.batching import Collation
from feedline.torch import pipelines
from feedline.torch.collation import DefaultCollation

_SHUFFLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler  # they may draw any index


def pipeline_of(loader: data.DataLoader[Any], iterated: Pipeline) -> Pipeline:
    """`iterated` reads its dataset, if that is an iterable one."""
    dataset = loader.dataset
    if isinstance(dataset, pipelines.PipelineDataset):
        return pipelines.pipeline_of(loader, dataset)
    pipeline = _batches(loader, iterated)
    return pipelines.on_workers_of(loader, 0, dataset, pipeline) if loader.num_workers else pipeline


def _batches(loader: data.DataLoader[Any], iterated: Pipeline) -> Pipeline:
    function, sampler = pipelines.own_collate_fn(loader), loader.batch_sampler
    if loader.batch_size is None and sampler is not None:
        return collated(source(loader.dataset, lambda epoch, rng: map(list, sampler)), _collation(function))
    samples = iterated if isinstance(loader.dataset, data.IterableDataset) else _sampled(loader)
    if loader.batch_size is not None:
        return collated(samples.batch(loader.batch_size, loader.drop_last), _collation(function))
    return samples if function is None else samples.map(function)


def _sampled(loader: data.DataLoader[Any]) -> Pipeline:
    if type(loader.sampler) is data.SequentialSampler:
        return source(loader.dataset)
    if type(loader.sampler) in _SHUFFLERS:
        return source(loader.dataset).shuffle()
    sampler = loader.sampler
    return source(loader.dataset, lambda epoch, rng: sampler)


def _collation(function: Any) -> Collation:
    class AsTorch(Collation):  # local, so that it travels by value and workers need not import this module
        """Refuses what torch's default does, such as None or a Pillow image."""

        def join(self, samples: Iterator[Any], capacity: int, allocate: Allocate, stable: bool) -> Any:
            return DefaultCollation(in_worker=False)(list(map(copy_value, samples)), None)

    return AsTorch() if function is None else Collation(function)
