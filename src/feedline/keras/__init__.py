"""Feeds `fit`, `evaluate` and `predict`, for Keras 3 on any backend and for tf_keras.

`dataset` (`wrapping.py`) puts the user's pipeline or dataset into a `Reader`, and returns a `batches.Batches` that is
also a subclass of Keras's own dataset class. When Keras is handed one, `keras3.py` or `legacy.py` swaps Keras's data
adapter for one that reads through a `calls.Call`. `announcements.py` tells the call when each epoch begins, so that it
can tell a peek from an epoch, and a resumed `fit` from a new one. `tf_inputs.py` does that much for the datasets of
`feedline.tensorflow`, and `image_iterators.py` makes `ImageDataGenerator`'s flows draw alike on any worker.

`special_cases.py` is apart from all that. It has what any pipeline needs if its code uses Keras.
"""

from typing import TYPE_CHECKING

from feedline.frameworks import names_on_first_use

if TYPE_CHECKING:
    from feedline.keras.wrapping import dataset

__all__ = ["dataset"]

__getattr__ = names_on_first_use(__name__, {"dataset": "wrapping"})


def __dir__() -> list[str]:
    return __all__
