"""Ray workers beside Ray Data, on one cluster of two nodes on loopback."""

import atexit
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import CORES, Contender, Setting, Target, Workload, grid
from benchmarks.support.datasets import Scaled

SMALL, LARGE = (32,), (3, 224, 224)
NEAR = "feedline on one node"  # as in Ray Data's best setting. By default, Ray spreads its workers.
MAP, MAP_BATCHES = "Ray Data map", "Ray Data map_batches"


def join_cluster() -> None:
    """The first contender's process starts it, and is the last to end. The runner is the parent of them all."""
    from feedline.ray.local import LocalNode

    note = Path(tempfile.gettempdir(), f"feedline-benchmark-{os.getppid()}.json")
    if not note.exists():
        # Room for Ray Data's tasks beside the CPUs that feedline holds between its turns.
        size = {"num_cpus": 3 * CORES, "object_store_memory": 2 << 30}
        keep_idle_workers = {"kill_idle_workers_interval_ms": 0}  # or each of Ray Data's turns pays for starting them
        near = LocalNode(resources={"near": 1}, _system_config=keep_idle_workers, **size)
        far = LocalNode(near, **size)
        note.touch(0o600, exist_ok=False)
        note.write_text(json.dumps({**near.variables, "RAY_ADDRESS": far.address}))
        for clear_away in (near.close, far.close, note.unlink):
            atexit.register(clear_away)
    os.environ.update(json.loads(note.read_text()))  # before Ray is imported


def samples(length: int, shape: tuple[int, ...]) -> Scaled:
    join_cluster()
    return Scaled(length, shape)


def with_feedline(batch_size: int, data: Any, **options: Any) -> Any:
    import feedline as fl

    return fl.Loader(fl.source(data).batch(batch_size), workers=fl.ray.Workers(CORES, **options), seed=0)


def with_ray_data(batch_size: int, per: str, data: Any, **setting: Any) -> Any:
    from benchmarks.peers import ray

    return ray.build(data, batch_size, per=per, **setting)


def contenders(batch_size: int, best_map: list[Setting], best_batches: list[Setting]) -> list[Contender]:
    near = partial(with_feedline, batch_size, resources={"near": 0.01})
    return [
        Contender("feedline", partial(with_feedline, batch_size), role="feedline", imports=["feedline"]),
        Contender(NEAR, near, role="feedline", imports=["feedline"]),
        Contender(MAP, partial(with_ray_data, batch_size, "sample"), best=best_map, search=SEARCH),
        Contender(MAP_BATCHES, partial(with_ray_data, batch_size, "batch"), best=best_batches, search=SEARCH),
    ]


def consumer_seconds(data: Any) -> float:
    """The CPU time so far of this process and of feedline's broker, through which every result passes."""
    brokers = [child for child in psutil.Process().children() if "ray.broker" in " ".join(child.cmdline())]
    return time.process_time() + sum(sum(broker.cpu_times()[:2]) for broker in brokers)


def around(middle: Setting, **others: list[Any]) -> list[Setting]:
    """A setting, and those that differ from it in one respect."""
    return [middle, *({**middle, **change} for name in others for change in grid(**{name: others[name]}))]


# The winners of `--search` on two cores, and what it tries.
BEST = {"tasks": CORES, "blocks": 4, "prefetch": 0, "nodes": "near"}
SEARCH = around(BEST, tasks=[2 * CORES], blocks=[2, 8], prefetch=[2], nodes=["both"])

TARGETS = [Target(2, over=MAP), Target(2, over=MAP, contender=NEAR)]

WORKLOADS = [
    Workload(
        "small",
        "32 floats and a label, batch 256",
        partial(samples, 102_400, SMALL),
        contenders(256, [BEST], [BEST]),
        TARGETS,
        trainer_seconds=consumer_seconds,
    ),
    Workload(
        "large",
        "3x224x224 floats, one multiply, batch 64",
        partial(samples, 512, LARGE),
        contenders(64, [{**BEST, "blocks": 8}], [{**BEST, "prefetch": 2}]),
        TARGETS,
        trainer_seconds=consumer_seconds,
    ),
]
