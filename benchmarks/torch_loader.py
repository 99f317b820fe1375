"""feedline.torch.DataLoader beside torch's, with the same dataset and the same arguments."""

import importlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Contender, Probe, Target, Workload
from benchmarks.support.datasets import Rows, Scaled, Sized, Texts
from benchmarks.support.photographs import Photographs

HOMES = {"feedline": "feedline.torch.loader", "torch": "torch.utils.data"}


def build(home: str, arguments: dict[str, Any], data: Any) -> Any:
    return importlib.import_module(home).DataLoader(data, **arguments)


def with_pipeline(home: str, arguments: dict[str, Any], data: Any) -> Any:
    """feedline's loader gets a pipeline over the dataset, and torch's the dataset."""
    import feedline as fl

    return build(home, arguments, fl.source(data) if home == HOMES["feedline"] else data)


def workload(name: str, title: str, data: Any, ratio: float, build: Any = build, **arguments: Any) -> Workload:
    """Both with these arguments, and with workers also both with `persistent_workers`, which is torch at its best."""
    arguments = {"shuffle": True, "num_workers": 2, **arguments}
    variants = {"": arguments}
    if arguments["num_workers"]:
        variants["-persistent"] = {**arguments, "persistent_workers": True}
    contenders = [
        Contender(who + suffix, partial(build, home, given), "feedline" if who == "feedline" else "peer", [home])
        for suffix, given in variants.items()
        for who, home in HOMES.items()
    ]
    targets = [Target(ratio, f"torch{suffix}", f"feedline{suffix}") for suffix in variants]
    return Workload(name, title, data, contenders, targets)


def tensor_dataset(length: int) -> Any:
    import torch

    return torch.utils.data.TensorDataset(torch.rand(length, 32), torch.arange(length))


def stream_of(length: int) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    class Stream(IterableDataset, Sized):
        rows = Rows(length, 32)

        def __iter__(self) -> Any:
            info = get_worker_info()
            first, step = (info.id, info.num_workers) if info else (0, 1)
            return map(self.rows.__getitem__, range(first, self.length, step))

    return Stream(length)


SMALL, LARGE = partial(Rows, 100_000, 32), partial(Scaled, 2048, (3, 224, 224))
FEW, FEW_STREAMED = partial(Rows, 10_000, 32), partial(stream_of, 10_000)

WORKLOADS = [
    workload("small", "32 floats and a label, batch 256", SMALL, 5, batch_size=256),
    workload("large", "3x224x224 floats, one multiply, batch 64", LARGE, 5, batch_size=64),
    workload("tensors", "A TensorDataset of 32 floats, batch 256", partial(tensor_dataset, 100_000), 1, batch_size=256),
    workload("stream", "An IterableDataset, batch 256", partial(stream_of, 100_000), 1, batch_size=256, shuffle=None),
    workload("single", "32 floats and a label, batch 1", partial(Rows, 1000, 32), 1, batch_size=1),
    workload("small-8", "32 floats and a label, batch 8", FEW, 1, batch_size=8),
    workload("stream-8", "An IterableDataset, batch 8", FEW_STREAMED, 1, batch_size=8, shuffle=None),
    workload("pipeline-8", "A pipeline, batch 8", FEW, 1, with_pipeline, batch_size=8),
    workload("tokens", "Pure-Python tokenising, batch 32", partial(Texts, 2048), 1, batch_size=32),
    workload("jpeg", "Pillow decode, crop, resize, batch 16", partial(Photographs, 512), 1, batch_size=16),
    workload("inline", "32 floats and a label, batch 256, no workers", SMALL, 1, batch_size=256, num_workers=0),
    workload("inline-8", "The same, batch 8", FEW, 1, batch_size=8, num_workers=0),
    workload(
        "inline-stream", "The same, an IterableDataset", FEW_STREAMED, 1, batch_size=8, shuffle=None, num_workers=0
    ),
    workload("inline-pipeline", "The same, a pipeline", FEW, 1, with_pipeline, batch_size=8, num_workers=0),
]

SCRIPT = """
import time
import numpy as np
import torch
from {home} import DataLoader

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return {library}.ones(32) * index

def first_batch():
    began = time.perf_counter()
    loader = DataLoader(Data(), batch_size=32, num_workers=2, multiprocessing_context={context!r})
    next(iter(loader))
    return loader, time.perf_counter() - began

if __name__ == "__main__":
    print([first_batch() for _ in range({loaders})][-1][1])
"""


def first_batch(who: str, library: str, context: str | None = None, loaders: int = 1) -> float:
    """Seconds from making the script's last loader to its first batch."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(SCRIPT.format(home=HOMES[who], library=library, context=context, loaders=loaders))
        return float(subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE).stdout)


def start_up(name: str, title: str, limit: float, *arguments: Any, **options: Any) -> Probe:
    return Probe(name, f"First batch: {title}", partial(first_batch, *arguments, **options), "s", limit)


PROBES = [
    start_up("start-numpy", "feedline, a dataset that uses NumPy", 1, "feedline", "np"),
    start_up("start-torch", "feedline, a dataset that uses torch", 4, "feedline", "torch"),
    start_up("start-second", "feedline, a second loader that uses torch", 0.2, "feedline", "torch", loaders=2),
    start_up("start-fork", "torch, forking", 1, "torch", "np", "fork"),
    start_up("start-spawn", "torch, spawning as on Windows and macOS", 10, "torch", "np", "spawn"),
]
