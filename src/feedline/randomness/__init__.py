"""Everything about random generators: finding them, seeding them for each task, and noticing draws.

The promise is that a batch depends on the pipeline, the seed and the epoch alone, and not on which worker made it. So
before each task, every generator that the user's code can reach gets a seed that is derived from the task's own and
from the generator's name. A name says where the generator was found, and is the same in every process.

- `kinds.py` says which objects are generators, and `search.py` finds those in the user's modules. Those inside the
    pipeline are met while it is pickled; `snapshot.capture.survey` takes the same walk for workers that need no pickle.
- `seeding.py` has `Generators`, which a worker calls around each task. `state.py` is how each kind is seeded, saved
    and restored, and `diversions.py` makes frameworks that have no generators look like one more kind.
- `kept.py` is for generators that a task makes and keeps, and `unseeded.py` for random state that can't be reseeded.
- `watch.py` tells a cache that the code before it draws. `entropy.py` notices generators that are made without a seed.

What a framework's generators and keys are, its adapter says: see `frameworks.py`.
"""

from feedline.randomness.kept import KeptGenerators
from feedline.randomness.kinds import global_generators, has_random_state, is_generator, is_key
from feedline.randomness.seeding import Generators, LateGenerators
from feedline.randomness.state import OpenCV, States, restore
from feedline.randomness.watch import DrawWatch

__all__ = [
    "DrawWatch",
    "Generators",
    "KeptGenerators",
    "LateGenerators",
    "OpenCV",
    "States",
    "global_generators",
    "has_random_state",
    "is_generator",
    "is_key",
    "restore",
]
