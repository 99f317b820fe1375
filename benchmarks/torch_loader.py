"""feedline.torch.DataLoader beside torch's, with the same dataset and the same arguments."""

import importlib
import json
import subprocess
import sys
import tempfile
from functools import cache, partial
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
    workload("small-long", "The same, a million of them", partial(Rows, 1_000_000, 32), 5, batch_size=256),
    workload("large", "3x224x224 floats, one multiply, batch 64", LARGE, 5, batch_size=64),
    workload("tensors", "A TensorDataset of 32 floats, batch 256", partial(tensor_dataset, 100_000), 1, batch_size=256),
    workload("stream", "An IterableDataset, batch 256", partial(stream_of, 100_000), 1, batch_size=256, shuffle=None),
    workload("single", "32 floats and a label, batch 1", partial(Rows, 1000, 32), 1, batch_size=1),
    workload("small-8", "32 floats and a label, batch 8", FEW, 5, batch_size=8),
    workload("stream-8", "An IterableDataset, batch 8", FEW_STREAMED, 1, batch_size=8, shuffle=None),
    workload("pipeline-8", "A pipeline, batch 8", FEW, 1, with_pipeline, batch_size=8),
    workload("tokens", "Pure-Python tokenising, batch 32", partial(Texts, 2048), 1, batch_size=32),
    workload("jpeg", "Pillow decode, crop, resize, batch 16", partial(Photographs, 512), 1, batch_size=16),
    workload("inline", "32 floats and a label, batch 256, no workers", SMALL, 0.9, batch_size=256, num_workers=0),
    workload("inline-8", "The same, batch 8", FEW, 0.9, batch_size=8, num_workers=0),
    workload(
        "inline-stream", "The same, an IterableDataset", FEW_STREAMED, 0.9, batch_size=8, shuffle=None, num_workers=0
    ),
    workload("inline-pipeline", "The same, a pipeline", FEW, 1, with_pipeline, batch_size=8, num_workers=0),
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
    loader = DataLoader(Data(), batch_size=32, shuffle=True, num_workers=2, multiprocessing_context={context!r})
    before, seconds, memory = megabytes(), [], []
    for epoch in range({epochs}):
        began = time.perf_counter()
        for step, batch in zip(range(200), loader):
            if step == 0:
                seconds.append(time.perf_counter() - began)
            if step == 150:
                memory.append(megabytes() - before)
        time.sleep(0.2)
    print(json.dumps(dict(seconds=statistics.median(seconds), memory=max(memory), growth=memory[-1] - memory[1])))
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
    "few": ("10,000 strings", "list(map(str, range(10_000)))"),
}


@cache
def epochs_of(who: str, held: str, context: str) -> dict[str, float]:
    """The median seconds from `iter()` to the first batch, the most memory that the loader adds, and its growth."""
    with tempfile.TemporaryDirectory() as folder:
        script, epochs = Path(folder, "script.py"), 7 if context == "fork" else 3
        script.write_text(SCRIPT.format(home=HOMES[who], items=HELD[held][1], context=context, epochs=epochs))
        return json.loads(subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE).stdout)


def beside_torch(figure: str, held: str, context: str) -> float:
    return epochs_of("feedline", held, context)[figure] / epochs_of("torch", held, context)[figure]


def our_figure(figure: str, held: str, context: str) -> float:
    return epochs_of("feedline", held, context)[figure]


def probes(held: str, context: str = "fork") -> list[Probe]:
    name, title, case = f"{held}-{context}", f"{HELD[held][0]}, by {context}", (held, context)
    return [
        Probe(
            f"start-{name}",
            f"First batch: {title}",
            partial(beside_torch, "seconds", *case),
            "x torch",
            1.5,
        ),
        Probe(f"memory-{name}", f"Memory added: {title}", partial(beside_torch, "memory", *case), "x torch", 1),
        Probe(f"growth-{name}", f"Its growth over epochs: {title}", partial(our_figure, "growth", *case), "MB", 10),
    ]


PROBES = [*probes("paths"), *probes("dicts"), *probes("tensors"), *probes("few"), *probes("few", "spawn")]
