"""Lightning's fit loop, where it doesn't tell a loader all that an exact resume needs.

It loads no loader's state from a checkpoint at an epoch's end, nor if the trainer was asked for its number of steps
early. It never reads a pass to its end, and reads a loader that has no length one batch ahead. It offers no hook to a
loader, so the running loop is found on the stack.
"""

import sys
import traceback
from typing import Any

from torch.utils import data

from feedline.errors import CheckpointError, private
from feedline.lookahead import Prefetched, is_stateful
from feedline.torch.advice import warn
from feedline.torch.checkpointer import Checkpointer

_MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
_PRIVATE_NAMES = "_loaded_from_state_dict", "_combined_loader", "_combined_loader_states_to_load", "_data_fetcher"


def _bare(loader: Any) -> Any:
    return loader.loader if isinstance(loader, Prefetched) else loader


def training_on(loader: data.DataLoader[object]) -> Any:
    """The fit loop that is calling, if this is one of its training loaders."""
    if any(name in sys.modules for name in _MODULES):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            loop: Any = frame.f_locals.get("self") if frame.f_globals.get("__name__") in _MODULES else None
            if hasattr(loop, "epoch_loop"):
                package = frame.f_globals["__name__"].partition(".")[0]
                for name in _PRIVATE_NAMES:
                    private(loop, name, package)
                loaders = getattr(loop._combined_loader, "flattened", ())
                return loop if any(_bare(each) is loader for each in loaders) else None
    return None


def holds_a_batch(loader: data.DataLoader[object]) -> bool:
    """Whether Lightning has taken a batch that the model has yet to see."""
    return bool(getattr(getattr(training_on(loader), "_data_fetcher", None), "batches", ()))


def load_forgotten_states(loader: data.DataLoader[object], checkpointer: Checkpointer) -> None:
    loop = training_on(loader) if checkpointer.saves else None
    if loop is None or not loop._loaded_from_state_dict:
        return
    stateful = list(filter(is_stateful, loop._combined_loader.flattened))
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    for each, state in zip(stateful, states if len(states) == len(stateful) else ()):
        if isinstance(_bare(each), data.DataLoader) and hasattr(_bare(each), "_own_state"):
            try:
                each.load_state_dict(state)
            except CheckpointError as error:
                if loop.restarting:
                    raise
                # Lightning itself lets a new epoch begin on other data.
                warn(f"the loader starts afresh, as {error}")


def wants_batches(loader: data.DataLoader[object], checkpointer: Checkpointer) -> bool:
    """Put a loader that was just loaded where its consumer goes on. False if Lightning is in a spent epoch."""
    loop = training_on(loader) if checkpointer.just_loaded else None
    if loop is None or not loop._loaded_from_state_dict:
        checkpointer.follow_epochs(loader)
        return True
    batches = loop.epoch_loop.batch_progress
    if loop.restarting and batches.current.ready and not batches.is_last_batch:
        return True
    if checkpointer.loaded_position:
        checkpointer.leave_loaded_pass(loader)
    saved_in_last_step = loop.restarting and batches.total.completed < batches.total.processed
    if loop.restarting and batches.is_last_batch and not saved_in_last_step:
        return False
    # Lightning does this too, but only after it has made the iterator, which has drawn keys by then.
    module = next(sys.modules[name] for name in _MODULES if name in sys.modules)
    module._set_sampler_epoch(loader, loop.epoch_progress.current.processed + saved_in_last_step)
    return True
