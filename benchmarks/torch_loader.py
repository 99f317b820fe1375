"""torch's DataLoader with and without `feedline.torch.install()`: the same dataset and the same arguments."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import CORES, Contender, Probe, Target, Workload
from benchmarks.peers.images import MEAN, SIDE, STD, open_rgb
from benchmarks.support.datasets import Files, Loaded, Rows, Scaled, noise
from benchmarks.support.photographs import jpeg_files

HOMES = {"feedline": "feedline.torch.loader", "torch": "torch.utils.data"}


def imagenet_dataset() -> Loaded:
    """The transforms of PyTorch's own ImageNet example."""
    from torchvision import transforms as t

    steps = [open_rgb, t.RandomResizedCrop(SIDE), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)]
    return Files(jpeg_files(), 1024, batch_size=64).through(t.Compose(steps))


def cifar_dataset() -> Loaded:
    """The usual transforms, on images that are held as torchvision's CIFAR10 holds them."""
    from torchvision import transforms as t

    steps = [Image.fromarray, t.RandomCrop(32, 4), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)]
    return Loaded(list(zip(noise((10_000, 32, 32, 3), np.uint8), range(10_000))), t.Compose(steps))


def stock(arguments: dict[str, Any], data: Any) -> Any:
    import torch

    torch.manual_seed(0)
    return torch.utils.data.DataLoader(data, **arguments)


def installed(arguments: dict[str, Any], data: Any) -> Any:
    import feedline.torch

    feedline.torch.install()
    return stock(arguments, data)


def check(arguments: dict[str, Any], data: Any, batches: list[Any]) -> None:
    """The batches have the very bytes of torch's, random augmentation included."""
    if HOMES["feedline"] not in sys.modules:
        return  # This is torch's own process.
    import torch

    import feedline.torch

    feedline.torch.uninstall()
    for batch, expected in zip(batches, stock(arguments, data)):
        assert all(map(torch.equal, batch, expected)), "the batches are not torch's"


def workload(name: str, title: str, data: Callable[[], Any], ratio: float, **arguments: Any) -> Workload:
    arguments = {"shuffle": True, "num_workers": CORES, **arguments}
    contenders = [
        Contender("feedline", partial(installed, arguments), "feedline", [HOMES["feedline"]]),
        Contender("torch", partial(stock, arguments), imports=["torch"]),
    ]
    return Workload(name, title, data, contenders, [Target(ratio)], check=partial(check, arguments))


SMALL, LARGE = partial(Rows, 100_000, 32), partial(Scaled, 2048, (3, 224, 224))
KEPT = {"persistent_workers": True}

WORKLOADS = [
    # These epochs last a second, where real ones last minutes, so both keep their workers.
    workload(
        "imagenet-program", "Crop, flip and normalize JPEGs, batch 64", imagenet_dataset, 1, batch_size=64, **KEPT
    ),
    workload("cifar-program", "Pad, crop, flip and normalize, batch 128", cifar_dataset, 1, batch_size=128, **KEPT),
    workload("small", "32 floats and a label, batch 256, epochs of 100,000", SMALL, 5, batch_size=256),
    workload("small-persistent", "The same with persistent workers", SMALL, 5, batch_size=256, **KEPT),
    workload("small-long", "The same without, epochs of a million", partial(Rows, 1_000_000, 32), 5, batch_size=256),
    workload("large", "3x224x224 floats, one multiply, batch 64", LARGE, 5, batch_size=64),
    workload("large-persistent", "The same with persistent workers", LARGE, 5, batch_size=64, **KEPT),
    workload("inline", "32 floats, batch 8, no workers", partial(Rows, 10_000, 32), 0.9, batch_size=8, num_workers=0),
]

SCRIPT = """
import json, statistics, time
import psutil, torch
from {home} import DataLoader

class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.items = {items}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return torch.ones(32) * len(self.items[index])

def megabytes():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) / 1e6

if __name__ == "__main__":
    loader = DataLoader(Data(), batch_size=32, shuffle=True, num_workers=2)
    before, seconds, memory = megabytes(), [], []
    for epoch in range(7):
        began = time.perf_counter()
        for step, batch in zip(range(200), loader):
            if step == 0:
                seconds.append(time.perf_counter() - began)
            if step == 150:
                memory.append(megabytes() - before)
        time.sleep(0.2)
    print(json.dumps(dict(seconds=statistics.median(seconds), memory=max(memory))))
"""

HELD = {
    "paths": (
        "1.28 million paths",
        '[(f"/data/train/n{i % 1000:08}/{i}.JPEG", i % 1000) for i in range(1_280_000)]',
    ),
    "dicts": (
        "118,000 COCO-like dicts",
        '[{"file": f"{i}.jpg", "objects": [{"box": [i / 3, j / 3, 9.5, 8.5], "label": j} for j in range(7)]} '
        "for i in range(118_000)]",
    ),
    "tensors": ("100,000 small tensors", "[torch.ones(16) for _ in range(100_000)]"),
}


def epochs_of(who: str, held: str) -> dict[str, float]:
    """The median seconds from `iter()` to the first batch, and the most memory that the loader adds."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(SCRIPT.format(home=HOMES[who], items=HELD[held][1]))
        return json.loads(subprocess.check_output([sys.executable, script]))


def beside_torch(figure: str, held: str) -> float:
    return epochs_of("feedline", held)[figure] / epochs_of("torch", held)[figure]


PROBES = [
    Probe(f"{figure}-{held}", f"{measure}: {title}", partial(beside_torch, figure, held), "x torch", limit)
    for held, (title, _) in HELD.items()
    for figure, measure, limit in [("seconds", "First batch of an epoch", 1.5), ("memory", "Memory added", 1)]
]
