"""Runs a plan on a pool of workers.

The names here are the engine's whole interface. Adapters and commands import nothing else from this package, nor from
`plan`, `ops`, `tasks`, `sources`, `workers`, `snapshot` or `ipc`; tests/test_package.py sees to that.

Every pass begins in `Engine.begin`. There are three ways to it:

- `InnerLoader` runs a pipeline epoch after epoch, as `Loader` does for users, and may have an `Observer`.
- `Reader` runs a pipeline for a framework that chooses the order itself, as Keras and tf.data do.
- `StatefulWorkers` runs an adapter's own code in workers whose state carries on from task to task, as torch's does.
  The adapter then hands out the batches itself, and counts them with a `BatchCounter`.
"""

from feedline.engine.checkpoint import check_format, damaged, saved_count
from feedline.engine.counting import BatchCounter
from feedline.engine.engine import Engine, InlineCall, Workers
from feedline.engine.inner import InnerLoader, PlanFacts, options_of
from feedline.engine.loader import Loader
from feedline.engine.machine import cpu_share
from feedline.engine.reader import EVERY, Reader, ReaderPass, Reading, spread, with_seed
from feedline.engine.stateful import StatefulWorkers
from feedline.engine.stats import Stats
from feedline.engine.wording import Wording
from feedline.plan.adapting import batches_of, batchings_of, map_over_feed, with_worker_setup
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import traits_of
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.observing import BrokenShard, Observation, Observed, Observer, Tap, observe_output
from feedline.workers.pool import READERS
from feedline.workers.starting import FreshWorkers

__all__ = [  # noqa: RUF022
    # Running
    "Engine", "Workers", "FreshWorkers", "cpu_share", "Stats", "InlineCall", "Wording",
    "Loader", "InnerLoader", "PlanFacts", "options_of",
    "Reader", "ReaderPass", "Reading", "EVERY", "spread", "with_seed",
    "StatefulWorkers", "BatchCounter",
    # Building pipelines, and asking about them
    "Pipeline", "traits_of", "batchings_of", "batches_of", "map_over_feed", "with_worker_setup",
    # In a worker
    "TaskContext", "MARK", "ORIGIN", "READERS",
    # Observing
    "Observer", "Observation", "Observed", "BrokenShard", "Tap", "observe_output",
    # Reading a saved state
    "check_format", "damaged", "saved_count",
]  # fmt: skip
