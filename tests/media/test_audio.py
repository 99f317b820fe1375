import contextlib
import io
import struct
import wave

import av
import fsspec
import numpy as np
import pytest
import soundfile
from scipy import signal

import feedline as fl
from feedline import audio

# The container, the codec, and the library that writes it.
KINDS = {
    "wav": ("WAV", "PCM_16", soundfile),
    "wav-24": ("WAVEX", "PCM_24", soundfile),
    "wav-float": ("WAV", "FLOAT", soundfile),
    "rf64": ("RF64", "PCM_16", soundfile),
    "flac": ("FLAC", "PCM_16", soundfile),
    "mp3": ("MP3", "MPEG_LAYER_III", soundfile),
    "vorbis": ("OGG", "VORBIS", soundfile),
    "opus": ("OGG", "OPUS", soundfile),
    "aac": ("ipod", "aac", av),
    "alac": ("ipod", "alac", av),
}
LOSSY = ("mp3", "vorbis", "opus", "aac")


def sweeps(seconds, rate, channels=1):
    """A rising tone, so that no two moments are alike, and another in each channel."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 70 * np.arange(channels) + 500 * time / seconds) * time)).astype("f")


def with_pyav(samples, rate, container, codec, file, bit_rate=None, **options):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        if bit_rate:
            stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))


def encode(kind, samples, rate):
    container, codec, library = KINDS[kind]
    file = io.BytesIO()
    if library is av:
        with_pyav(samples, rate, container, codec, file)
    else:
        soundfile.write(file, samples, rate, codec, format=container)
    return file.getvalue()


@pytest.fixture(scope="module")
def files():
    noise = np.random.default_rng(0).normal(0, 0.02, (8 * 48_000, 1)).astype("f")
    return {kind: encode(kind, sweeps(8, 48_000) + noise, 48_000) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (48_000, 6), (96_000, 2)])
def test_what_was_written_comes_back_without_the_encoders_delay(kind, rate, channels):
    if kind == "opus" or (kind, rate) == ("mp3", 96_000):
        rate = 48_000
    if kind in ("mp3", "vorbis", "opus"):  # MP3 has two channels at most, and Ogg has an order of its own for more.
        channels = min(channels, 2)
    written = sweeps(0.503, rate, channels)
    if (kind, channels) == ("aac", 6):
        written[:, 3] = 0  # the subwoofer, which keeps no such tone
    data = encode(kind, written, rate)
    assert audio.info(data) == (rate, channels, len(written))
    assert audio.info(data).seconds == len(written) / rate
    samples, mono = audio.decode(data, mono=False), audio.decode(data)
    assert (samples.shape, samples.dtype, mono.dtype) == (written.shape, np.float32, np.float32)
    assert all(each.flags.c_contiguous and each.flags.writeable for each in (samples, mono))
    assert np.abs(samples - written).mean() < (0.02 if kind in LOSSY else 2e-5)
    np.testing.assert_allclose(mono, samples.mean(axis=1), atol=1e-6)


def test_samples_are_those_that_the_standard_library_wrote():
    values, file = np.array([-32768, -1, 0, 1, 32767], "<i2"), io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, 8000, 0, "NONE", ""))
        output.writeframes(values.tobytes())
    np.testing.assert_array_equal(audio.decode(file.getvalue()), values / 32768)


@pytest.mark.parametrize("kind", ["wav", "flac", *LOSSY, "alac"])
@pytest.mark.parametrize("rate", [48_000, 16_000, 22_050])
def test_a_part_is_a_slice_of_the_whole(files, kind, rate):
    whole = audio.decode(files[kind], rate)
    assert len(whole) == 8 * rate
    for start, seconds in [(0, 0.3), (0.0123, 0.001), (1.2345, 0.5), (6.789, 0.2), (7.9, 5), (7.5, None)]:
        expected = whole[round(start * rate) :][: seconds and round(seconds * rate)]
        part = audio.decode(files[kind], rate, start=start, seconds=seconds)
        np.testing.assert_allclose(part, expected, rtol=0, atol=0 if rate == 48_000 else 2e-6, strict=True)


@pytest.mark.parametrize(("rate", "bit_rate"), [(8000, 8000), (24_000, 8000), (44_100, 32_000)])
@pytest.mark.parametrize("header", ["0", "1"])
def test_a_part_of_an_mp3_is_exact_at_the_lowest_bit_rates_and_without_a_header(rate, bit_rate, header):
    file, written = io.BytesIO(), sweeps(8, rate, 2) * (np.arange(8 * rate)[:, None] % rate < rate / 4)
    with_pyav(written, rate, "mp3", "libmp3lame", file, bit_rate, write_xing=header)
    whole = audio.decode(file.getvalue())
    assert audio.info(file.getvalue()).samples == len(whole) >= len(written)
    np.testing.assert_array_equal(audio.decode(file.getvalue(), start=7), whole[7 * rate :])
    with pytest.raises(fl.DataError, match="cut off"):
        audio.decode(file.getvalue()[:-10])


@pytest.mark.parametrize(("old", "new"), [(8000, 16_000), (44_100, 16_000), (96_000, 8000), (11_025, 48_000)])
def test_resampling_keeps_the_tone_and_parts_still_match(old, new):
    data = encode("wav-float", sweeps(2, old, 2), old)
    whole = audio.decode(data, new, mono=False)
    np.testing.assert_allclose(whole[1000:-1000], sweeps(2, new, 2)[1000:-1000], atol=1e-4)
    np.testing.assert_allclose(audio.decode(data, new, False, 1, 0.5), whole[new:][: new // 2], atol=2e-6)


def test_a_tone_above_the_new_rate_is_filtered_out():
    tone = np.sin(2 * np.pi * 10_000 * np.arange(48_000) / 48_000)
    assert np.abs(audio.decode(encode("wav-float", tone, 48_000), 16_000)[500:-500]).max() < 1e-4


def test_paths_urls_and_bytes_give_the_same(files, tmp_path):
    for kind in ("flac", "mp3"):
        path, data = tmp_path / "wrong name.wav", files[kind]
        path.write_bytes(data)
        fsspec.filesystem("memory").pipe("/audio-tests/a", data)
        for source in (path, str(path), f"file://{path}", "memory://audio-tests/a", bytearray(data), memoryview(data)):
            np.testing.assert_array_equal(audio.decode(source, seconds=0.1), audio.decode(data, seconds=0.1))
    with pytest.raises(FileNotFoundError):
        audio.decode(tmp_path / "gone.wav")


def test_files_from_a_pipe_and_files_with_tags_are_whole(files, tmp_path):
    wav, flac = bytearray(files["wav"]), bytearray(files["flac"])
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac[22:26] = bytes(4)  # the count of samples
    ape = b"APETAGEX" + struct.pack("<IIII8x", 2000, 32, 0, 0)
    id3 = b"ID3\3\0\0\0\0\0\x20" + bytes(32)
    odd = [
        ("wav", wav),
        ("flac", flac),
        ("flac", id3 + files["flac"]),
        ("mp3", id3 + files["mp3"] + b"TAG" + b"title".ljust(125, b"\0")),
        ("mp3", files["mp3"] + ape),
        ("mp3", files["mp3"] + bytes(500)),
        ("vorbis", files["vorbis"] + b"TAG" + bytes(125)),
    ]
    for kind, data in odd:
        assert audio.info(data) == (48_000, 1, 8 * 48_000)
        np.testing.assert_array_equal(audio.decode(data), audio.decode(files[kind]))


def test_a_wav_header_that_states_too_few_samples_is_never_a_short_sound(files):
    wav = files["wav"]
    for stated in 0, 4000:
        with pytest.raises(fl.DataError, match=f"unfinished.*: its header states {stated:,} bytes"):
            audio.decode(wav[:4] + struct.pack("<I", 36 + stated) + wav[8:40] + struct.pack("<I", stated) + wav[44:])
    notes = b"note" + struct.pack("<I", 5000) + b"x" * 5000
    for trailer in notes, b"\0" + notes, bytes(5000), b"ID3\3\0\0\0\0\x27\x08" + bytes(5000), b"\1" * 100:
        assert len(audio.decode(wav + trailer)) == 8 * 48_000


def test_joined_files_are_never_only_their_first_part(files):
    with pytest.raises(fl.DataError, match="joined"):
        audio.decode(files["vorbis"] * 2)
    assert len(audio.decode(files["mp3"] * 2)) >= 16 * 48_000


def test_a_telephone_codec_that_cannot_seek():
    file = io.BytesIO()
    soundfile.write(file, sweeps(1, 8000), 8000, "GSM610", format="WAV")
    np.testing.assert_array_equal(audio.decode(file.getvalue(), start=0.5), audio.decode(file.getvalue())[4000:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_off_is_never_a_short_sound(files, kind, tmp_path):
    data, path = files[kind], tmp_path / "cut off"
    for length in (0, 3, 30, len(data) // 3, len(data) * 9 // 10, len(data) - 700):
        path.write_bytes(data[:length])
        with pytest.raises(fl.DataError, match="cut off: "):
            audio.decode(path)


def test_a_cut_between_packets_is_noticed(files, tmp_path):
    with_pyav(sweeps(1, 16_000), 16_000, "ipod", "aac", str(tmp_path / "a"), movflags="faststart")
    for data in ((tmp_path / "a").read_bytes(), files["mp3"], files["flac"]):
        with av.open(io.BytesIO(data)) as container:
            last = max(packet.pos for packet in container.demux() if packet.size)
        with pytest.raises(fl.DataError):
            audio.decode(data[:last])
    with pytest.raises(fl.DataError, match="cut off"):
        audio.decode(files["vorbis"][: files["vorbis"].rindex(b"OggS")])


@pytest.mark.parametrize("kind", ["flac", *LOSSY])
@pytest.mark.parametrize("junk", [bytes(3000), np.random.default_rng(0).bytes(3000)], ids=["zeros", "noise"])
def test_a_hole_is_never_passed_over(files, kind, junk):
    data = bytearray(files[kind])
    data[len(data) // 4 : len(data) // 4 + len(junk)] = junk
    with pytest.raises(fl.DataError, match=f"a sound of {len(data):,} bytes"):
        audio.decode(data)
    try:
        late = audio.decode(data, start=7)
    except fl.DataError:
        return
    np.testing.assert_array_equal(late, audio.decode(files[kind], start=7))


@pytest.mark.parametrize(("length", "rate"), [(4000, 8000), (4096, 48_000), (4100, 11_025), (4096 * 130 + 1, 8000)])
def test_a_flac_header_that_states_too_few_samples_is_never_a_short_sound(length, rate):
    data = encode("flac", np.sin(np.arange(length, dtype="f") / 9) / 2, rate)
    assert len(audio.decode(data)) == length
    for stated in length - 1, length // 2:
        with pytest.raises(fl.DataError, match=f"states {stated:,} samples, and its last frame ends at {length:,}"):
            audio.decode(data[:22] + stated.to_bytes(4) + data[26:])


@pytest.mark.parametrize("rate", [8000, 44_100, 11_025, 37_000, 100_010])
@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\1\x20" + bytes(160)], ids=["plain", "tagged"])
def test_damage_to_a_flac_header_is_refused_or_changes_nothing(rate, tag):
    data = encode("flac", sweeps(5000 / rate, rate), rate)
    expected = audio.decode(tag + data)
    for place in range(8, 26):
        with contextlib.suppress(fl.DataError):
            damaged = tag + data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]
            np.testing.assert_array_equal(audio.decode(damaged), expected)
            assert audio.info(damaged) == (rate, 1, 5000)


@pytest.mark.parametrize("kind", ["wav", "flac"])
@pytest.mark.parametrize("lengths", [(9000, 5000), (5000, 9000)])
def test_joined_files_are_never_their_first(kind, lengths):
    joined = b"".join(encode(kind, np.sin(np.arange(length, dtype="f") / 9) / 2, 8000) for length in lengths)
    with pytest.raises(fl.DataError, match="several files joined"):
        audio.decode(joined)


def test_samples_without_a_header_are_not_taken_for_mpeg():
    frame = b"\xff\xff\xe0\x00".ljust(484, b"\0")  # as quiet samples of -1 and 224 may begin
    with pytest.raises(fl.DataError, match="no valid header"):
        audio.decode(bytes(44) + b"\1" + 2 * frame + b"\1" * 600)
    with_pyav(sweeps(1, 48_000), 48_000, "mp2", "mp2", file := io.BytesIO())
    assert len(audio.decode(file.getvalue())) >= 48_000


def test_flac_frames_that_were_copied_from_the_end_of_a_longer_file_are_whole():
    data = encode("flac", np.sin(np.arange(3 * 4096, dtype="f") / 9) / 2, 8000)
    with av.open(io.BytesIO(data)) as container:
        first, second, _ = (packet.pos for packet in container.demux() if packet.size)
    assert audio.info(data[:22] + (2 * 4096).to_bytes(4) + data[26:first] + data[second:]).samples == 2 * 4096


def test_a_damaged_index_is_never_a_short_sound(files):
    data = bytearray(files["aac"])
    place = data.rindex(b"stsz") + 400
    data[place : place + 4] = b"\xff" * 4
    with pytest.raises(fl.DataError, match="its index lists 4,295,"):
        audio.decode(data)
    data = bytearray(files["aac"])
    place = data.rindex(b"stco") - 8  # the last size, which is a fiftieth of a second
    data[place : place + 4] = b"\xff" * 4
    with pytest.raises(fl.DataError, match="damaged"):
        audio.decode(data)


@pytest.mark.parametrize(("kind", "seconds"), [("vorbis", -1.5), ("vorbis", 100), ("opus", -0.5), ("opus", 100)])
def test_an_ogg_stream_need_not_begin_at_zero(files, kind, seconds):
    file = io.BytesIO()
    with av.open(io.BytesIO(files[kind])) as source, av.open(file, "w", format="ogg") as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            packet.pts = packet.dts = packet.pts + int(seconds * 48_000)
            output.mux(packet)
    assert audio.info(file.getvalue()).seconds == 8
    np.testing.assert_array_equal(audio.decode(file.getvalue()), audio.decode(files[kind]))


def test_big_endian_wav_and_mp3_in_wav():
    written, big, mp3 = sweeps(1, 16_000), io.BytesIO(), io.BytesIO()
    soundfile.write(big, written, 16_000, "PCM_24", "BIG", "WAV")
    np.testing.assert_allclose(audio.decode(big.getvalue(), mono=False), written, atol=1e-6)
    with_pyav(written, 16_000, "wav", "libmp3lame", mp3)
    assert audio.info(mp3.getvalue()).samples == len(audio.decode(mp3.getvalue())) >= len(written)
    for file in (big, mp3):
        with pytest.raises(fl.DataError, match="cut off"):
            audio.decode(file.getvalue()[:-100])


def test_a_playlist_is_not_followed(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(files["mp3"])
    with pytest.raises(fl.DataError, match="no valid header of WAV"):
        audio.decode(b"ffconcat version 1.0\nfile a.mp3\n")


def test_limits_are_checked_from_the_header(files):
    flac = encode("flac", np.zeros(2 * 3600 * 100, "f"), 100)
    with pytest.raises(fl.DataError, match=r"7,200\.0 seconds.*limit of 3,600"):
        audio.decode(flac)
    for kind in ("wav", "aac"):
        assert len(audio.decode(files[kind], max_seconds=8, max_samples=8 * 48_000)) == 8 * 48_000
        assert len(audio.decode(files[kind], start=7, max_seconds=1)) == 48_000
        for options in ({"max_seconds": 7.9}, {"max_samples": 8 * 48_000 - 1}, {"rate": 10**9}):
            with pytest.raises(fl.DataError, match="max_seconds and max_samples"):
                audio.decode(files[kind], **options)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "aac"])
@pytest.mark.parametrize("rate", [None, 16_000])
def test_a_start_after_the_end_is_an_error(files, kind, rate):
    for start in (8, 100):
        with pytest.raises(fl.DataError, match="lasts 8 seconds"):
            audio.decode(files[kind], rate, start=start)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: audio.decode(np.zeros(5)), TypeError, "a path, a URL or bytes, not ndarray"),
        (lambda: audio.decode(b"", 16e3), TypeError, "rate must be an integer"),
        (lambda: audio.decode(b"", start=-1), ValueError, "start must be"),
        (lambda: audio.decode(b"", seconds=float("nan")), ValueError, "seconds positive"),
        (lambda: audio.log_mel(np.zeros((500, 2)), 16_000), ValueError, "mono=True"),
        (lambda: audio.log_mel(np.zeros(500, np.int16), 16_000), ValueError, "32768"),
        (lambda: audio.log_mel(np.zeros(159), 16_000), ValueError, "160 samples"),
    ],
)
def test_bad_arguments_say_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_log_mel_gives_whispers_features():
    transformers = pytest.importorskip("transformers")
    noise = np.random.default_rng(0).normal(0, 0.05, 48_077).astype("f")
    for mels in (80, 128):
        whisper = transformers.WhisperFeatureExtractor(feature_size=mels)
        for samples in (noise, sweeps(3, 16_000)[::-1, 0], noise[:401].astype("d"), np.zeros(1600, "f")):
            [expected] = whisper(samples, sampling_rate=16_000, padding=False, return_tensors="np").input_features
            np.testing.assert_allclose(audio.log_mel(samples, 16_000, mels), expected, atol=1e-4, strict=True)
        [expected] = whisper(noise, sampling_rate=16_000).input_features
        np.testing.assert_allclose(
            audio.log_mel(np.pad(noise, (0, 480_000 - 48_077)), 16_000, mels), expected, atol=1e-4
        )


def test_log_mel_is_the_same_with_any_number_of_threads():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    noise = np.random.default_rng(0).normal(0, 0.05, 48_000).astype("f")
    with threadpoolctl.threadpool_limits(1):  # as in a worker
        expected = audio.log_mel(noise, 16_000)
    with threadpoolctl.threadpool_limits(2):
        np.testing.assert_array_equal(audio.log_mel(noise, 16_000), expected)


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000, 96_000])
def test_log_mel_follows_a_rising_tone_at_other_rates(rate):
    features = audio.log_mel(signal.chirp(np.arange(rate) / rate, 100, 1, 0.49 * rate), rate, 40)
    loudest = features.argmax(axis=0)[2:-2]
    assert features.shape == (40, 100)
    assert (np.diff(loudest) >= 0).all() and loudest[-1] == 39
