"""The phrases in which the engine's advice names options. An adapter whose users have other options gives its own."""

from typing import NamedTuple


class Wording(NamedTuple):
    """The defaults are for the options of `fl.Loader`."""

    workers: str = "workers"  # the option that says how many
    clean_workers: str = "a plain number as workers="  # what to give so as not to fork
    suggests_operators: bool = True  # such as `.cache()`, or a map's `concurrency`

    # What `stats()` says to do about each bottleneck
    no_workers: str = 'use workers="auto"'
    slow_start: str = "if nothing changes between passes, give frozen=True"
    moving: str = (
        "return a few arrays rather than many Python objects, and end the pipeline with .batch(n), for a large n"
    )
    stream: str = "move what it does for each element into a .map(), or give the stream more shards"
    waiting: str = 'move what waits into a .map(fn, concurrency=N), or use more workers, as workers="auto" does'
    few_workers: str = "make it cheaper, or use more workers"
    computing: str = "make it cheaper, or add machines with feedline.ray"


FOR_LOADER = Wording()
