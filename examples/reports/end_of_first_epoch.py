"""End of first epoch (Keras 3, torch backend, Windows): `fit` on a PyDataset with 8 workers hung at step 117 of 118.

Set KERAS_BACKEND to torch, jax or tensorflow. Noise stands in for MNIST, and an argument sets the number of images.
"""

import sys

import keras
import numpy as np

import feedline.keras

COUNT, BATCH = int(sys.argv[1]) if sys.argv[1:] else 60_000, 512


class Digits(keras.utils.PyDataset):
    def __init__(self, count, **kwargs):
        super().__init__(**kwargs)
        self.images = np.random.default_rng(0).integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
        self.order = np.arange(count)

    def __len__(self):
        return -(-len(self.images) // BATCH)

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.images[rows].astype(np.float32) / 255, np.stack([rows % 10, rows], axis=1).astype(np.int32)

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class SeenOnce(keras.metrics.Metric):
    """How many images the model has seen exactly once in this epoch. A label's second column is the image's number."""

    def __init__(self):
        super().__init__(name="seen_once")
        self.counts = self.add_variable([COUNT], "zeros", "int32")

    def update_state(self, labels, predictions, sample_weight=None):
        rows = keras.ops.cast(labels[:, 1], "int32")
        self.counts.assign_add(keras.ops.segment_sum(keras.ops.ones_like(rows), rows, COUNT))

    def result(self):
        return keras.ops.sum(keras.ops.cast(keras.ops.equal(self.counts, 1), "int32"))


def loss(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels[:, 0], logits, from_logits=True)


layers = keras.layers
model = keras.Sequential(
    [keras.Input((28, 28, 1)), layers.Conv2D(4, 3, strides=3, activation="relu"), layers.Flatten(), layers.Dense(10)]
)
model.compile("adam", loss, metrics=[SeenOnce()])

train = feedline.keras.dataset(Digits(COUNT, workers=8))  # was: train = Digits(COUNT, workers=8)
validation = feedline.keras.dataset(Digits(COUNT // 6, workers=8))  # likewise

history = model.fit(train, validation_data=validation, epochs=3, verbose=0).history
print("training images seen once:", [int(count) for count in history["seen_once"]])
print("validation images seen once:", [int(count) for count in history["val_seen_once"]])
