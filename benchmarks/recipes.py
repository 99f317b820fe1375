"""Whole training recipes for images, sound and video: feedline's functions, beside the usual ones.

Each recipe is a function from a path to one sample. The peers' run in torch's loader, unless they bring their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Target, Workload, grid
from benchmarks.peers import images as theirs
from benchmarks.peers.images import CACHED_SIDE, MEAN, SIDE, STD, Recipe
from benchmarks.peers.recordings import (
    FRAMES,
    SPEECH_RATE,
    STRIDE,
    clip_with_spdl,
    clip_with_torchcodec,
    mel_filters,
    speech_with_torch,
)
from benchmarks.support.batching import Batches, fetch_samples
from benchmarks.support.datasets import Files
from benchmarks.support.ours import feedline
from benchmarks.support.photographs import jpeg_files
from benchmarks.support.recordings import write_film, write_sound
from benchmarks.support.storage import kept


def photographs() -> Files:
    return Files(jpeg_files(), length=1536, batch_size=32)


def sounds() -> Files:
    mel_filters()
    return Files([kept("48000-10.flac", write_sound)], length=192, batch_size=8)


def films() -> Files:
    return Files([kept("libx264-720-10.mp4", write_film)], length=24, batch_size=2)


# feedline's recipes


def supervised(source: Any, rng: np.random.Generator) -> np.ndarray:
    from feedline import image

    pixels = image.random_flip(image.random_resized_crop(source, rng, SIDE), rng)
    pixels = image.random_erase(image.rand_augment(pixels, rng), rng, 0.25, fill=(124, 116, 104))
    return image.normalize(pixels, MEAN, STD, channels_first=True)


def contrastive(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import image

    pixels = image.random_flip(image.random_resized_crop(path, rng, SIDE, antialias=False), rng)
    if rng.random() < 0.8:
        pixels = image.color_jitter(pixels, rng, 0.4, 0.4, 0.4, 0.1)
    if rng.random() < 0.2:
        pixels = image.grayscale(pixels)
    if rng.random() < 0.5:
        pixels = image.blur(pixels, rng.uniform(0.1, 2))
    return image.normalize(pixels, MEAN, STD, channels_first=True)


def crops(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import image

    return image.random_flip(image.random_resized_crop(path, rng, SIDE), rng)


def speech(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import audio

    return audio.log_mel(audio.decode(path, SPEECH_RATE), SPEECH_RATE)


def clip(path: str, rng: np.random.Generator) -> np.ndarray:
    from feedline import video

    return video.random_clip(path, rng, FRAMES, STRIDE, SIDE)


def pipeline(fl: Any, files: Files, recipe: Callable[..., np.ndarray], cached: bool = False) -> Any:
    samples = fl.source(files.samples)
    if cached:
        samples = samples.map(lambda sample: (fl.image.resize(sample[0], CACHED_SIDE), sample[1])).cache()
    augmented = samples.shuffle().random_map(lambda sample, rng: (recipe(sample[0], rng), sample[1]))
    return augmented.batch(files.batch_size)


def ours(recipe: Callable[..., np.ndarray], cached: bool = False) -> Contender:
    return feedline(partial(pipeline, recipe=recipe, cached=cached))


# The peers' loaders


def in_torch(name: str, make: Callable[[], Recipe], imports: Sequence[str], workers: int = CORES) -> Contender:
    def build(files: Files, workers: int) -> Any:
        from torch.utils.data import DataLoader

        dataset = files.through(make())
        return DataLoader(dataset, files.batch_size, shuffle=True, num_workers=workers, persistent_workers=True)

    settings = {"best": grid(workers=[workers]), "search": grid(workers=[CORES, CORES + 1])}
    return Contender(name, build, imports=["torch", *imports], **settings)


def in_spdl(make: Callable[[], Recipe], imports: Sequence[str] = (), threads: int = CORES) -> Contender:
    """SPDL's own decoders free the interpreter lock, so they run on its threads."""

    def build(files: Files, threads: int) -> Any:
        from benchmarks.peers.spdl import Loader

        return Loader(Batches(files.through(make()), files.batch_size, fetch_samples), threads=threads, prefetch=2)

    settings = {"best": grid(threads=[threads]), "search": grid(threads=[CORES, CORES + 1, 2 * CORES])}
    return Contender("SPDL", build, imports=["spdl.io", "spdl.pipeline", *imports], works_ahead=True, **settings)


