"""Sounds and videos with no download."""

import io

import numpy as np
from PIL import Image

from benchmarks.support.photographs import jpegs
from benchmarks.support.storage import kept

FRAME_RATE = 30
AUDIO_CODECS = {"flac": "flac", "mp3": "libmp3lame", "m4a": "aac", "opus": "libopus", "wav": "pcm_s16le"}
VIDEO_OPTIONS = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}


def sound(extension: str, rate: int, seconds: int = 10) -> str:
    """One channel of a voice-like tone whose pitch and loudness wander, over noise."""

    def write(path: str) -> None:
        import av

        time = np.arange(seconds * rate) / rate
        phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / rate
        voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 12)) * np.sin(7 * time) ** 2
        samples = 5000 * voice + np.random.default_rng(0).normal(0, 100, len(time))
        frame = av.AudioFrame.from_ndarray(samples.astype(np.int16)[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        with av.open(path, "w") as output:
            stream = output.add_stream(AUDIO_CODECS[extension], rate=rate, layout="mono")
            output.mux(stream.encode(frame) + stream.encode(None))

    return kept(f"{rate}-{seconds}.{extension}", write)


def film(codec: str, height: int, seconds: int = 10) -> str:
    """A pan over one photograph while another crosses it, at 2.5 Mbit/s for 720 rows, with a key frame every 2 s."""
    width = height * 16 // 9

    def write(path: str) -> None:
        import av

        back, front = (Image.open(io.BytesIO(data)) for data in jpegs(2))
        back, front = np.array(back.resize((2 * width, 2 * height))), np.array(front.resize((width // 3, height // 2)))
        with av.open(path, "w") as output:
            options = {"g": str(2 * FRAME_RATE), "b": str(2_500_000 * height**2 // 720**2), **VIDEO_OPTIONS[codec]}
            stream = output.add_stream(codec, rate=FRAME_RATE, options=options, width=width, height=height)
            for progress in np.linspace(0, 1, seconds * FRAME_RATE):
                view = back[int(progress * height / 2) :, int(progress * width) :][:height, :width].copy()
                top, left = int((1 + np.sin(9 * progress)) * height / 4), int(progress * width / 2)
                view[top:, left:][: front.shape[0], : front.shape[1]] = front
                output.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
            output.mux(stream.encode(None))

    return kept(f"{codec}-{height}-{seconds}.mp4", write)
