"""Random resized crop and flip of JPEG files to 224x224: `feedline.image` beside tf.data, and torch with Pillow."""

import io
import itertools
import math
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import CORES, Contender, Epochs, Target, Workload, grid
from benchmarks.support.ours import feedline
from benchmarks.support.photographs import jpegs

AUTOTUNE = -1
SIDE = 224
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
# feedline's rule for decoding at a reduced scale, which the peers get too: leave twice the result's size.
LEAST_DECODED = 2 * SIDE


def mosaics(count: int) -> list[bytes]:
    """4000x3000, tiled from photographs. An enlarged one would have little detail, and decode unrealistically fast."""
    tiles = [Image.open(io.BytesIO(data)) for data in jpegs(64)]
    files = [io.BytesIO() for _ in range(count)]
    for number, file in enumerate(files):
        mosaic = Image.new("RGB", (4000, 3000))
        for place, corner in enumerate(itertools.product(range(0, 4000, 500), range(0, 3000, 375)), number):
            mosaic.paste(tiles[place % len(tiles)], corner)
        mosaic.save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


class Files:
    """`samples` are (path, index), over a few files in the page cache."""

    def __init__(self, large: bool) -> None:
        contents, length, self.batch_size = (mosaics(2), 64, 2) if large else (jpegs(32), 1536, 32)
        self.folder = tempfile.TemporaryDirectory()
        paths = [Path(self.folder.name, f"{number}.jpg") for number in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content)
        self.samples = [(str(paths[index % len(paths)]), index) for index in range(length)]

    def __len__(self) -> int:
        return len(self.samples)


def pipeline(fl: Any, files: Files, antialias: bool) -> Any:
    from feedline import image

    def augment(sample: tuple[str, int], rng: np.random.Generator) -> tuple[np.ndarray, int]:
        path, index = sample
        return image.random_flip(image.random_resized_crop(path, rng, SIDE, antialias), rng), index

    return fl.source(files.samples).shuffle().random_map(augment).batch(files.batch_size)


def with_tfdata(files: Files, *, antialias: bool, calls: int, cast: bool, reduced: bool) -> Epochs:
    """The fused pipeline of TensorFlow's ImageNet models. `cast=False` leaves the result in float32."""
    import tensorflow as tf

    def decode(data: Any, window: Any, ratio: int) -> Any:
        return tf.io.decode_and_crop_jpeg(data, window // ratio, channels=3, ratio=ratio)

    def augment(path: Any, index: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], size[:2]], 0)
        if reduced:
            halvings = tf.reduce_sum(tf.cast(tf.reduce_min(size[:2]) // LEAST_DECODED >= [2, 4, 8], tf.int32))
            crop = tf.switch_case(halvings, [partial(decode, data, window, ratio) for ratio in (1, 2, 4, 8)])
        else:
            crop = tf.io.decode_and_crop_jpeg(data, window, channels=3)
        image = tf.image.resize(crop, (SIDE, SIDE), antialias=antialias)
        return tf.image.random_flip_left_right(tf.cast(image, tf.uint8) if cast else image), index

    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*files.samples)))).shuffle(len(files))
    # One endless iterator, since ending one can wait seconds for tf.data's autotuner.
    dataset = dataset.repeat().map(augment, num_parallel_calls=calls).batch(files.batch_size).prefetch(2)
    batches = dataset.as_numpy_iterator()
    return Epochs(lambda: itertools.islice(batches, len(files) // files.batch_size))


class PillowCrops:
    """The calls that torchvision's ImageFolder, RandomResizedCrop and RandomHorizontalFlip make to Pillow."""

    def __init__(self, files: Files, reduced: bool) -> None:
        self.samples, self.reduced = files.samples, reduced

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        with Image.open(self.samples[index][0]) as image:
            columns, rows = image.size
            box = self.random_box(columns, rows)
            if self.reduced:
                room = max(1, min(box[2] - box[0], box[3] - box[1]) // LEAST_DECODED)
                image.draft("RGB", (columns // room, rows // room))
            crop = image.crop([edge * image.width // columns for edge in box])
        crop = crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return np.array(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop), index

    @staticmethod
    def random_box(columns: int, rows: int) -> tuple[int, int, int, int]:
        while True:
            area, aspect = columns * rows * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if width <= columns and height <= rows:
                left, top = random.randint(0, columns - width), random.randint(0, rows - height)
                return left, top, left + width, top + height


def with_torch(files: Files, *, workers: int, reduced: bool) -> Any:
    from torch.utils.data import DataLoader

    dataset = PillowCrops(files, reduced)
    return DataLoader(dataset, files.batch_size, shuffle=True, num_workers=workers, persistent_workers=True)


def tfdata_peer(name: str, antialias: bool, reduced: bool) -> Contender:
    return Contender(
        name,
        partial(with_tfdata, antialias=antialias, reduced=reduced),
        imports=["tensorflow"],
        works_ahead=True,
        best=[{"calls": 2 * CORES, "cast": True}],
        search=grid(calls=[AUTOTUNE, CORES, 2 * CORES], cast=[False, True]),
    )


def torch_peer(name: str, reduced: bool) -> Contender:
    search = grid(workers=[CORES, CORES + 1])
    return Contender(name, partial(with_torch, reduced=reduced), imports=["torch"], best=search[-1:], search=search)


def workload(name: str, title: str, *, large: bool, antialias: bool) -> Workload:
    """On large files each peer also runs with reduced decoding, which its users have to write themselves."""
    variants = {"": False, "-reduced": True} if large else {"": False}
    contenders = [feedline(partial(pipeline, antialias=antialias))]
    contenders += [tfdata_peer("tfdata" + suffix, antialias, reduced) for suffix, reduced in variants.items()]
    targets = [Target(1.3, over="tfdata")]
    if antialias:  # Pillow always anti-aliases.
        contenders += [torch_peer("torch" + suffix, reduced) for suffix, reduced in variants.items()]
        targets.append(Target(2, over="torch"))
    return Workload(name, title, partial(Files, large), contenders, targets)


WORKLOADS = [
    workload("bilinear", "500x375, not anti-aliased", large=False, antialias=False),
    workload("antialiased", "500x375, anti-aliased", large=False, antialias=True),
    workload("12mp-bilinear", "4000x3000, not anti-aliased", large=True, antialias=False),
    workload("12mp-antialiased", "4000x3000, anti-aliased", large=True, antialias=True),
]
