"""Images, sounds and videos, whose headers feedline walks before a library decodes them."""

import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
from PIL import Image

import feedline as fl
from soak.fuzz import mutations
from soak.fuzz.target import Sample, expect

_PIXELS = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
_WAVE = np.sin(np.arange(4000, dtype=np.float32) / 9) / 2


def _sample(content: bytes, decode: Callable[[bytes], Any], has_checksums: bool = False) -> Sample:
    if not has_checksums:
        return Sample(content, mutations.of_bytes, decode)
    wanted = decode(content)
    return Sample(content, mutations.of_bytes, lambda damaged: expect(decode(damaged), wanted))


def image(folder: Path) -> Iterator[Sample]:
    def decode(content: bytes) -> Any:
        return fl.image.decode(content, max_pixels=10**6), fl.image.resize(content, (4, 4), max_pixels=10**6)

    turned = Image.Exif()
    turned[0x112] = 6
    choices = [("JPEG", {}), ("JPEG", {"exif": turned}), ("JPEG", {"progressive": True}), ("PNG", {"exif": turned})]
    for format, options in [*choices, ("TIFF", {"exif": turned}), ("WEBP", {"exif": turned}), ("GIF", {}), ("BMP", {})]:
        Image.fromarray(_PIXELS).save(file := io.BytesIO(), format, **options)
        yield _sample(file.getvalue(), decode, has_checksums=format == "PNG")


def _encoded(container: str, codec: str, frames: list[Any], muxing: dict[str, str], **settings: Any) -> bytes:
    with av.open(file := io.BytesIO(), "w", format=container, options={"fflags": "bitexact", **muxing}) as output:
        stream = output.add_stream(codec, **settings)
        for frame in [*frames, None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def audio(folder: Path) -> Iterator[Sample]:
    def decode(content: bytes) -> Any:
        fl.audio.info(content)
        fl.audio.decode(content, 16_000, start=0.1, seconds=0.1, max_seconds=10)
        return fl.audio.decode(content, max_seconds=10)

    for format, subtype in ("WAV", "PCM_16"), ("RF64", "FLOAT"), ("WAV", "IMA_ADPCM"), ("FLAC", "PCM_16"):
        soundfile.write(file := io.BytesIO(), _WAVE, 8000, subtype, format=format)
        yield _sample(file.getvalue(), decode, has_checksums=format == "FLAC")
    for container, codec in ("mp3", "libmp3lame"), ("ogg", "libopus"), ("ipod", "aac"):
        frame = av.AudioFrame.from_ndarray(_WAVE[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        content = _encoded(container, codec, [frame], {}, rate=8000, layout="mono")
        yield _sample(content, decode, has_checksums=container == "ogg")


def video(folder: Path) -> Iterator[Sample]:
    decode = functools.partial(fl.video.frames, times=[0, 0.2], max_seconds=10, max_pixels=10**6)
    fragments = {"movflags": "frag_keyframe+empty_moov"}
    for container, muxing in ("mp4", {}), ("mp4", fragments), ("matroska", {}), ("avi", {}), ("mpegts", {}):
        frames = [av.VideoFrame.from_ndarray(_PIXELS // (1 + number), "rgb24") for number in range(8)]
        yield _sample(_encoded(container, "mpeg4", frames, muxing, rate=25, width=32, height=16), decode)
