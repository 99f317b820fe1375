"""With workers killed at any sample, the batches are those of torch's loader that lost none."""

import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_support as ts
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = [
    pytest.mark.usefixtures("warm_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:feedline", "ignore:.*fork"),
]

LENGTH = 24
SHARED = random.Random(4)


class Fuses:
    """Each kills the worker that first reads a certain sample for the nth time."""

    def __init__(self, folder=None, reads=()):
        self.folder, self.reads = folder, set(reads)

    def check(self, index):
        if self.folder is not None:
            with open(self.folder / str(index), "ab", buffering=0) as count:
                count.write(b".")
                if (index, count.tell()) in self.reads:
                    os.kill(os.getpid(), signal.SIGKILL)


class Noise:
    def __init__(self):
        self.rng, self.generator = np.random.default_rng(1), torch.Generator().manual_seed(2)

    def __call__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random(), SHARED.random()]
        extra = [torch.rand((), generator=self.generator).item() for _ in range(index % 3)]
        return np.array([index, *draws, sum(extra)])


class Augmented(data.Dataset):
    def __init__(self, fuses):
        self.fuses, self.transforms = fuses, [Noise()]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.fuses.check(index)
        return self.transforms[0](index)


class Counting(Augmented):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index), self.calls


class CountingInPlace(Augmented):
    def __init__(self, fuses):
        super().__init__(fuses)
        self.seen = {"calls": [0]}

    def __getitem__(self, index):
        self.seen["calls"][0] += 1
        return super().__getitem__(index), self.seen["calls"][0]


class Cycling(Augmented):
    def __init__(self, fuses):
        super().__init__(fuses)
        self.turns = iter(range(1000))

    def __getitem__(self, index):
        return super().__getitem__(index), next(self.turns)


class Saving(Counting):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class SeedingLate(Augmented):
    is_seeded = False

    def __getitem__(self, index):
        if not self.is_seeded:
            self.is_seeded, self.transforms[0].rng = True, np.random.default_rng(torch.initial_seed())
            random.seed(torch.initial_seed() + 1)
        return super().__getitem__(index)


class Stream(data.IterableDataset):
    def __init__(self, fuses):
        self.samples, self.rng = Augmented(fuses), np.random.default_rng(0)

    def part(self):
        info = data.get_worker_info()
        order = self.rng.permutation(LENGTH)[info.id :: info.num_workers].tolist()
        return order[: len(order) - 3 * info.id]

    def __iter__(self):
        for index in self.part():
            yield self.samples[index]


class Seeking(Stream):
    """It shuffles at its start, so that its own state is not enough to seek with."""

    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in self.part()[self.done :]:
            self.done += 1
            yield self.samples[index]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class MakingGeneratorLate(Stream):
    """As timm reads WebDataset: a worker makes its generator at its first sample, and keeps it for later passes."""

    def __iter__(self):
        if "late" not in vars(self):
            self.late = random.Random(data.get_worker_info().seed)
        for sample in super().__iter__():
            yield sample, self.late.random()


def seed_own(worker):
    np.random.seed(worker + torch.initial_seed() % 1000)


def epochs(kind, dataset, steps, **arguments):
    torch.manual_seed(3)
    shuffle = not isinstance(dataset, data.IterableDataset)
    loader = kind(dataset, shuffle=shuffle, **arguments)
    return [ts.plain(list(itertools.islice(loader, count))) for count in steps]


@pytest.mark.parametrize("kind", [Augmented, Counting, CountingInPlace, Cycling, Saving, SeedingLate, Stream, Seeking])
@pytest.mark.parametrize("method", ["fork", "spawn"])
@settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    kills=st.lists(st.tuples(st.integers(0, LENGTH - 1), st.integers(1, 3)), min_size=2, max_size=5),
    arguments=st.fixed_dictionaries(
        {
            "num_workers": st.sampled_from([2, 1, 3]),
            "batch_size": st.sampled_from([2, 3, None]),
            "persistent_workers": st.sampled_from([True, False]),
            "prefetch_factor": st.sampled_from([2, 1, 3]),
            "worker_init_fn": st.sampled_from([None, seed_own]),
        }
    ),
    first_steps=st.sampled_from([None, 2]),
)
def test_killed_workers_change_no_byte(kind, method, kills, arguments, first_steps):
    if issubclass(kind, Stream) and first_steps:  # once one has ended, torch's lead depends on timing
        arguments = {**arguments, "prefetch_factor": 1, "batch_size": None}
    steps = [first_steps, None, None]
    expected = epochs(data.DataLoader, kind(Fuses()), steps, multiprocessing_context="fork", **arguments)
    with tempfile.TemporaryDirectory() as folder:
        dataset = kind(Fuses(Path(folder), kills))
        assert epochs(DataLoader, dataset, steps, multiprocessing_context=method, **arguments) == expected


