"""Whole training recipes for images, sound and video: feedline's functions, beside the usual ones in torch's loader.

The peers need torchvision, timm, albumentations and torchcodec, and torchcodec needs FFmpeg's shared libraries. Each
recipe is a function from a path to one sample.
"""

import io
import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import CORES, Contender, Setting, Target, Workload, grid
from benchmarks.support import recordings
from benchmarks.support.ours import feedline
from benchmarks.support.photographs import jpegs

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, CACHED_SIDE = 224, 256
SPEECH_RATE = 16_000
FRAMES, STRIDE = 16, 4

Recipe = Callable[[Any], Any]


class Files:
    """`samples` are (path, index), over a few files in the page cache."""

    def __init__(self, paths: list[str], length: int, batch_size: int) -> None:
        self.samples = [(paths[index % len(paths)], index) for index in range(length)]
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.samples)


class Photographs(Files):
    def __init__(self, length: int = 1536, zoom: int = 1) -> None:
        self.folder = tempfile.TemporaryDirectory()
        paths = [str(Path(self.folder.name, f"{number}.jpg")) for number in range(32)]
        for path, content in zip(paths, jpegs(len(paths))):  # Larger ones are tiled, so that they are as detailed.
            Image.fromarray(np.tile(Image.open(io.BytesIO(content)), (zoom, zoom, 1))).save(path, quality=90)
        super().__init__(paths, length, batch_size=32)


def sounds(extension: str, rate: int) -> Files:
    return Files([recordings.sound(extension, rate)], length=192, batch_size=8)


def films(codec: str, height: int, seconds: int = 10) -> Files:
    return Files([recordings.film(codec, height, seconds)], length=24 if height > 360 else 64, batch_size=2)


# feedline's recipes


def supervised(source: Any, rng: np.random.Generator) -> np.ndarray:
    from feedline import image

    pixels = image.random_flip(image.random_resized_crop(source, rng, SIDE), rng)
    pixels = image.random_erase(image.rand_augment(pixels, rng), rng, 0.25, fill=(124, 116, 104))
    return image.normalize(pixels, MEAN, STD, channels_first=True)


def contrastive(path: str, rng: np.random.Generator, antialias: bool) -> np.ndarray:
    from feedline import image

    pixels = image.random_flip(image.random_resized_crop(path, rng, SIDE, antialias), rng)
    if rng.random() < 0.8:
        pixels = image.color_jitter(pixels, rng, 0.4, 0.4, 0.4, 0.1)
    if rng.random() < 0.2:
        pixels = image.grayscale(pixels)
    if rng.random() < 0.5:
        pixels = image.blur(pixels, rng.uniform(0.1, 2))
    return image.normalize(pixels, MEAN, STD, channels_first=True)


