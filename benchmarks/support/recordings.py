"""A sound and a video with no download."""

import io

import numpy as np
from PIL import Image

from benchmarks.support.photographs import jpegs

SECONDS, SAMPLE_RATE, FRAME_RATE, WIDTH, HEIGHT = 10, 48_000, 30, 1280, 720


def write_sound(path: str) -> None:
    """One channel of a voice-like tone whose pitch and loudness wander, over noise."""
    import av

    time = np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / SAMPLE_RATE
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 12)) * np.sin(7 * time) ** 2
    samples = 5000 * voice + np.random.default_rng(0).normal(0, 100, len(time))
    frame = av.AudioFrame.from_ndarray(samples.astype(np.int16)[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    with av.open(path, "w") as output:
        stream = output.add_stream("flac", rate=SAMPLE_RATE, layout="mono")
        output.mux(stream.encode(frame) + stream.encode(None))


def write_film(path: str) -> None:
    """A pan over one photograph while another crosses it, at 2.5 Mbit/s, with a key frame every 2 s."""
    import av

    back, front = (Image.open(io.BytesIO(data)) for data in jpegs(2))
    back, front = np.array(back.resize((2 * WIDTH, 2 * HEIGHT))), np.array(front.resize((WIDTH // 3, HEIGHT // 2)))
    with av.open(path, "w") as output:
        options = {"g": str(2 * FRAME_RATE), "b": "2500000", "preset": "veryfast"}
        stream = output.add_stream("libx264", rate=FRAME_RATE, options=options, width=WIDTH, height=HEIGHT)
        for progress in np.linspace(0, 1, SECONDS * FRAME_RATE):
            view = back[int(progress * HEIGHT / 2) :, int(progress * WIDTH) :][:HEIGHT, :WIDTH].copy()
            top, left = int((1 + np.sin(9 * progress)) * HEIGHT / 4), int(progress * WIDTH / 2)
            view[top:, left:][: front.shape[0], : front.shape[1]] = front
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        output.mux(stream.encode(None))