def test_a_generator_that_a_stream_made_for_itself_outlasts_a_kill_and_a_resume(tmp_path):
    arguments = {"num_workers": 2, "batch_size": 4, "persistent_workers": True, "multiprocessing_context": "fork"}
    expected = epochs(data.DataLoader, MakingGeneratorLate(Fuses()), [None] * 3, **arguments)
    torch.manual_seed(3)
    loader = DataLoader(MakingGeneratorLate(Fuses(tmp_path, [(index, 2) for index in range(3)])), **arguments)
    assert [ts.plain(list(loader)) for _ in range(2)] == expected[:2]
    assert loader.stats().restarts
    resumed = DataLoader(MakingGeneratorLate(Fuses()), **arguments)
    resumed.load_state_dict(loader.state_dict())
    assert ts.plain(list(resumed)) == expected[2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_is_a_child_to_multiprocessing(method):
    def ask(_):
        return multiprocessing.current_process().name, multiprocessing.parent_process() is not None

    names, have_parents = zip(*DataLoader(range(2), collate_fn=ask, num_workers=2, multiprocessing_context=method))
    assert (len({*names, "MainProcess"}), have_parents) == (3, (True, True))


def test_a_replacement_starts_from_the_last_saved_state(tmp_path):
    loader = DataLoader(Augmented(Fuses(tmp_path, [(20, 1)])), num_workers=2)
    assert (len(list(loader)), loader.stats().restarts) == (LENGTH, 1)
    assert [index for index in range(LENGTH) if (tmp_path / str(index)).stat().st_size > 1] == [20]


def test_a_kill_among_quick_batches(tmp_path):
    class Long(Augmented):
        def __len__(self):
            return 3000

    expected = epochs(data.DataLoader, Long(Fuses()), [None], num_workers=2, batch_size=2)
    dataset = Long(Fuses(tmp_path, [(index, 1) for index in range(0, 3000, 500)]))
    assert epochs(DataLoader, dataset, [None], num_workers=2, batch_size=2) == expected


def test_state_that_is_given_up_is_named(tmp_path, monkeypatch, caplog):
    for module in ("worker", "replay"):
        monkeypatch.setattr(f"feedline.torch.{module}.LONGEST_REPLAY", 0)
    loader = DataLoader(Counting(Fuses(tmp_path, [(9, 1)])), num_workers=1, multiprocessing_context="fork")
    assert [int(sample[0, 0]) for sample, _ in loader] == list(range(LENGTH))
    assert "`dataset.calls` changes" in caplog.text


def test_a_stream_that_does_not_repeat_itself_cannot_be_replayed(tmp_path):
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            for count, value in enumerate(np.random.default_rng().permutation(10_000)):
                Fuses(tmp_path, [(6, 1)]).check(count)
                yield value

    with pytest.raises(fl.WorkerCrashError, match="other batches when it was read again"):
        list(DataLoader(Unseeded(), 2, num_workers=1))


def test_a_lock_that_a_dead_worker_held_is_no_wait_for_the_others(tmp_path):
    lock = multiprocessing.Lock()

    def collate(indices):
        with lock:
            Fuses(tmp_path, [(3, 1)]).check(indices[0])
            time.sleep(0.01)
        return indices[0]

    loader = DataLoader(range(10), collate_fn=collate, num_workers=2, multiprocessing_context="fork")
    assert list(loader) == list(range(10))
    assert lock.acquire(block=False)
