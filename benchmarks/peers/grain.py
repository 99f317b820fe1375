"""Grain, repeating, as it starts its workers again for each iterator."""

import grain
from absl import flags

from benchmarks.harness import Epochs
from benchmarks.support.batching import Batches

ENDLESS = 2**40

# Grain's processes read absl flags, which only `absl.app.run` would otherwise have parsed.
flags.FLAGS.mark_as_parsed()


def build(batches: Batches, *, prefetch: int, threads: int = 0, processes: int = 0) -> Epochs:
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=prefetch if threads else 0)
    dataset = grain.MapDataset.range(ENDLESS).map(batches.__getitem__).to_iter_dataset(reading)
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=prefetch))
    return batches.cut_into_epochs(dataset)
