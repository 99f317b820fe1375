"""Small real models train on the batches, to show how long a trainer waits for each loader.

A model runs in torch on one thread, and shares the machine's cores with the loader. So it is slowed by a loader that
spends more CPU time, as a GPU would not be, besides waiting for it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import recipes, tables
from benchmarks.harness import Workload

Step = Callable[[Any], None]


def _descent(model: Any, loss_of: Callable[[Any], Any]) -> Step:
    import torch

    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        assert loss.isfinite(), "the loss is not finite"

    return step


def convolutional_net() -> Step:
    """Three convolutions, which learn to tell the two photographs apart."""
    import torch
    from torch import nn

    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))

    def loss_of(batch: Any) -> Any:
        images, ids = map(torch.as_tensor, batch)
        return nn.functional.cross_entropy(model(images), ids % 2)

    return _descent(model, loss_of)


def click_model() -> Step:
    """A perceptron over the 13 measurements, plus a weight for each value of four of the categories."""
    import torch
    from torch import nn

    dense = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 1))
    sparse = nn.EmbeddingBag(10_000, 1, mode="sum")

    def loss_of(batch: Any) -> Any:
        measurements = torch.from_numpy(np.stack([batch[f"x{place}"] for place in range(13)], axis=1))
        categories = torch.from_numpy(np.stack([batch[f"c{place}"] for place in range(4)], axis=1))
        clicked = (measurements[:, :1] > 4).float()
        return nn.functional.binary_cross_entropy_with_logits(dense(measurements) + sparse(categories), clicked)

    return _descent(nn.ModuleList([dense, sparse]), loss_of)


def training(name: str, suite: Any, job: str, model: Callable[[], Step], peers: set[str]) -> Workload:
    """The suite's workload `job`, with a step of the model for each batch."""
    workload = next(each for each in suite.WORKLOADS if each.name == job)
    contenders = [each for each in workload.contenders if each.name in {"feedline", *peers}]
    return replace(workload, name=name, contenders=contenders, targets=[], model=model)


WORKLOADS = [
    training("images", recipes, "supervised", convolutional_net, {"timm", "SPDL"}),
    training("table", tables, "parquet", click_model, {"pyarrow"}),
]
