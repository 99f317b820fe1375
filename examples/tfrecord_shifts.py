"""Each JPEG of a TFRecord file and four shifted copies, with no TensorFlow: `python tfrecord_shifts.py FILE`.

Needs feedline[image,tfrecord]. The records are `tf.train.Example`s with an "image" and a "label".
"""

import sys

import numpy as np

import feedline as fl
from feedline import image

SIZE = 224
STEP = SIZE // 5
SHIFTS = [(0, 0), (STEP, 0), (-STEP, 0), (0, STEP), (0, -STEP)]


def shifted(example):
    pixels = image.resize(example["image"], (SIZE, SIZE))
    return np.stack([image.translate(pixels, dx, dy) for dx, dy in SHIFTS]), np.repeat(example["label"], len(SHIFTS))


records = fl.tfrecord(sys.argv[1], features={"image": bytes, "label": int})
for pixels, label in fl.Loader(records.map(shifted).unbatch()):
    y, x = np.argwhere(pixels[..., 0] > 128).mean(axis=0) - (SIZE - 1) / 2
    print(f"label {label}: {pixels.shape}, bright around ({round(x)}, {round(y)})")
