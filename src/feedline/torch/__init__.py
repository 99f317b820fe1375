"""feedline for PyTorch: a `DataLoader` that gives torch's own batches, on feedline's workers.

One batch's way, with workers:

1. `iterator.Batches` is what `iter(loader)` gives. It opens the sampler and draws the seed by torch's code (`stock`).
2. `sampling.Keys` draws the sampler's keys when torch would, and `dealing.Dealer` orders batch k from worker k modulo
   their number, through the engine.
3. In the worker, `worker.Worker` has `fetching.Reader` make the batch, and notes what that changed (`dataset_state`).
4. Those notes add up to a `replay.Record` for each worker, from which a replacement, or a resumed job, catches up.

Without workers, `inline.Inline` calls the same `Reader` on the user's thread. `progress` and `checkpoint` save and load
the place. The names here load on first use, so that `feedline run` can wait until the script imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import require

if TYPE_CHECKING:
    from feedline.torch.accelerator import prepare
    from feedline.torch.devices import prefetch
    from feedline.torch.loader import DataLoader
    from feedline.torch.patching import install, uninstall

__all__ = ["DataLoader", "install", "prefetch", "prepare", "uninstall"]

_HOMES = {
    "DataLoader": "loader",
    "install": "patching",
    "prefetch": "devices",
    "prepare": "accelerator",
    "uninstall": "patching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torch", "torch")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
