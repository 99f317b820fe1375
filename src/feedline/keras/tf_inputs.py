"""Makes the datasets of `feedline.tensorflow` follow the epoch that `fit` is in, also behind other operators.

Their readers are found by walking the inputs of the `tf.data.Dataset` that Keras was given. A peek of Keras's then uses
up no epoch, and a resumed `fit` begins with the pass that an unbroken one would have reached.
"""

import logging
from typing import Any

from feedline.engine import Reader
from feedline.errors import private

logger = logging.getLogger("feedline")


class TfDataCall:
    """One call of `fit`, `evaluate` or `predict`. It chooses only the first pass; tf.data begins each later one."""

    def __init__(self, readers: list[Reader], spans_epochs: bool) -> None:
        self.reader, self._spans_epochs = readers[0], spans_epochs
        self._before = [(reader, reader.next_epoch, reader.has_choice) for reader in readers]
        self._has_begun = False

    def steps_per_batch(self, strategy: Any) -> int:
        from feedline.tf_data.bridge import steps_per_batch  # other input needs no TensorFlow

        return max(steps_per_batch(reader.pipeline, strategy) for reader, _, _ in self._before)

    def stop_peeking(self) -> None:
        """Keras peeks only at the input of a model that isn't built, so its peeks must not count as passes."""
        for reader, epoch, has_choice in self._before:
            reader.set_epoch(epoch)
            reader.has_choice = has_choice

    def begin_epoch(self, epoch: int) -> None:
        is_first, self._has_begun = not self._has_begun, True
        if is_first and epoch:
            self._go_to(epoch, is_exact=not self._spans_epochs)

    def resume_validation(self, passes: int) -> None:
        self._go_to(passes, is_exact=True)

    def _go_to(self, epoch: int, is_exact: bool) -> None:
        for reader, _, _ in self._before:
            if reader.has_choice:
                continue
            reader.set_epoch(epoch)
            if not is_exact:
                logger.warning(
                    "fit resumes with steps_per_epoch, but a tf.data.Dataset can only begin at the start of a pass: "
                    "%r begins with pass %d. To go on at the very batch, give fit feedline.keras.dataset(pipeline).",
                    reader.pipeline,
                    epoch,
                )


def call_over(x: Any, steps: int | None) -> TfDataCall | None:
    """None unless `x` is a `tf.data.Dataset` with one of ours in it."""
    if not any(base.__name__ == "DatasetV2" for base in type(x).__mro__):
        return None
    datasets, readers = [x], []
    for dataset in datasets:
        if (reader := vars(dataset).get("_feedline_reader")) is not None:
            readers.append(reader)
        else:
            datasets += private(dataset, "_inputs", "tensorflow")()
    if not readers:
        return None
    return TfDataCall(readers, steps is not None and steps > 0 and steps != int(x.cardinality()))
