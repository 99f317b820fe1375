"""`feedline.torch.DataLoader` under faults, against what torch's own loader gives in peace."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

import feedline.torch
from soak import stages
from soak.cases import Case, Epoch, Setting, Step, digest, start_hook


def _sample(number: int, width: int, seconds: float) -> dict[str, Any]:
    """It draws from all three global generators, which a worker's replacement must get back."""
    draws = torch.tensor([random.random(), np.random.random(), torch.rand(()).item()])
    return {"id": stages.dawdle(number, seconds), "draws": draws, "large": torch.arange(width) + number}


@dataclass
class Indexed(data.Dataset):
    count: int
    width: int
    seconds: float

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _sample(index, self.width, self.seconds)


class OwnGenerator(Indexed):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rng = np.random.default_rng(5)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**super().__getitem__(index), "own": self.rng.random()}


@dataclass
class Stream(data.IterableDataset):
    """The workers' shares are uneven, so that they end at different times."""

    count: int
    width: int
    seconds: float

    def _share(self) -> range:
        worker = data.get_worker_info()
        return range(worker.id, self.count // (1 + worker.id), worker.num_workers)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (_sample(number, self.width, self.seconds) for number in self._share())


class SeekingStream(Stream):
    given = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number in self._share()[self.given :]:
            self.given += 1
            yield _sample(number, self.width, self.seconds)
        self.given = 0

    def state_dict(self) -> dict[str, int]:
        return {"given": self.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.given = state["given"]


@dataclass
class Torch(Case):
    dataset: type
    count: int
    width: int
    seconds: float
    seed: int

    epochs_are_independent = False  # the generators run on
    goes_on_after_ctrl_c = False

    def loader(self) -> Any:
        dataset = self.dataset(self.count, self.width, self.seconds)
        return feedline.torch.DataLoader(dataset, generator=torch.Generator().manual_seed(self.seed), **self.options)

    def expected(self) -> list[Epoch]:
        options = {**self.options, "multiprocessing_context": "fork", "timeout": 0, "collate_fn": _as_arrays}
        dataset = self.dataset(self.count, self.width, 0)
        stock = data.DataLoader(dataset, generator=torch.Generator().manual_seed(self.seed), **options)
        return [Epoch(number, None, list(map(_step, stock))) for number in range(self.epochs)]


def _as_arrays(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """torch sends tensors through a socket in the temporary folder, and hangs if that one's path is long."""
    return {name: tensor.numpy() for name, tensor in data.default_collate(samples).items()}


def _step(arrays: dict[str, Any]) -> Step:
    return Step(digest({name: torch.from_numpy(array) for name, array in arrays.items()}), None)


def generate(rng: random.Random, setting: Setting) -> Case:
    dataset = rng.choice([Indexed, Indexed, OwnGenerator, Stream, SeekingStream])
    options = {
        "num_workers": rng.choice([1, 2, 2, 3]),
        "batch_size": rng.choice([1, 4, 9]),
        "shuffle": issubclass(dataset, Indexed) and rng.random() < 0.7,
        "drop_last": rng.random() < 0.3,
        "persistent_workers": rng.random() < 0.4,
        "prefetch_factor": rng.choice([1, 2, 4]),
        "multiprocessing_context": "spawn" if rng.random() < 0.1 else "fork",  # a spawner takes seconds to load torch
        "timeout": setting.timeout,
        "worker_init_fn": start_hook(setting),
    }
    return Torch(
        setting.folder,
        options,
        epochs=rng.randint(1, 3),
        dataset=dataset,
        count=rng.choice([1, 30, 60, 150]),
        width=rng.choice([1, 700, 20_000]),
        seconds=rng.choice([0, 0.001]),
        seed=rng.randrange(1000),
    )
