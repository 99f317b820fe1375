"""Accelerate's `prepare`, without losing feedline."""

from collections.abc import Mapping
from typing import Any

from torch.utils import data

from feedline.engine import Loader
from feedline.errors import private
from feedline.lookahead import Prefetched, Received
from feedline.torch.loader import DataLoader
from feedline.torch.pipelines import PipelineDataset


def prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
    """`accelerator.prepare(*objects)`, with every DataLoader among them, also one prepared before, run by feedline.

    Sharding, device placement and `gather_for_metrics` remain Accelerate's. A pipeline is read by the main process and
    dealt out. Load a state after this call, and pass the result of `skip_first_batches` through it too.

    Args:
        accelerator: An `accelerate.Accelerator`.
        *objects: Models, optimizers, loaders and so on. They are returned in this order.
        **options: Those of `accelerator.prepare`.
    """
    if any(isinstance(each, Loader | Prefetched) for each in objects):
        raise TypeError(
            "Accelerate shards only a DataLoader: prepare a feedline.torch.DataLoader, which takes a pipeline too. "
            "The prepared loader puts batches on the device itself."
        )
    inputs = [_as_stock(each) if _is_bare_loader(each) else each for each in objects]
    fresh = [index for index, each in enumerate(objects) if _wrapper_of(each) is None]
    results = list(objects)
    if fresh:
        prepared = accelerator.prepare(*(inputs[index] for index in fresh), **options)
        for index, result in zip(fresh, prepared if len(fresh) > 1 else [prepared]):
            results[index] = result
    for original, result in zip(objects, results):
        if (wrapper := _wrapper_of(result)) is not None:
            _take_over(wrapper, original)
    return results[0] if len(results) == 1 else tuple(results)


def _wrapper_of(loader: Any) -> Any:
    """The object of Accelerate's that holds the real loader, if this is one or, on XLA, holds one."""
    for candidate in (loader, getattr(loader, "__dict__", {}).get("_loader")):
        if "base_dataloader" in getattr(candidate, "__dict__", ()):
            return candidate
    return None


def _is_bare_loader(each: Any) -> bool:
    return issubclass(type(each), DataLoader)  # a wrapper lies about its `__class__`


def _recast(kind: type, *states: dict[str, Any]) -> Any:
    loader: Any = object.__new__(kind)
    for state in states:
        vars(loader).update(state)
    return loader


def _as_stock(loader: DataLoader[Any]) -> Any:
    return _recast(data.DataLoader, loader.__getstate__())


def _take_over(wrapper: Any, original: Any) -> None:
    """Keep the wrapper, with its sharding and its moves to the device, and change the loader inside it."""
    base = wrapper.base_dataloader
    if isinstance(base, DataLoader):
        return
    if type(base) is not data.DataLoader:
        raise ValueError("feedline can't stand in for a StatefulDataLoader: set use_stateful_dataloader=False")
    if isinstance(base.dataset, PipelineDataset):
        base.dataset.dispatched = _dispatches(wrapper)
    elif isinstance(getattr(base.dataset, "dataset", None), PipelineDataset):
        raise ValueError("Accelerate can share a pipeline out only by dispatching: leave dispatch_batches unset")
    model = original if _is_bare_loader(original) else DataLoader(base.dataset, None)
    wrapper.base_dataloader = _recast(type(model), model.__getstate__(), vars(base) | {"_iterator": None})
    _WrapperState(wrapper)


class _WrapperState:
    """Takes over the wrapper's `state_dict` and `load_state_dict`. It reads ahead, and counts the epochs itself."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        private(wrapper, "_update_state_dict", "accelerate")
        wrapper.base_dataloader._runtime.checkpointer.synchronised.append(vars(wrapper).get("synchronized_generator"))
        vars(wrapper).update(_update_state_dict=self._note, state_dict=self._save, load_state_dict=self._load)

    def _note(self) -> None:
        """The wrapper calls this before each read. A dispatcher reads a batch for every process in each step."""
        wrapper, loader = self._wrapper, self._wrapper.base_dataloader
        deals = _dispatches(wrapper) and not (wrapper.split_batches or getattr(wrapper, "submesh_tp", None))
        point = loader._own_state()
        if point.position % (wrapper.state.num_processes if deals else 1) == 0:
            loader._state_source = Received(point)

    def _save(self) -> dict[str, Any]:
        wrapper = self._wrapper
        in_last_step = wrapper.gradient_state.active_dataloader is wrapper and wrapper.end_of_dataloader
        return {**wrapper.base_dataloader.state_dict(), "iteration": wrapper.iteration + in_last_step}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._wrapper.base_dataloader.load_state_dict(state)
        self._wrapper.iteration = state.get("iteration", self._wrapper.iteration)


def _dispatches(wrapper: Any) -> bool:
    return type(wrapper).__name__ == "DataLoaderDispatcher"