TFDATA = Contender(
    "tf.data",
    theirs.crops_with_tfdata,
    imports=["tensorflow"],
    works_ahead=True,
    best=grid(calls=[2 * CORES]),
    search=grid(calls=[CORES, 2 * CORES]),
)
VISION = ["torchvision.transforms.v2"]
TIMM = in_torch("timm", theirs.supervised_with_timm, ["timm.data"])
TORCHVISION = in_torch("torchvision", theirs.supervised_with_torchvision, VISION)
CACHED = in_torch("torchvision-cached", partial(theirs.supervised_with_torchvision, cached=True), VISION)
PILLOW = in_torch("Pillow", theirs.crops_with_pillow, [], CORES + 1)
TORCHCODEC = in_torch("torchcodec", clip_with_torchcodec, ["torchcodec.decoders", *VISION])
FFCV = Contender(
    "FFCV",
    theirs.crops_with_ffcv,
    imports=["ffcv"],
    convert=theirs.ffcv_file,
    best=grid(threads=[CORES]),
    search=grid(threads=[1, CORES]),
)


# Checks of the values


def joined(batches: list[Any], part: int) -> np.ndarray:
    return np.concatenate([np.asarray(batch[part]) for batch in batches])


def check_images(files: Files, batches: list[Any]) -> None:
    """The draws differ between contenders. But the images belong to their labels if the even ones are the bluer."""
    pixels, ids = joined(batches, 0), joined(batches, 1).ravel()
    if pixels.dtype != np.uint8:
        assert pixels.dtype == np.float32, pixels.dtype
        pixels = 255 * (pixels.transpose(0, 2, 3, 1) * STD + MEAN)
    assert pixels.shape == (len(ids), SIDE, SIDE, 3), pixels.shape
    assert -0.5 <= pixels.min() <= pixels.max() <= 255.5, "pixels are out of range"
    # After RandAugment the difference is 43 on average, and varies by 7.
    blue = pixels[..., 2]
    assert blue[ids % 2 == 0].mean() - blue[ids % 2 == 1].mean() > 12, "the images are not their labels'"


def check_speech(files: Files, batches: list[Any]) -> None:
    """Against Whisper's feature extractor. Resamplers differ a little in the highest bands."""

    def write(path: str) -> None:
        import soundfile
        import soxr
        from transformers import WhisperFeatureExtractor

        samples = soxr.resample(*soundfile.read(source, dtype="float32"), SPEECH_RATE)
        np.save(path, WhisperFeatureExtractor()(samples, sampling_rate=SPEECH_RATE, padding=False).input_features[0])

    source = files.samples[0][0]
    error = np.abs(joined(batches, 0) - np.load(kept(f"{source}.log-mel.npy", write))).mean()
    assert error < 0.01, f"the features differ from Whisper's by {error:.3f}"


def check_clips(files: Files, batches: list[Any]) -> None:
    """The film pans, so each frame differs from the one before."""
    clips = joined(batches, 0)
    assert clips.dtype == np.uint8, clips.dtype
    assert clips.shape[1] == FRAMES and sorted(clips.shape[2:]) == [3, SIDE, SIDE], clips.shape
    assert (clips[:, 1:] != clips[:, :-1]).any(axis=(2, 3, 4)).all(), "a frame came twice"


def image_workload(name: str, title: str, contenders: list[Contender], *targets: Target) -> Workload:
    return Workload(name, title, photographs, contenders, targets, check=check_images, unit="images")


WORKLOADS = [
    image_workload(
        "supervised",
        "500x375 JPEG: crop, flip, RandAugment, erase, normalize",
        [ours(supervised), TIMM, TORCHVISION, in_spdl(theirs.supervised_with_spdl, VISION, 2 * CORES)],
        Target(2.8),
    ),
    image_workload(
        "supervised-cached",
        "The same from a cache of images resized to 256, beside timm on the files",
        [ours(supervised, cached=True), TIMM, CACHED],
        Target(4, "timm"),
    ),
    image_workload(
        "contrastive",
        "500x375 JPEG: crop, flip, colour jitter, grey, blur, normalize; not anti-aliased, as albumentations isn't",
        [
            ours(contrastive),
            in_torch("albumentations", theirs.contrastive_with_albumentations, ["albumentations"], CORES + 1),
        ],
        Target(2),
    ),
    image_workload(
        "crops",
        "500x375 JPEG: anti-aliased crop and flip, to bytes",
        [ours(crops), PILLOW, TFDATA, in_spdl(theirs.crops_with_spdl, threads=CORES + 1), FFCV],
        Target(2, "Pillow"),
    ),
    Workload(
        "flac-48k",
        "10 s of FLAC at 48 kHz to log-mel at 16 kHz",
        sounds,
        [
            ours(speech),
            in_torch("torchcodec", partial(speech_with_torch, "torchcodec"), ["torchcodec.decoders"]),
            in_torch("soundfile", partial(speech_with_torch, "soundfile"), ["soundfile", "soxr"]),
            in_spdl(partial(speech_with_torch, "spdl"), ["torch"]),
        ],
        [Target(1.3, "torchcodec")],
        check=check_speech,
        unit="sounds",
    ),
    Workload(
        "h264-720p",
        "16 frames at a stride of 4, from 10 s of 720p H.264",
        films,
        [ours(clip), TORCHCODEC, in_spdl(clip_with_spdl)],
        [Target(2, "torchcodec")],
        check=check_clips,
        unit="clips",
    ),
]
