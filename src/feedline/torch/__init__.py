"""feedline for PyTorch: a `DataLoader` that gives torch's own batches, on feedline's workers.

One batch's way, with workers:

1. `iter(loader)` gives an `iterator.LoaderIterator`. It opens the sampler and draws the base seed by torch's own code,
   which `stock.py` wraps.
2. `sampling.KeyQueue` draws the sampler's keys at the times when torch would.
3. `parallel.ParallelBatches` sends the keys of batch k, as a task, to worker k modulo their number.
4. There `worker.Worker` has a `fetching.Fetcher` call the dataset and collate. With the batch it returns a
   `StateUpdate`: what making it changed in the worker's generators and dataset (`dataset_state.py`).
5. `passes.Pass` hands the batch to the user, or raises or skips its errors.

The updates add up to a `replay.WorkerRecord`, from which a worker's replacement, or a resumed job, catches up. Without
workers, `inline.InlineBatches` takes the place of step 3, and calls the same `Fetcher` on the user's thread.
`checkpointer.py` is behind `state_dict`. A pipeline in the place of a dataset takes another way, in `pipelines.py`.

`special_cases/` is apart from all that. It has what any pipeline needs if its code uses torch.

The names here load on first use, so that `feedline run` can wait until the script imports torch.
"""

from typing import TYPE_CHECKING

from feedline.frameworks import names_on_first_use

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

__getattr__ = names_on_first_use(__name__, _HOMES, needs="torch")


def __dir__() -> list[str]:
    return __all__
