"""Warns, once for each loader, where workers are seen to repeat each other. They do so in torch too."""

from feedline.torch import stored
from feedline.torch.advice import warn
from feedline.torch.dataset_state import NOT_GENERATORS
from feedline.torch.fetching import FetchSpec
from feedline.torch.messages import StateUpdate

_GLOBALS = {"random": "random", "numpy": "numpy.random", "torch": "torch.default_generator"}


class DuplicateWatch:
    """Compares what the workers' first batches were, and which generators they drew from."""

    def __init__(self, warns: bool = True) -> None:
        self._first: dict[int, StateUpdate] = {}  # of each worker's first batch in the loader's first pass
        self._warns = warns

    def is_unwanted(self, worker: int, update: StateUpdate, spec: FetchSpec) -> bool:
        """Hears of a worker's first batch of a pass. Never, as torch gives what workers repeat."""
        if self._warns and worker not in self._first:
            others = list(self._first.values())
            self._first[worker] = update
            if text := _same_batch(update, others, spec) if spec.is_stream else _same_draws(update, others):
                self._warns = False
                warn(text)
        return False


def _same_batch(update: StateUpdate, others: list[StateUpdate], spec: FetchSpec) -> str | None:
    """A stream's generators are often alike on purpose, to shuffle alike and then split, so only its batches tell."""
    if update.digest is None or not any(update.digest == other.digest for other in others):
        return None
    return (
        f"two workers gave the same first batch of {spec.name}. As in torch, each worker reads all of an iterable "
        "dataset that doesn't split itself by get_worker_info(), so every sample comes once for each worker. To read "
        "it once, use DataLoader(fl.stream(lambda: dataset), ...)."
    )


def _same_draws(update: StateUpdate, others: list[StateUpdate]) -> str | None:
    for path, state in (update.changes or {}).items():
        is_generator = path not in NOT_GENERATORS and type(state) is not int
        if is_generator and any(stored.same(state, (other.changes or {}).get(path)) for other in others):
            return (
                f"the workers draw the same random numbers from `{_GLOBALS.get(path, path)}`. As in torch, each has a "
                "copy of it in the same state. For fresh draws in every worker and epoch, use "
                "DataLoader(fl.source(dataset), ...)."
            )
    return None
