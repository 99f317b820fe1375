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
from feedline.sources.csv import csv
from feedline.sources.image_folder import image_folder
from feedline.sources.jsonl import jsonl
from feedline.sources.objects import source, stream
from feedline.sources.parquet import parquet
from feedline.sources.tfrecord import tfrecord
from feedline.sources.webdataset import webdataset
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
    "csv",
    "image_folder",
    "jsonl",
    "parquet",
    "per_worker",
    "source",
    "stream",
    "tfrecord",
    "webdataset",
]
