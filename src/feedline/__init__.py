"""feedline loads training data in parallel, and never hangs."""

import importlib
from typing import TYPE_CHECKING

from feedline.engine.loader import Loader
from feedline.errors import (
    CheckpointError,
    DataError,
    FeedlineError,
    ShippingError,
    StallError,
    StructureError,
    WorkerCrashError,
)
from feedline.pipeline.description import Pipeline, concat, mix
from feedline.sources.arrays import arrays
from feedline.sources.objects import source, stream
from feedline.workers.per_worker import per_worker
from feedline.workers.threads import Threads

# Loaded on first use, since every worker pays for this import too.
_FORMATS = ("csv", "image_folder", "jsonl", "parquet", "tfrecord", "webdataset")
_SUBPACKAGES = ("image", "jax", "keras", "tensorflow", "torch")

if TYPE_CHECKING:
    from feedline.sources.csv import csv
    from feedline.sources.image_folder import image_folder
    from feedline.sources.jsonl import jsonl
    from feedline.sources.parquet import parquet
    from feedline.sources.tfrecord import tfrecord
    from feedline.sources.webdataset import webdataset
else:

    def __getattr__(name: str) -> object:
        if name in _FORMATS:
            return getattr(importlib.import_module(f"feedline.sources.{name}"), name)
        if name in _SUBPACKAGES:
            return importlib.import_module(f"feedline.{name}")
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_FORMATS]


__all__ = [
    "CheckpointError",
    "DataError",
    "FeedlineError",
    "Loader",
    "Pipeline",
    "ShippingError",
    "StallError",
    "StructureError",
    "Threads",
    "WorkerCrashError",
    "arrays",
    "concat",
    "csv",
    "image_folder",
    "jsonl",
    "mix",
    "parquet",
    "per_worker",
    "source",
    "stream",
    "tfrecord",
    "webdataset",
]
