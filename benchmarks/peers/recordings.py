"""The peers' recipes for sound and video. torchcodec and SPDL need FFmpeg's shared libraries."""

import functools
import random
from typing import Any

import numpy as np

from benchmarks.peers.images import SIDE, Recipe, crop_filter, random_box
from benchmarks.support.recordings import FRAME_RATE
from benchmarks.support.storage import kept

SPEECH_RATE = 16_000
FRAMES, STRIDE = 16, 4


def mel_filters() -> str:
    """A file of Whisper's filters, so that no contender need import Transformers."""

    def write(path: str) -> None:
        from transformers import WhisperFeatureExtractor

        np.save(path, np.ascontiguousarray(WhisperFeatureExtractor().mel_filters.T, np.float32))

    return kept("mel-filters.npy", write)


def speech_with_torch(decoder: str) -> Recipe:
    """Whisper's own way to the features."""
    import torch

    window, filters = torch.hann_window(400), torch.from_numpy(np.load(mel_filters()))
    torch.set_num_threads(1)

    def with_torchcodec(path: str) -> Any:
        from torchcodec.decoders import AudioDecoder

        return AudioDecoder(path, sample_rate=SPEECH_RATE, num_channels=1).get_all_samples().data[0]

    def with_soundfile(path: str) -> Any:
        import soundfile
        import soxr

        samples, rate = soundfile.read(path, dtype="float32")
        return torch.from_numpy(samples if rate == SPEECH_RATE else soxr.resample(samples, rate, SPEECH_RATE))

    def with_spdl(path: str) -> Any:
        from spdl import io

        filters = io.get_audio_filter_desc(sample_rate=SPEECH_RATE, num_channels=1)
        return io.to_torch(io.load_audio(path, filter_desc=filters))[0]

    decode = {"torchcodec": with_torchcodec, "soundfile": with_soundfile, "spdl": with_spdl}[decoder]

    def features(path: str) -> Any:
        power = torch.stft(decode(path), 400, 160, window=window, return_complex=True)[:, :-1].abs() ** 2
        levels = (filters @ power).clamp(min=1e-10).log10()
        return ((torch.maximum(levels, levels.max() - 8) + 4) / 4).numpy()

    return features


def clip_with_torchcodec() -> Recipe:
    """FFmpeg crops and resizes, which is faster than torchvision. Each file's size is looked up once."""
    from torchcodec import transforms
    from torchcodec.decoders import VideoDecoder

    header = functools.cache(lambda path: VideoDecoder(path, seek_mode="approximate").metadata)

    def random_clip(path: str) -> Any:
        *_, width, height = random_box(header(path).width, header(path).height)
        steps = [transforms.RandomCrop((height, width)), transforms.Resize((SIDE, SIDE))]
        decoder = VideoDecoder(path, seek_mode="approximate", transforms=steps)
        first = random.randrange(len(decoder) - (FRAMES - 1) * STRIDE)
        return decoder.get_frames_at(list(range(first, first + FRAMES * STRIDE, STRIDE))).data

    return random_clip


def clip_with_spdl() -> Recipe:
    """It reads only the clip's packets. Each file's size and length are looked up once."""
    from spdl import io

    @functools.cache
    def header(path: str) -> tuple[int, int, int]:
        packets = io.demux_video(path)
        return packets.width, packets.height, len(packets)

    def random_clip(path: str) -> np.ndarray:
        width, height, frames = header(path)
        first = random.randrange(frames - (FRAMES - 1) * STRIDE)
        # Half a frame inside the neighbours' times, so that rounding can't add or drop one.
        start, end = max(0, first - 0.5) / FRAME_RATE, (first + (FRAMES - 1) * STRIDE + 0.5) / FRAME_RATE
        filters = f"trim=start={start}:end={end},framestep={STRIDE},{crop_filter(width, height)}"
        return io.to_numpy(io.load_video(path, (start, end), filter_desc=filters))

    return random_clip
