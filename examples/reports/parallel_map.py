"""Parallel map (TensorFlow Addons): an image op inside a `py_function` hung under `num_parallel_calls=AUTOTUNE`."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import feedline.image
import feedline.tensorflow

SIZE = 224
STEP = SIZE // 5
SHIFTS = [(0, 0), (STEP, 0), (-STEP, 0), (0, STEP), (0, -STEP)]


def write_records(path):
    """Black JPEGs with a white square in the middle."""
    image = np.zeros((320, 320, 3), np.uint8)
    image[144:176, 144:176] = 255
    with tf.io.TFRecordWriter(path) as writer:
        for label in range(6):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(tf.io.encode_jpeg(image).numpy())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def parse(record):
    fields = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_single_example(record, fields)
    return tf.image.resize(tf.io.decode_jpeg(example["image"], channels=3), (SIZE, SIZE)), example["label"]


def shift_with_tensorflow(image, label):
    """The op is the one behind `tfa.image.translate`."""
    images = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.stack([image] * 5),
        transforms=[[1.0, 0, -dx, 0, 1, -dy, 0, 0] for dx, dy in SHIFTS],
        output_shape=[SIZE, SIZE],
        fill_value=0.0,
        interpolation="NEAREST",
    )
    return images, tf.repeat(label, 5)


def shift_with_feedline(image, label):
    return np.stack([feedline.image.translate(image.numpy(), dx, dy) for dx, dy in SHIFTS]), np.repeat(label, 5)


with tempfile.TemporaryDirectory() as folder:
    path = str(Path(folder, "images.tfrecord"))
    write_records(path)
    images = tf.data.TFRecordDataset(path).map(parse)

    for shift in (shift_with_tensorflow, shift_with_feedline):
        # was: dataset = images.map(lambda *pair: tf.py_function(shift, pair, dtypes), tf.data.AUTOTUNE).unbatch()
        dataset = feedline.tensorflow.map(images, shift).unbatch()

        for image, label in dataset.as_numpy_iterator():
            y, x = np.argwhere(image[..., 0] > 128).mean(axis=0) - (SIZE - 1) / 2
            print(f"{shift.__name__}:", (int(label), image.shape, round(x), round(y)))
