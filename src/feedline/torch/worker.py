"""Makes a worker process look like one of torch's: its seeds, `get_worker_info` and `worker_init_fn`."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.torch.stand_ins import with_torch
from feedline.transport.generator_kinds import global_generators
from feedline.workers.crew import READERS


@dataclass(eq=False)
class Identity:
    """What each worker of a pass is told. It travels with the dataset, so `dataset` is the very one that is read."""

    dataset: Any
    workers: int
    base_seed: int
    init: Callable[[int], None] | None
    collators: dict[Any, Any]  # what the user has added to torch's `default_collate_fn_map`
    in_order: bool
    asked: bool = False  # the user's code has looked at the worker's number, or at how many there are
    alone: bool = False  # no other worker reads the data
    number: int = 0

    def take_turn(self, position: int) -> None:
        """Until it shows that it matters, any worker may make a batch, under the number that torch's would have."""
        if self.in_order and self.workers and self.init is None:
            self.number = position % self.workers

    def assume(self, slot: int) -> None:
        self.alone = slot >= READERS  # a pipeline's stream is read once, and must not take only one worker's part
        number = self.number = 0 if self.alone else slot % self.workers  # the commands may start more workers
        with_torch("identity", self._publish)
        self.seed(number)
        if self.init is not None:
            self.init(number)

    def seed(self, number: int) -> None:
        """Give the global generators the state that they have in torch's worker of this number."""
        random.seed(self.base_seed + number)
        high, low = divmod(self.base_seed, 1 << 32)
        np.random.seed(np.random.SeedSequence([number, low, high, 0]).generate_state(4))
        if (generator := global_generators()[2]) is not None:
            generator.manual_seed(self.base_seed + number)

    def _publish(self, data: Any) -> None:
        identity, state = self, data._utils.worker

        class WorkerInfo(state.WorkerInfo):  # type: ignore[misc,name-defined]
            def __getattribute__(self, name: str) -> Any:
                if name == "seed":
                    return identity.base_seed + identity.number
                if name not in ("id", "num_workers"):
                    return super().__getattribute__(name)
                identity.asked = True
                return identity.number if name == "id" else 1 if identity.alone else identity.workers

        state._worker_info = WorkerInfo(id=0, num_workers=0, seed=0, dataset=self.dataset)
        data._utils.collate.default_collate_fn_map.update({**_private_stacking(data), **self.collators})


@functools.cache
def _private_stacking(data: Any) -> dict[Any, Any]:
    """Where it finds worker info, `default_collate` stacks into /dev/shm, which is slow and may be small."""
    state, collate = data._utils.worker, data._utils.collate

    def stack(*arguments: Any, **options: Any) -> Any:
        info, state._worker_info = state._worker_info, None
        try:
            return collate.collate_tensor_fn(*arguments, **options)
        finally:
            state._worker_info = info

    return {collate.torch.Tensor: stack}


def unchanged(batch: Any) -> Any:
    return batch
