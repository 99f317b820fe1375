"""Each framework is imported once, by a script that runs the commands on several targets."""

import importlib.util

import pytest

RUNNER = """
import sys
from argparse import Namespace
from feedline.cli import check, profile, targets

def found(value, limit=None, workers=1):
    options = Namespace(once=False, limit=limit, timeout=None, workers=workers, allow_nan=False)
    report = check.run(targets._target_of(value), options)
    assert report.repeats, report.to_text()
    causes = report.causes.values()
    return {cause.kind: sorted(sample for sample, _ in cause.samples) for cause in causes}, report.samples

def profiles(value):
    options = Namespace(seconds=0.05, workers=[1], timeout=None, trace=None)
    return all(trial.batches_per_second for trial in profile.run(targets._target_of(value), options).trials)
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


@needs("torch")
def test_torch_loaders(run_script):
    run_script(
        RUNNER
        + """
import os, time
import torch
from torch.utils import data
import feedline as fl
import feedline.torch

class Signals(data.Dataset):
    scale = None

    def __len__(self):
        return 10

    def __getitem__(self, i):
        return torch.full((3 if i == 4 else 2,), float("nan") if i == 9 else self.scale, dtype=torch.bfloat16), i

class Split(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return (torch.tensor(1.0) / i for i in range(info.id, 6, info.num_workers))

def init(worker):
    data.get_worker_info().dataset.scale = 1.0

def pad(samples):
    return torch.nn.utils.rnn.pad_sequence([signal for signal, _ in samples])

options = {"num_workers": 2, "worker_init_fn": init}
keep = fl.Loader(fl.source([0]).map(lambda x: torch.zeros(1)), workers=1)  # so that later workers have torch at once
list(keep)
stock = data.DataLoader(Signals(), 4, shuffle=True, drop_last=True, **options)
assert found(stock) == ({"shape": [4], "nonfinite": [9]}, 10)
ours = feedline.torch.DataLoader(Signals(), batch_sampler=[[9, 4], [1]], collate_fn=pad, **options)
assert found(ours) == ({"nonfinite": [9]}, 3)
assert profiles(ours)
sampler = data.SubsetRandomSampler([0, 1, 9])
assert found(data.DataLoader(Signals(), 2, sampler=sampler, **options)) == ({"nonfinite": [9]}, 3)
assert found(data.DataLoader([None, None], 2))[0] == {"error": [[0, 1]]}
assert found(data.DataLoader([{"name": "a"}, {"name": "b"}], 2)) == ({}, 2)
assert found(data.DataLoader(Split(), 2, num_workers=2)) == ({"nonfinite": [0]}, 6)
assert found(feedline.torch.DataLoader(fl.source([1, 0]).map(lambda x: 1 // x), 2)) == ({"error": [1]}, 2)

class Image(torch.Tensor):
    pass

class Crops(Signals):
    def __getitem__(self, i):
        return [{"image": (torch.ones(2) / i).as_subclass(Image)} for _ in range(2)]

assert found(data.DataLoader(Crops(), 5, collate_fn=len)) == ({"nonfinite": [0]}, 10)

class Fatal(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, i):
        return os._exit(3) if i in (2, 7) else 1 // (i != 4)

# One rank's sampler would hide samples, and the last of them would be dropped.
part = data.DistributedSampler(Fatal(), 3, 0)
assert found(data.DataLoader(Fatal(), 2, sampler=part, drop_last=True), workers=None) == (
    {"crash": [2, 7], "error": [4]}, 9
)
assert found(data.DataLoader(Split(), 2, num_workers=2), workers=None)[1] == 6
assert found(data.DataLoader([0.0, float("inf")], None)) == ({"nonfinite": [1]}, 2)

class Breaks(data.IterableDataset):
    def __iter__(self):
        yield from (0.0, 1.0, float("nan"))
        raise ValueError

assert found(data.DataLoader(Breaks(), 2)) == ({"nonfinite": [2], "error": [3]}, 4)

class Stuck(Fatal):
    def __getitem__(self, i):
        return time.sleep(600 * (i == 3)) or i

options = Namespace(seconds=0.05, workers=[0], timeout=0.3, trace=None)
stall = profile.run(targets._target_of(data.DataLoader(Stuck(), 4)), options).own.error
assert stall.startswith("StallError: the dataset Stuck, on sample 3 made no progress"), stall
"""
    )


@needs("keras")
@needs("jax")
def test_keras_datasets(run_script):
    run_script(
        RUNNER
        + """
import keras
import numpy as np
import feedline.keras

class Batches(keras.utils.PyDataset):
    num_batches = 10

    def __getitem__(self, i):
        rows = 3 if i == 9 else 8
        return np.full((rows, 5 if i == 2 else 4), np.nan if i == 6 else 0.0), np.zeros(rows)

class Endless(Batches):
    num_batches = None

assert found(Batches()) == ({"shape": [2], "nonfinite": [6]}, 10)
assert found(feedline.keras.dataset(Endless()))[1] == 1000
assert profiles(Endless())
""",
        env={"KERAS_BACKEND": "jax"},
    )
