"""A pipeline in the place of a dataset.

The DataLoader then only holds the options: an `fl.Loader` inside it runs the pipeline, with the loader's batching added
and each worker set up as one of torch's. Its state is nested in the DataLoader's.
"""

import itertools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import data

from feedline.arguments import whole_number
from feedline.engine import InnerLoader, Loader, Pipeline, traits_of, with_worker_setup
from feedline.errors import UsageError
from feedline.torch import stock
from feedline.torch.advice import warn
from feedline.torch.worker import WorkerSetup

_SAME_SEED = (
    "A sharded, random pipeline needs the same seed on every rank, or the ranks' parts would overlap: give its "
    "DataLoader generator=torch.Generator().manual_seed(0), with one number for all ranks."
)

_comparisons = itertools.count()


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
            "Call feedline.torch.install() or, with Accelerate, use feedline.torch.prepare(accelerator, loader)."
        )

    def __len__(self) -> int:
        return len(Loader(self.pipeline, workers=0, seed=0))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = whole_number("the epoch", epoch)


def set_up(
    loader: data.DataLoader[object],
    dataset: PipelineDataset,
    torch_iterator: stock.TorchIterator,
    state: dict[str, Any] | None,
    loader_for: Callable[[Pipeline, int, bool], InnerLoader],
) -> InnerLoader:
    """The inner loader, ready for the dataset's next epoch or for the rest of the one that `state` is of."""
    if torch_iterator.world > 1 and not dataset.dispatched and not traits_of(dataset.pipeline).sharded:
        warn(
            f"a framework can't put a DistributedSampler into a pipeline, so each of the {torch_iterator.world} "
            f"processes of this job reads all of {dataset.pipeline!r}. Unless you have given each its own part, add "
            '.shard(tail="drop") to it, or .shard(tail="keep") for evaluation.'
        )
    if dataset.seed is None:
        dataset.seed = choose_seed(loader, dataset, torch_iterator)
    inner = loader_for(pipeline_of(loader, dataset, torch_iterator.base_seed), dataset.seed, loader.persistent_workers)
    if state is not None:
        inner.load_state_dict(state)
    inner.set_epoch(dataset.epoch)
    dataset.epoch += 1
    return inner


def own_collate_fn(loader: data.DataLoader[object]) -> Callable[[Any], Any] | None:
    return None if loader.collate_fn in (data.default_collate, data.default_convert) else loader.collate_fn


def pipeline_of(loader: data.DataLoader[object], dataset: PipelineDataset, base_seed: int = 0) -> Pipeline:
    """The dataset's pipeline, with the loader's batching and its set-up of workers."""
    pipeline = dataset.pipeline
    function = own_collate_fn(loader)
    if loader.batch_size is not None:
        pipeline = pipeline.batch(loader.batch_size, loader.drop_last, function)
    elif function is not None:
        pipeline = pipeline.map(function)
    setup = WorkerSetup(None, loader.num_workers, base_seed, loader.worker_init_fn, stock.added_collators())
    return with_worker_setup(pipeline, "DataLoader()", setup.assume if loader.num_workers else None)


def choose_seed(loader: data.DataLoader[object], dataset: PipelineDataset, torch_iterator: stock.TorchIterator) -> int:
    """A sharded pipeline takes the number that the generator was seeded with, as ranks may have drawn unequally."""
    traits = traits_of(dataset.pipeline)
    if dataset.dispatched or not traits.needs_one_seed:
        return torch_iterator.base_seed
    if loader.generator is None and not traits.random:
        return 0
    seed, store = (loader.generator or torch.default_generator).initial_seed(), stock.job_store()
    if store is None and loader.generator is None:
        raise UsageError(f"without torch.distributed, the ranks can't compare their seeds. {_SAME_SEED}")
    if store is not None:  # the first to come leaves its seed, so no rank waits for another
        key = f"feedline/seed/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_comparisons)}"
        if (first := int(store.compare_set(key, "", str(seed)))) != seed:
            raise UsageError(
                f"rank {torch_iterator.rank} is seeded with {seed}, and another with {first}. {_SAME_SEED}"
            )
    return seed


def next_state(loader: data.DataLoader[object], dataset: PipelineDataset) -> dict[str, Any] | None:
    """That of a `Loader` which is about to begin the dataset's next epoch. None before it has a seed."""
    if dataset.seed is None:
        return None
    inner = Loader(pipeline_of(loader, dataset), workers=0, seed=dataset.seed)
    inner.set_epoch(dataset.epoch)
    return inner.state_dict()


def take_seed(loader: data.DataLoader[object], dataset: PipelineDataset, state: dict[str, Any] | None) -> None:
    """Raises if the state is of another pipeline."""
    inner = Loader(pipeline_of(loader, dataset), workers=0, seed=0)
    if state is not None:
        inner.load_state_dict(state)
    dataset.seed = None if state is None else inner.seed
