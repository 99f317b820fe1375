"""Plain functions on sound, as float32 NumPy arrays with time on the first axis. They need the `audio` extra."""

from feedline.errors import require

for _library in ("av", "soundfile", "soxr"):
    require(_library, "audio")

from feedline.audio.decoding import MAX_SAMPLES, MAX_SECONDS, decode, info  # noqa: E402
from feedline.audio.formats import Info  # noqa: E402
from feedline.audio.spectrogram import log_mel  # noqa: E402

__all__ = ["MAX_SAMPLES", "MAX_SECONDS", "Info", "decode", "info", "log_mel"]