def speech(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import audio

    return audio.log_mel(audio.decode(path, SPEECH_RATE), SPEECH_RATE)


def clip(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import video

    return video.random_clip(path, rng, FRAMES, STRIDE, SIDE)


def ours(recipe: Callable[..., np.ndarray], name: str = "feedline", cached: bool = False) -> Contender:
    def pipeline(fl: Any, files: Files) -> Any:
        samples = fl.source(files.samples)
        if cached:
            samples = samples.map(lambda sample: (fl.image.resize(sample[0], CACHED_SIDE), sample[1])).cache()
        augmented = samples.shuffle().random_map(lambda sample, rng: (recipe(sample[0], rng), sample[1]))
        return augmented.batch(files.batch_size)

    return feedline(pipeline, name)


# The peers' recipes


def open_rgb(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def supervised_with_torchvision(backend: str, cached: bool = False) -> Recipe:
    """`cached` keeps each file's resized pixels in the worker, which its users have to write themselves."""
    import functools

    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    read: Recipe = open_rgb if backend == "pillow" else partial(decode_image, mode="RGB")
    if cached:
        read = functools.cache(v2.Compose([read, v2.Resize(CACHED_SIDE)]).__call__)
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.RandAugment()]
    steps += [v2.PILToTensor()] if backend == "pillow" else []
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    transform = v2.Compose([*steps, v2.RandomErasing(0.25, inplace=True)])
    return lambda path: transform(read(path))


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


def speech_with_torch(decoder: str) -> Recipe:
    """Whisper's own way to the features. The values of the filters don't change the time."""
    import torch

    window, filters = torch.hann_window(400), torch.rand(80, 201)

    def with_torchcodec(path: str) -> Any:
        from torchcodec.decoders import AudioDecoder

        return AudioDecoder(path, sample_rate=SPEECH_RATE, num_channels=1).get_all_samples().data[0]

    def with_soundfile(path: str) -> Any:
        import soundfile
        import soxr

        samples, rate = soundfile.read(path, dtype="float32")
        return torch.from_numpy(samples if rate == SPEECH_RATE else soxr.resample(samples, rate, SPEECH_RATE))

    def features(path: str) -> Any:
        samples = with_torchcodec(path) if decoder == "torchcodec" else with_soundfile(path)
        power = torch.stft(samples, 400, 160, window=window, return_complex=True)[:, :-1].abs() ** 2
        levels = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    return features


def clip_with_torchcodec(seek: str, resize: str) -> Recipe:
    """`resize="decoder"` has FFmpeg crop and resize, which takes a second look at the header for the size."""
    import torch
    from torchcodec import transforms
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(SIDE)
    shapes: dict[str, tuple[int, int]] = {}

    def random_clip(path: str) -> Any:
        steps = None
        if resize == "decoder":
            if path not in shapes:
                header = VideoDecoder(path, seek_mode="approximate").metadata
                shapes[path] = header.height, header.width
            box = crop.make_params([torch.empty(()).expand(3, *shapes[path])])
            steps = [transforms.RandomCrop((box["height"], box["width"])), transforms.Resize((SIDE, SIDE))]
        decoder = VideoDecoder(path, seek_mode=seek, transforms=steps)
        first = random.randrange(len(decoder) - (FRAMES - 1) * STRIDE)
        frames = decoder.get_frames_at(list(range(first, first + FRAMES * STRIDE, STRIDE))).data
        return frames if steps else crop(frames)

    return random_clip


class Dataset:
    def __init__(self, files: Files, recipe: Recipe) -> None:
        self.samples, self.recipe = files.samples, recipe

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.recipe(self.samples[index][0]), index


def peer(name: str, make: Callable[..., Recipe], best: Setting | None = None, **choices: list[Any]) -> Contender:
    def build(files: Files, workers: int, **options: Any) -> Any:
        from torch.utils.data import DataLoader

        dataset = Dataset(files, make(**options))
        return DataLoader(dataset, files.batch_size, shuffle=True, num_workers=workers, persistent_workers=True)

    search = grid(workers=[CORES, CORES + 1], **choices)
    return Contender(name, build, imports=["torch"], best=[{"workers": CORES, **(best or {})}], search=search)


BACKENDS = ["pillow", "tensor"]
SUPERVISED_PEERS = [
    peer("timm", supervised_with_timm),
    peer("torchvision", supervised_with_torchvision, {"backend": "pillow"}, backend=BACKENDS),
]
CACHED_PEER = peer(
    "torchvision-cached", partial(supervised_with_torchvision, cached=True), {"backend": "pillow"}, backend=BACKENDS
)


def speech_workload(extension: str, rate: int) -> Workload:
    decoders = ["torchcodec"] if extension == "m4a" else ["torchcodec", "soundfile"]
    contenders = [ours(speech), *(peer(name, partial(speech_with_torch, name)) for name in decoders)]
    title = f"10 s of {extension} at {rate / 1000:g} kHz to log-mel at 16 kHz"
    targets = [Target(1.3, over="torchcodec")]
    return Workload(f"{extension}-{rate // 1000}k", title, partial(sounds, extension, rate), contenders, targets)


def clip_workload(name: str, codec: str, height: int, seconds: int = 10) -> Workload:
    best = {
        "seek": "exact" if codec == "libx265" else "approximate",
        "resize": "decoder" if height > 360 else "torchvision",
    }
    choices = {"seek": ["exact", "approximate"], "resize": ["torchvision", "decoder"]}
    contenders = [ours(clip), peer("torchcodec", clip_with_torchcodec, best, **choices)]
    title = f"16 frames at a stride of 4, from {seconds} s of {height}p"
    return Workload(name, title, partial(films, codec, height, seconds), contenders, [Target(2)])


WORKLOADS = [
    Workload(
        "supervised",
        "500x375 JPEG: crop, flip, RandAugment, erase, normalize",
        Photographs,
        [ours(supervised), *SUPERVISED_PEERS],
        [Target(2.8)],
    ),
    Workload(
        "supervised-cached",
        "the same from a cache of images resized to 256, beside the peers on JPEG files and on such a cache",
        Photographs,
        [ours(supervised, cached=True), *SUPERVISED_PEERS, CACHED_PEER],
        [Target(4, over="timm"), Target(4, over="torchvision"), Target(2, over="torchvision-cached")],
    ),
    Workload(
        "supervised-large",
        "the same from 1500x1125 JPEG",
        partial(Photographs, 256, zoom=3),
        [ours(supervised), *SUPERVISED_PEERS],
        [Target(2)],
    ),
    Workload(
        "contrastive",
        "500x375 JPEG: crop, flip, colour jitter, grey, blur, normalize",
        Photographs,
        [
            ours(partial(contrastive, antialias=False)),
            ours(partial(contrastive, antialias=True), "feedline-antialiased"),
            peer("albumentations", contrastive_with_albumentations),
        ],
        [Target(2)],
    ),
    speech_workload("flac", 48_000),
    speech_workload("flac", 16_000),
    speech_workload("mp3", 48_000),
    speech_workload("m4a", 44_100),
    clip_workload("h264-720p", "libx264", 720),
    clip_workload("h264-360p", "libx264", 360),
    clip_workload("h264-360p-long", "libx264", 360, seconds=1200),
    clip_workload("hevc-720p", "libx265", 720),
    clip_workload("vp9-360p", "libvpx-vp9", 360),
]
