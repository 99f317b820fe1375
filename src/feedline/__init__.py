"""feedline loads training data in parallel, and never hangs."""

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
from feedline.pipeline.description import Pipeline, concat
from feedline.sources.arrays import arrays
from feedline.sources.objects import source, stream
from feedline.workers.per_worker import per_worker
from feedline.workers.threads import Threads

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
    "per_worker",
    "source",
    "stream",
]
