"""Pipelines as `tf.data` datasets, and a parallel `map` of Python functions. They need the `tensorflow` extra."""

from feedline.errors import require

require("tensorflow", "tensorflow")

from feedline.tensorflow.datasets import dataset  # noqa: E402
from feedline.tensorflow.mapping import map  # noqa: E402

__all__ = ["dataset", "map"]
