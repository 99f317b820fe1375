"""Ray Data: `map`, or `map_batches` with a loop inside, and `iter_batches`."""

import logging
from typing import Any

import numpy as np
import ray
import ray.data

from benchmarks.harness import Epochs


def build(data: Any, batch_size: int, *, per: str, tasks: int, blocks: int, prefetch: int, nodes: str) -> Epochs:
    """`nodes="near"` keeps its tasks on the consumer's node, so that nothing is sent between nodes."""
    ray.init(ignore_reinit_error=True, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    def sample(row: dict[str, int]) -> dict[str, Any]:
        return dict(zip("xy", data[row["id"]]))

    def batch(rows: dict[str, np.ndarray]) -> dict[str, Any]:
        features, labels = zip(*[data[index] for index in rows["id"].tolist()])
        return {"x": np.stack(features), "y": np.array(labels)}

    options: dict[str, Any] = {"compute": ray.data.TaskPoolStrategy(size=tasks)}
    if nodes == "near":
        options["resources"] = {"near": 0.01}
    indices = ray.data.range(len(data), override_num_blocks=blocks).materialize()
    mapped = (
        indices.map(sample, **options)
        if per == "sample"
        else indices.map_batches(batch, batch_size=batch_size, **options)
    )

    def one_epoch() -> Any:
        return (
            (each["x"], each["y"]) for each in mapped.iter_batches(batch_size=batch_size, prefetch_batches=prefetch)
        )

    return Epochs(one_epoch)
