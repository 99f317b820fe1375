"""torch's DataLoader with and without `feedline.torch.install()`: the same dataset and the same arguments."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import CORES, Contender, Target, Workload
from benchmarks.peers.images import MEAN, SIDE, STD, open_rgb
from benchmarks.support.datasets import Files, Loaded, Rows, Scaled, noise
from benchmarks.support.photographs import jpeg_files

OURS = "feedline.torch.loader"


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
    if OURS not in sys.modules:
        return  # This is torch's own process.
    import torch

    import feedline.torch

    feedline.torch.uninstall()
    for batch, expected in zip(batches, stock(arguments, data)):
        assert all(map(torch.equal, batch, expected)), "the batches are not torch's"


def workload(name: str, title: str, data: Callable[[], Any], ratio: float, **arguments: Any) -> Workload:
    arguments = {"shuffle": True, "num_workers": CORES, **arguments}
    contenders = [
        Contender("feedline", partial(installed, arguments), "feedline", [OURS]),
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
    workload("large", "3x224x224 floats, one multiply, batch 64", LARGE, 5, batch_size=64),
    workload("large-persistent", "The same with persistent workers", LARGE, 5, batch_size=64, **KEPT),
    workload("inline", "32 floats, batch 8, no workers", partial(Rows, 10_000, 32), 0.9, batch_size=8, num_workers=0),
]
