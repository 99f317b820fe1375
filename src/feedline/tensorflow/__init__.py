"""Pipelines as `tf.data` datasets, and a parallel `map` of Python functions. They need the `tensorflow` extra.

`special_cases.py` is apart from those. It has what any pipeline needs if its code uses TensorFlow.
"""

from typing import TYPE_CHECKING

from feedline.errors import require
from feedline.frameworks import names_on_first_use

if TYPE_CHECKING:
    from feedline.tensorflow.datasets import dataset
    from feedline.tensorflow.mapping import map

__all__ = ["dataset", "map"]

require("tensorflow", "tensorflow")

__getattr__ = names_on_first_use(__name__, {"dataset": "datasets", "map": "mapping"})


def __dir__() -> list[str]:
    return __all__
