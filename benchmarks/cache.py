"""Elements that are cached, beside tf.data with its own cache. The epoch that fills a cache is not timed."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Epochs, Target, Workload, grid
from benchmarks.images import AUTOTUNE, RATIO, SCALE, SIDE, Files
from benchmarks.support.ours import feedline


def pipeline(fl: Any, files: Files, augmented: bool) -> Any:
    from feedline import image

    def augment(sample: tuple[np.ndarray, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
        return image.random_flip(image.random_resized_crop(sample[0], rng, SIDE, antialias=False), rng), sample[1]

    decode = image.decode if augmented else partial(image.resize, size=(SIDE, SIDE))
    cached = fl.source(files.samples).map(lambda sample: (decode(sample[0]), sample[1])).cache().shuffle()
    return (cached.random_map(augment) if augmented else cached).batch(files.batch_size)


def with_tfdata(files: Files, *, augmented: bool, calls: int, batch_calls: int | None) -> Epochs:
    import tensorflow as tf

    def resized(image: Any) -> Any:
        return tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)

    def decode(path: Any, index: Any) -> tuple[Any, Any]:
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return image if augmented else resized(image), index

    def augment(image: Any, index: Any) -> tuple[Any, Any]:
        options = {"min_object_covered": 0, "aspect_ratio_range": RATIO, "area_range": SCALE, "max_attempts": 10}
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(image), tf.zeros([1, 0, 4]), use_image_if_no_bounding_boxes=True, **options
        )
        return tf.image.random_flip_left_right(resized(tf.slice(image, corner, size))), index

    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*files.samples))))
    dataset = dataset.map(decode, num_parallel_calls=CORES).cache().shuffle(len(files)).repeat()
    if augmented:
        dataset = dataset.map(augment, num_parallel_calls=calls)
    batches = dataset.batch(files.batch_size, num_parallel_calls=batch_calls).prefetch(2).as_numpy_iterator()
    return Epochs(lambda: itertools.islice(batches, len(files) // files.batch_size))


def small_rows(fl: Any, rows: range) -> Any:
    return fl.source(rows).map(lambda index: (np.full(32, index, np.float32), index)).cache().shuffle().batch(256)


def small_rows_with_tfdata(rows: range) -> Epochs:
    import tensorflow as tf

    dataset = tf.data.Dataset.range(len(rows)).map(lambda index: (tf.fill([32], tf.cast(index, tf.float32)), index))
    batches = dataset.cache().shuffle(len(rows)).repeat().batch(256).prefetch(2).as_numpy_iterator()
    return Epochs(lambda: itertools.islice(batches, len(rows) // 256))


def workload(name: str, title: str, augmented: bool) -> Workload:
    peer = Contender(
        "tfdata",
        partial(with_tfdata, augmented=augmented),
        imports=["tensorflow"],
        works_ahead=True,
        best=grid(calls=[2 * CORES], batch_calls=[None] if augmented else [None, CORES]),
        search=grid(calls=[AUTOTUNE, CORES, 2 * CORES] if augmented else [CORES], batch_calls=[None, CORES]),
    )
    contenders = [feedline(partial(pipeline, augmented=augmented)), peer]
    return Workload(name, title, partial(Files, False), contenders, [Target(2)])


WORKLOADS = [
    workload("augmented", "500x375 cached after decoding, then cropped, resized and flipped", augmented=True),
    workload("plain", "224x224 cached, then only shuffled and batched", augmented=False),
    Workload(
        "small",
        "32 floats and a label cached, then only shuffled and batched",
        partial(range, 51_200),
        [feedline(small_rows), Contender("tfdata", small_rows_with_tfdata, imports=["tensorflow"], works_ahead=True)],
        [Target(2)],
    ),
]
