"""Turns a DataLoader's arguments, as they are now, into work for the engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from feedline.pipeline.compiler import Compiler, Node, Plan
from feedline.pipeline.tasks import Stream
from feedline.tensors import is_plain_tensor, is_tensor
from feedline.torch import stock
from feedline.torch.conversion import as_default_collate
from feedline.torch.indexed import Fetch, Reading
from feedline.torch.iterable import Reader, only_seeds
from feedline.torch.worker import Identity, unchanged

Function = Callable[[Any], Any]


def collation_of(loader: data.DataLoader[Any]) -> tuple[Function | None, Function]:
    """What the worker calls, which is None for the default collation, and what finishes the batch here."""
    if loader.batch_sampler is None:
        by_default = loader.collate_fn is data.default_convert
        return (unchanged, data.default_convert) if by_default else (loader.collate_fn, unchanged)
    if loader.collate_fn is data.default_collate and not stock.added_collators():
        return None, as_default_collate
    return loader.collate_fn, unchanged


def identify(loader: data.DataLoader[Any], base_seed: int, dataset: Any, init: Any) -> Identity:
    init = init if loader.num_workers else None
    return Identity(dataset, loader.num_workers, base_seed, init, stock.added_collators(), loader.in_order)


def plan_for(loader: data.DataLoader[Any], draws: stock.Draws) -> Plan:
    compiler = Compiler()
    dataset, init = draws.dataset_and_init(loader)
    function = compiler.root("collate_fn", collation_of(loader)[0])
    identity = identify(
        loader, draws.base_seed, compiler.root("dataset", dataset), compiler.root("worker_init_fn", init)
    )
    if isinstance(dataset, data.IterableDataset):
        reader = Reader(identity, function, loader.batch_size, loader.drop_last, draws.since or 0)
        readers = max(1, loader.num_workers)
        stream = Stream(f"the batches of {type(dataset).__name__}", reader.open, readers, fresh=True)
        node: Node = compiler.add_stream(stream, 1, None, readers)
    else:
        set_up_by(compiler, identity)
        node = Fetch(identity, _reading(loader, function), function)
    return compiler.finish(node)


def set_up_by(compiler: Compiler, identity: Identity) -> None:
    if only_seeds(identity.init):  # each task is seeded anyway, and workers would have to import that framework
        identity.init = None
    if identity.workers:
        compiler.program.setup = identity.assume


def _reading(loader: data.DataLoader[Any], function: Function | None) -> Reading:
    if loader.batch_sampler is None:
        return "one key"
    dataset: Any = loader.dataset
    while type(dataset) is data.Subset:  # its `__getitems__` only passes the keys on
        dataset = dataset.dataset
    if function is None and type(dataset) is data.TensorDataset and all(map(is_plain_tensor, dataset.tensors)):
        return "rows of tensors"
    return "__getitems__" if getattr(dataset, "__getitems__", None) else "key by key"


def hears_of_epochs(dataset: Any) -> bool:
    """Whether it changes even in torch's persistent workers: through a shared tensor, or as a DataPipe's seed does."""
    waiting, seen = [dataset], set()
    for part in waiting:
        if isinstance(part, data.IterDataPipe) or (is_tensor(part) and part.is_cpu and part.is_shared()):
            return True
        if id(part) not in seen:  # a dataset may hold a subset of itself
            seen.add(id(part))
            joined = isinstance(part, data.ConcatDataset | data.ChainDataset)
            inner = part.datasets if joined else getattr(part, "__dict__", {}).values()
            waiting += (each for each in inner if joined or isinstance(each, torch.Tensor | data.Dataset))
    return False
