"""A pipeline in the place of a dataset."""

import warnings
from typing import Any, NoReturn

from torch.utils import data

from feedline.engine.loader import Loader
from feedline.pipeline.compiler import Compiler, Node
from feedline.pipeline.description import Pipeline, whole_number
from feedline.torch import plans, stock
from feedline.torch.worker import Identity


class PipelineDataset(data.IterableDataset[Any]):
    """To a framework a pipeline is an iterable dataset, which has no sampler to replace.

    The seed and the epoch are kept here, because frameworks rebuild a loader around the same dataset.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.seed: int | None = None
        self.epoch = 0
        self.dispatched = False  # Accelerate reads it in one process, and deals the batches out

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "only feedline.torch.DataLoader can read a pipeline, and something has put another loader in its place. "
            "With Accelerate, use feedline.torch.prepare(accelerator, loader)."
        )

    def __len__(self) -> int:
        return len(Loader(self.pipeline, workers=0, seed=0))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole_number("the epoch", epoch)


def is_collated_by_default(loader: data.DataLoader[Any]) -> bool:
    return loader.collate_fn in (data.default_collate, data.default_convert)


def pipeline_of(loader: data.DataLoader[Any], dataset: PipelineDataset, draws: stock.Draws) -> Pipeline:
    """The dataset's pipeline, with the loader's batching and its set-up of workers."""
    pipeline = dataset.pipeline
    function = None if is_collated_by_default(loader) else loader.collate_fn
    if loader.batch_size is not None:
        pipeline = pipeline.batch(loader.batch_size, loader.drop_last, function)
    elif function is not None:
        pipeline = pipeline.map(function)

    return pipeline._then("DataLoader()", _set_up, plans.identify(loader, draws, None, loader.worker_init_fn))


def _set_up(compiler: Compiler, node: Node, identity: Identity) -> Node:
    plans.set_up_by(compiler, identity)
    return node


def warn_if_unsharded(dataset: PipelineDataset, world: int) -> None:
    if world > 1 and not dataset.dispatched and not getattr(dataset.pipeline._traits, "sharded", False):
        warnings.warn(
            f"feedline: a framework can't put a DistributedSampler into a pipeline, so each of the {world} processes "
            f"of this job reads all of {dataset.pipeline!r}. Unless you have given each its own part, do so, or pass "
            "DataLoader a map-style dataset.",
            RuntimeWarning,
            stacklevel=2,
        )
