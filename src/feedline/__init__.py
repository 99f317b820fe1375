"""feedline loads training data in parallel, and never hangs."""

import importlib
from typing import TYPE_CHECKING

from feedline.errors import (
    CheckpointError,
    DataError,
    FeedlineError,
    ShippingError,
    StallError,
    StoreError,
    StructureError,
    WorkerCrashError,
)
from feedline.introspection import origins  # noqa: F401  # from here on, it notes the user's modules as they are imported

# Loaded on first use, since every worker pays for this import too.
_HOMES = {
    "Loader": "engine.loader",
    "Stats": "engine.stats",
    "Forked": "workers.starting",
    "Threads": "workers.threads",
    "per_worker": "workers.per_worker",
    "load": "writing.loading",
    "files": "sources.listing",
    "Pipeline": "plan.pipeline",
    "ShardCache": "sources.shard_cache",
    "make_index": "sources.indexing",
    **dict.fromkeys(("concat", "mix", "zip"), "plan.combining"),
    **dict.fromkeys(("source", "stream"), "sources.objects"),
    **{
        name: f"sources.{name}"
        for name in (
            "arrays",
            "arrow",
            "csv",
            "image_folder",
            "jsonl",
            "lines",
            "parquet",
            "tfrecord",
            "webdataset",
            "windows",
        )
    },
}
_SUBPACKAGES = ("audio", "image", "jax", "keras", "ray", "tensorflow", "torch", "video")

if TYPE_CHECKING:
    from feedline.engine.loader import Loader
    from feedline.engine.stats import Stats
    from feedline.plan.combining import concat, mix
    from feedline.plan.combining import zip as zip
    from feedline.plan.pipeline import Pipeline
    from feedline.sources.arrays import arrays
    from feedline.sources.arrow import arrow
    from feedline.sources.csv import csv
    from feedline.sources.image_folder import image_folder
    from feedline.sources.indexing import make_index
    from feedline.sources.jsonl import jsonl
    from feedline.sources.lines import lines
    from feedline.sources.listing import files
    from feedline.sources.objects import source, stream
    from feedline.sources.parquet import parquet
    from feedline.sources.shard_cache import ShardCache
    from feedline.sources.tfrecord import tfrecord
    from feedline.sources.webdataset import webdataset
    from feedline.sources.windows import windows
    from feedline.workers.per_worker import per_worker
    from feedline.workers.starting import Forked
    from feedline.workers.threads import Threads
    from feedline.writing.loading import load
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)
        if name in _SUBPACKAGES:
            return importlib.import_module(f"feedline.{name}")
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]


# Without `zip`, which `from feedline import *` would put in the place of Python's own.
__all__ = [
    "CheckpointError",
    "DataError",
    "FeedlineError",
    "Forked",
    "Loader",
    "Pipeline",
    "ShardCache",
    "ShippingError",
    "StallError",
    "Stats",
    "StoreError",
    "StructureError",
    "Threads",
    "WorkerCrashError",
    "arrays",
    "arrow",
    "concat",
    "csv",
    "files",
    "image_folder",
    "jsonl",
    "lines",
    "load",
    "make_index",
    "mix",
    "parquet",
    "per_worker",
    "source",
    "stream",
    "tfrecord",
    "webdataset",
    "windows",
]
