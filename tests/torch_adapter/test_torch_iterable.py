"""An IterableDataset gives each item once, whether or not it shards itself, and however it does."""

import os
import random

import numpy as np
import pytest
import torch
import torch_support as ts
from support import error_text
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = [pytest.mark.usefixtures("warm_workers"), pytest.mark.filterwarnings("ignore:This DataLoader will")]

SHARD = None


def items(loader):
    return [item for batch in loader for item in batch.tolist()]


def seed_numpy(worker):
    np.random.seed(data.get_worker_info().seed % 2**32 + worker)


def open_a_file(worker):
    data.get_worker_info().dataset.file = open(__file__, "rb")  # noqa: SIM115


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("init", [None, seed_numpy, open_a_file])
def test_an_unsharded_dataset_gives_the_batches_of_no_workers(init, persistent):
    loader = DataLoader(ts.Unsharded(10), 4, num_workers=3, worker_init_fn=init, persistent_workers=persistent)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_dataset_that_shards_only_its_later_part():
    class Late(data.IterableDataset):
        def __iter__(self):
            yield from (-2, -1)
            info = data.get_worker_info()
            yield from range(info.id, 6, info.num_workers)

    loader = DataLoader(Late(), 3, num_workers=2, persistent_workers=True)
    assert items(loader) == items(loader) == list(range(-2, 6))


@pytest.mark.parametrize("place", ["module", "environment", "class", "closure", "generator"])
def test_a_shard_that_the_init_function_leaves_elsewhere(place):
    closure = []

    class Told(data.IterableDataset):
        shard = numbers = None

        def __iter__(self):
            told = [SHARD, os.environ.get("SHARD"), Told.shard, *closure, *(self.numbers or ())]
            return iter(range(int(next(each for each in told if each is not None)), 8, 2))

    dataset = Told()

    def init(worker):
        global SHARD
        if place == "module":
            SHARD = worker
        elif place == "environment":
            os.environ["SHARD"] = str(worker)
        elif place == "class":
            Told.shard = worker
        elif place == "closure":
            closure.append(worker)
        else:
            dataset.numbers = (each for each in [worker])

    loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=init)
    assert items(loader) == items(loader) == [0, 2, 1, 3, 4, 6, 5, 7]


class ShufflesThenShards(data.IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        order = list(range(30))
        (self.rng or random).shuffle(order)
        info = data.get_worker_info()
        return iter(order[info.id :: info.num_workers])


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("rng", [random.Random(0), np.random.default_rng(0), None], ids=["random", "numpy", "global"])
def test_workers_that_shuffle_alike_stay_alike(rng, persistent):
    def seed_alike(worker):
        random.seed(torch.initial_seed() - worker)

    init = seed_alike if rng is None else None
    loader = DataLoader(ShufflesThenShards(rng), 4, num_workers=2, worker_init_fn=init, persistent_workers=persistent)
    epochs = [items(loader) for _ in range(3)]
    assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_a_random_stream_is_the_same_for_any_number_of_workers():
    class Noise(data.IterableDataset):
        rng = np.random.default_rng(0)

        def __iter__(self):
            return ([random.random(), np.random.rand(), torch.rand(()), self.rng.random()] for _ in range(5))

    def two_epochs(workers):
        loader = DataLoader(Noise(), 2, num_workers=workers, generator=torch.Generator().manual_seed(0))
        return [ts.plain(list(loader)) for _ in range(2)]

    first, second = two_epochs(0)
    assert first != second
    assert two_epochs(2) == [first, second]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_array_that_is_filled_again_and_again(workers, size):
    class Refilling(data.IterableDataset):
        def __iter__(self):
            row = np.zeros(1)
            for row[0] in range(4):
                yield row

    assert torch.cat(list(DataLoader(Refilling(), size, num_workers=workers))).flatten().tolist() == [0, 1, 2, 3]


def test_an_error_is_never_the_end_of_the_data():
    class Failing(data.IterableDataset):
        def __iter__(self):
            yield from range(4)
            raise OSError("connection lost")

    batches = iter(DataLoader(Failing(), 2, num_workers=2))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="connection lost") as caught:
        next(batches)
    assert "Failing" in error_text(caught.value)


def test_a_reader_that_dies_is_an_error():
    class Dying(data.IterableDataset):
        def __iter__(self):
            yield 0
            os._exit(3)

    with pytest.raises(fl.WorkerCrashError, match="Dying"):
        list(DataLoader(Dying(), num_workers=1))
