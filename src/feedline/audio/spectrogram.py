"""The log-mel spectrogram that Whisper and many other speech models take."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from feedline.arguments import whole_number

Floats = NDArray[np.float32]

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
# This many windows and their spectra fit in the processor's cache, however long the sound is.
_WINDOWS_AT_ONCE = 128


def log_mel(samples: ArrayLike, rate: int, mels: int = 80) -> Floats:
    """The power in each band of pitch, every 10 ms, as float32 of shape (mels, frames).

    At a rate of 16,000 these are Whisper's features: windows of 25 ms, Slaney's mel scale up to half the rate, a
    logarithm that reaches 80 dB below the loudest value, and a scale of about -1 to 1. The sound is not padded to 30 s.

    Args:
        samples: One channel of floats, as `decode` gives it.
        rate: Their number in a second.
        mels: How many bands. Whisper has 80, and 128 since large-v3.
    """
    rate, mels = whole_number("rate", rate, least=1000), whole_number("mels", mels, least=1)
    sound = np.asarray(samples)
    width, hop = round(_WINDOW_SECONDS * rate), round(_HOP_SECONDS * rate)
    if sound.ndim != 1 or sound.dtype.kind != "f":
        raise ValueError(
            f"log_mel takes one channel of floats from -1 to 1, not {sound.dtype} of shape {sound.shape}. "
            "Use it before .batch(), with mono=True; divide int16 samples by 32768"
        )
    if len(sound) < hop:
        raise ValueError(f"log_mel needs at least 10 ms of sound, which is {hop} samples, not {len(sound)}")
    taper, bands = _constants(rate, width, mels)
    padded = np.pad(sound.astype(np.float32, copy=False), width // 2, mode="reflect")
    windows = sliding_window_view(padded, width)[::hop][: len(sound) // hop]
    result = np.empty((mels, len(windows)), np.float32)
    for first in range(0, len(windows), _WINDOWS_AT_ONCE):
        part = slice(first, first + _WINDOWS_AT_ONCE)
        # Only with a `norm` does NumPy stay in float32, which is several times faster. The taper undoes its division.
        amplitudes = np.abs(np.fft.rfft(windows[part] * taper, norm="forward"))
        # Not a matrix product, whose last digits would change with the number of threads, and so of workers.
        powers = np.square(amplitudes.T, dtype=np.float32, order="C")
        result[:, part] = bands.sum(powers)
    np.log10(np.maximum(result, 1e-10, out=result), out=result)
    np.maximum(result, result.max() - 8, out=result)
    result += 4
    result /= 4
    return result


@functools.lru_cache(maxsize=8)
def _constants(rate: int, width: int, mels: int) -> tuple[Floats, "_Bands"]:
    """A Hann window, and for each band a triangle of equal area over the frequencies of a window's spectrum."""
    # Slaney's scale is linear up to 1,000 Hz, which is 15 mels. From there, 27 mels multiply the frequency by 6.4.
    top = np.where(rate < 2000, rate / 2 * 15 / 1000, 15 + 27 * np.log(rate / 2000) / np.log(6.4))
    steps = np.linspace(0, top, mels + 2)
    corners = np.where(steps < 15, steps * 1000 / 15, 1000 * 6.4 ** ((steps - 15) / 27))[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    frequencies = np.fft.rfftfreq(width, 1 / rate)
    triangles = np.minimum((frequencies - low) / (peak - low), (high - frequencies) / (high - peak)).clip(0)
    taper = np.hanning(width + 1)[:-1] * width
    return taper.astype(np.float32), _Bands((triangles * 2 / (high - low)).astype(np.float32))


class _Bands:
    """Each band weighs only a few neighbouring frequencies. Those of equal width are summed in one step."""

    def __init__(self, filters: Floats) -> None:
        self._count = len(filters)
        self._groups = []
        widths = np.count_nonzero(filters, axis=1)
        for width in np.unique(widths):
            bands = np.flatnonzero(widths == width)
            frequencies = filters[bands].nonzero()[1].reshape(len(bands), width)
            self._groups.append((bands, frequencies, filters[bands[:, None], frequencies]))

    def sum(self, powers: Floats) -> Floats:
        """From (frequencies, frames) to (bands, frames)."""
        result = np.empty((self._count, powers.shape[1]), np.float32)
        for bands, frequencies, weights in self._groups:
            result[bands] = np.einsum("bf,bft->bt", weights, powers[frequencies])
        return result
