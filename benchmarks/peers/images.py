"""The peers' image recipes. Most are a function that makes a function from a path to one sample."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import Epochs
from benchmarks.support.datasets import Files
from benchmarks.support.storage import kept

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, CACHED_SIDE = 224, 256
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)

Recipe = Callable[[Any], Any]


def open_rgb(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def random_box(columns: int, rows: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of a random resized crop."""
    while True:
        area, aspect = columns * rows * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= columns and height <= rows:
            return random.randint(0, columns - width), random.randint(0, rows - height), width, height


def crop_filter(columns: int, rows: int) -> str:
    """A random resized crop as FFmpeg's filters, which resize before they convert the colours."""
    left, top, width, height = random_box(columns, rows)
    return f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"


def crops_with_pillow() -> Recipe:
    """The calls that torchvision's transforms make to Pillow, without their overhead."""

    def crop(path: str) -> np.ndarray:
        with Image.open(path) as image:
            left, top, width, height = random_box(*image.size)
            part = image.crop((left, top, left + width, top + height))
        part = part.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return np.array(part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else part)

    return crop


def crops_with_spdl() -> Recipe:
    from spdl import io

    def crop(path: str) -> np.ndarray:
        packets = io.demux_image(path)
        filters = crop_filter(packets.width, packets.height) + random.choice(["", ",hflip"])
        return io.to_numpy(io.convert_frames(io.decode_packets(packets, filter_desc=filters)))

    return crop


def crops_with_tfdata(files: Files, *, calls: int) -> Epochs:
    """The fused pipeline of TensorFlow's ImageNet models, which decodes only the crop."""
    # One endless iterator, since ending one can wait seconds for tf.data's autotuner.
    batches = tfdata_crops(files, calls).as_numpy_iterator()
    return Epochs(lambda: itertools.islice(batches, len(files) // files.batch_size))


def tfdata_crops(files: Files, calls: int, epochs: int | None = None) -> Any:
    import tensorflow as tf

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
        crop = tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.image.resize(crop, (SIDE, SIDE), antialias=True)
        return tf.image.random_flip_left_right(tf.cast(image, tf.uint8)), index

    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*files.samples)))).shuffle(len(files))
    return dataset.repeat(epochs).map(augment, num_parallel_calls=calls).batch(files.batch_size).prefetch(2)


def ffcv_file(files: Files) -> str:
    """FFCV reads only its own format. This one holds JPEGs of the same size and quality."""

    def write(path: str) -> None:
        from ffcv.fields import IntField, RGBImageField
        from ffcv.writer import DatasetWriter

        fields = {"image": RGBImageField(write_mode="jpg", jpeg_quality=90), "label": IntField()}
        DatasetWriter(path, fields, num_workers=1).from_indexed_dataset(files.through(open_rgb))

    return kept(f"photographs-{len(files)}.beton", write)


def crops_with_ffcv(files: Files, *, threads: int) -> Any:
    """It decodes with libjpeg's fast, approximate transform, and resizes by OpenCV's areas."""
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip

    steps = {"image": [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()], "label": [IntDecoder()]}
    return Loader(ffcv_file(files), files.batch_size, threads, order=OrderOption.RANDOM, pipelines=steps)


def _after_the_crop() -> list[Any]:
    import torch
    from torchvision.transforms import v2

    steps = [v2.RandAugment(), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    return [*steps, v2.Normalize(MEAN, STD, inplace=True), v2.RandomErasing(0.25, inplace=True)]


def supervised_with_torchvision(cached: bool = False) -> Recipe:
    """On Pillow's images, which is faster than on tensors. `cached` keeps each file's resized pixels in the worker."""
    from torchvision.transforms import v2

    read = functools.cache(v2.Compose([open_rgb, v2.Resize(CACHED_SIDE)]).__call__) if cached else open_rgb
    transform = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), *_after_the_crop()])
    return lambda path: transform(read(path))


def supervised_with_spdl() -> Recipe:
    """SPDL decodes, crops and flips. It has no RandAugment, so the rest is torchvision's."""
    import torch
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    crop, rest = crops_with_spdl(), v2.Compose(_after_the_crop())
    return lambda path: rest(Image.fromarray(crop(path))).numpy()


def supervised_with_timm() -> Recipe:
    """Each of timm's two operations is left out half of the time, so it does less than the others."""
    from timm.data import create_transform

    transform = create_transform(
        SIDE, is_training=True, auto_augment="rand-m9-n2", re_prob=0.25, interpolation="bilinear"
    )
    return lambda path: transform(open_rgb(path))


def contrastive_with_albumentations() -> Recipe:
    """Its resizing is not anti-aliased."""
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    transform = a.Compose(
        [
            a.RandomResizedCrop((SIDE, SIDE)),
            a.HorizontalFlip(),
            a.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            a.ToGray(p=0.2),
            a.GaussianBlur(sigma_limit=(0.1, 2), p=0.5),
            a.Normalize(MEAN, STD),
            a.ToTensorV2(),
        ]
    )
    return lambda path: transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]
