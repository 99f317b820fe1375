import functools
import io
import itertools
import os
import re
import subprocess
import sys
from fractions import Fraction

import av
import fsspec
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import feedline as fl
from feedline import video
from feedline.video import reading

COUNT, HEIGHT, WIDTH = 40, 64, 96
B_FRAMES = {"bf": "3", "g": "12", "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GOP = {**B_FRAMES, "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
X265 = "log-level=none:keyint=12:bframes=3:b-adapt=0:pools=none"
UNEVEN = tuple(np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 7], COUNT)).tolist())
KINDS = {
    "b-frames": {},
    "variable rate": {"ticks": UNEVEN},
    "start offset": {"ticks": range(300, 300 + COUNT)},
    "long last frames": {"ticks": (*range(COUNT - 2), 100, 300)},
    "edit list": {"ticks": range(-5, COUNT - 5)},
    "open gop": {"options": OPEN_GOP},
    "intra refresh": {"options": {"x264-params": "intra-refresh=1:keyint=12"}},
    "interlaced": {"options": {"x264-params": "tff=1:keyint=12"}},
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "10 bits": {"pixels": "yuv420p10le"},
    "full colour": {"pixels": "yuv444p"},
    "bt709 full range": {"options": {**B_FRAMES, "colorspace": "bt709", "color_range": "pc"}},
    "matroska": {"container": "matroska", "ticks": UNEVEN},
    "live matroska": {"container": "matroska", "muxing": {"live": "1"}},
    "transport stream": {"container": "mpegts", "ticks": range(300, 300 + COUNT)},
    "variable rate in a transport stream": {"container": "mpegts", "ticks": UNEVEN},
    "variable rate in fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}, "ticks": UNEVEN},
    "camcorder": {"container": "mpegts", "muxing": {"mpegts_m2ts_mode": "1"}},
    "matroska that begins after five hours": {"container": "matroska", "ticks": range(540_000, 540_000 + COUNT)},
    "hevc": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc layers": {"codec": "libx265", "options": {"x265-params": X265 + ":temporal-layers=3"}},
    "vp8": {"container": "webm", "codec": "libvpx", "options": {"g": "12"}},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "av1": {"codec": "libsvtav1", "options": {"g": "12", "preset": "12"}},
    "mpeg4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mpeg2": {"container": "mpegts", "codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "avi mpeg4": {"container": "avi", "codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "avi h264": {"container": "avi"},
    "avi mjpeg": {"container": "avi", "codec": "mjpeg", "pixels": "yuvj420p", "options": {}},
    "odd grey": {"container": "matroska", "codec": "ffv1", "pixels": "gray", "options": {}, "shape": (5, 3)},
}


@functools.cache
def photo():
    return load_sample_image("china.jpg")


def encode(
    file=None,
    container="mp4",
    codec="libx264",
    options=B_FRAMES,
    ticks=range(COUNT),
    pixels="yuv420p",
    shape=(HEIGHT, WIDTH),
    muxing=None,
    turn=None,
):
    """A pan over a photograph, at 30 ticks a second."""
    memory = io.BytesIO()
    with av.open(file or memory, "w", format=container, options=muxing) as output:
        stream = output.add_stream(codec, rate=30, options=dict(options))
        stream.codec_context.height, stream.codec_context.width = shape
        stream.codec_context.pix_fmt = pixels
        if turn:
            stream.set_display_rotation(*turn)
        for number, tick in enumerate(ticks):
            view = photo()[120 + number :, 100 + 3 * number :][: shape[0], : shape[1]]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(view))
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return memory.getvalue()


def plain_decode(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@functools.cache
def made(kind):
    data = encode(**KINDS[kind])
    return data, plain_decode(data)


def with_pillow(frames, shape, box=None):
    return np.stack([Image.fromarray(each).crop(box).resize(shape[::-1], Image.Resampling.BILINEAR) for each in frames])


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_exactly_those_of_a_plain_decode(kind):
    data, expected = made(kind)
    ticks = np.array([tick for tick in KINDS[kind].get("ticks", range(COUNT)) if tick >= 0])
    times, about = (ticks - ticks[0]) / 30, video.info(data)
    assert (about.frames, about.height, about.width) == expected.shape[:3]
    np.testing.assert_allclose(about.times, times, atol=0.001)
    assert times[-1] < about.seconds <= times[-1] + np.diff(times).max() + 0.002
    np.testing.assert_array_equal(video.frames(data, times), expected, strict=True)
    rng = np.random.default_rng(0)
    for numbers in [[0], [11], [12], [23, 10], [-1, -1], *rng.integers(len(times), size=(5, 4))]:
        np.testing.assert_array_equal(video.frames(data, times[numbers]), expected[numbers])
    np.testing.assert_array_equal(video.frames(data, [*times[1:] - 0.005, about.seconds]), expected)


@pytest.mark.parametrize("kind", ["b-frames", "edit list", "matroska", "transport stream", "hevc", "vp9", "av1"])
def test_common_files_are_not_decoded_from_their_start(kind, monkeypatch):
    data, expected = made(kind)
    monkeypatch.delattr(reading.Video, "_from_the_start")
    numbers = [1, 11, 13, 14, 30, -1]
    np.testing.assert_array_equal(video.frames(data, video.info(data).times[numbers]), expected[numbers])


def remux(kind, container, first=0, change=lambda packet: None, sound_seconds=0, more=b""):
    file = io.BytesIO()
    with av.open(io.BytesIO(made(kind)[0] + more)) as source, av.open(file, "w", format=container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        if sound_seconds:
            sound = output.add_stream("aac", rate=8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, sound_seconds * 8000), "f"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            output.mux(sound.encode(silence) + sound.encode(None))
        for packet in list(source.demux())[first:-1]:
            packet.stream = stream
            change(packet)
            output.mux(packet)
    return file.getvalue()


def in_stored_order(packet):
    packet.pts = packet.dts = packet.dts + 1024


def as_key(packet):
    packet.is_keyframe = True


REMUXED = {
    "begins between key frames": lambda: remux("transport stream", "mpegts", first=5),
    "times are not reordered": lambda: remux("b-frames", "mp4", change=in_stored_order),
    "hevc's times are not reordered": lambda: remux("hevc", "mp4", change=in_stored_order),
    "false key frames": lambda: remux("b-frames", "mp4", change=as_key),
    "false key frames in mpeg4": lambda: remux("mpeg4", "mp4", change=as_key),
    "longer sound": lambda: remux("b-frames", "mp4", sound_seconds=3),
    "longer sound in matroska": lambda: remux("b-frames", "matroska", sound_seconds=3),
    "a title that is not UTF-8": lambda: made("b-frames")[0].replace(b"VideoHandler", b"Vid\xe9oHandler"),
}


@pytest.mark.parametrize("kind", REMUXED)
def test_files_from_careless_tools(kind):
    data = REMUXED[kind]()
    expected, times = plain_decode(data), video.info(data).times
    assert len(times) == len(expected) >= COUNT - 12
    np.testing.assert_array_equal(video.frames(data, times), expected)
    for number in range(0, len(times), 3):
        np.testing.assert_array_equal(video.frames(data, times[[number]]), expected[[number]])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rotation_tag_is_obeyed(degrees, mirrored):
    data = encode(ticks=range(3), turn=(degrees, mirrored))
    expected = np.rot90(plain_decode(data), degrees // 90, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    assert (video.info(data).height, video.info(data).width) == expected.shape[1:3]
    np.testing.assert_array_equal(video.frames(data, np.arange(3) / 30), expected)
    clip = video.random_clip(data, Draws(0, 0, 0, 0, 0.999), 3, 1, (20, 30), scale=(1 / 6, 1 / 6), ratio=(1, 1))
    top_right = (expected.shape[2] - 32, 0, expected.shape[2], 32)
    assert np.abs(clip.astype(int) - with_pillow(expected, (20, 30), top_right)).mean() < 3


class Draws:
    """A generator whose numbers are given."""

    def __init__(self, *numbers):
        self.random = iter(numbers).__next__


@pytest.mark.parametrize("kind", ["b-frames", "10 bits", "full colour", "bt709 full range", "avi mjpeg", "odd grey"])
@pytest.mark.parametrize("size", [32, (21, 77), (128, 128)])
def test_resized_frames_are_close_to_pillows(kind, size):
    data, expected = made(kind)
    clip = video.frames(data, [0.1, 1], size)
    assert size in (clip.shape[1:3], min(clip.shape[1:3]))
    assert np.abs(clip.astype(int) - with_pillow(expected[[3, 30]], clip.shape[1:3])).mean() < 2.5


@pytest.mark.parametrize("kind", ["variable rate", "avi mpeg4"])
def test_random_clips_begin_anywhere_and_keep_their_stride(kind):
    (data, expected), rng, firsts = made(kind), np.random.default_rng(0), set()
    for _ in range(30):
        clip = video.random_clip(data, rng, 8, 5, (HEIGHT, WIDTH), scale=(1, 1), ratio=(1.5, 1.5))
        [first] = np.flatnonzero((expected == clip[0]).all(axis=(1, 2, 3)))
        np.testing.assert_array_equal(clip, expected[first::5][:8], strict=True)
        firsts.add(first)
    assert firsts == {0, 1, 2, 3, 4}


def test_a_short_video_is_an_error_unless_it_is_padded():
    (data, expected), rng = made("b-frames"), np.random.default_rng(0)
    with pytest.raises(fl.DataError, match=r"has 40 frames.*span 61.*pad=True"):
        video.random_clip(data, rng)
    clip = video.random_clip(data, rng, 4, 20, (HEIGHT, WIDTH), scale=(1, 1), ratio=(1.5, 1.5), pad=True)
    np.testing.assert_array_equal(clip, expected[[0, 20, 39, 39]])
    assert video.random_clip(made("odd grey")[0], rng, pad=True).shape == (16, 224, 224, 3)


def test_paths_urls_and_bytes_give_the_same_and_a_changed_file_is_listed_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_LARGE_FILE_BYTES", 0)
    path = tmp_path / "wrong name.avi"
    for kind in ("b-frames", "matroska", "avi mpeg4"):
        data, expected = made(kind)
        path.write_bytes(data)
        fsspec.filesystem("memory").pipe("/video-tests/a", data)
        for source in (path, str(path), f"file://{path}", "memory://video-tests/a", memoryview(data)):
            np.testing.assert_array_equal(video.frames(source, video.info(data).times[20:22]), expected[20:22])
    with pytest.raises(FileNotFoundError):
        video.info(tmp_path / "gone.mp4")


@pytest.mark.parametrize("kind", ["b-frames", "faststart", "matroska", "vp9", "avi mpeg4"])
def test_a_file_that_is_cut_off_is_never_a_short_clip(kind, tmp_path):
    path = tmp_path / "cut off"
    if kind == "faststart":
        encode(str(path), muxing={"movflags": "faststart"})
    data = path.read_bytes() if kind == "faststart" else made(kind)[0]
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for length in (0, 20, starts[12], starts[20] + 5, starts[-1], starts[-1] + 5):
        path.write_bytes(data[:length])
        with pytest.raises(fl.DataError, match="cut off: "):
            video.random_clip(path, np.random.default_rng(0), 2, 1, pad=True)


@pytest.mark.parametrize("kind", ["b-frames", "fragments", "matroska", "transport stream", "hevc", "vp9", "avi mpeg4"])
@pytest.mark.parametrize("junk", [bytes(600), np.random.default_rng(0).bytes(600)], ids=["zeros", "noise"])
def test_a_hole_is_never_passed_over(kind, junk):
    data = bytearray(made(kind)[0])
    with av.open(io.BytesIO(data)) as container:
        place = [packet.pos for packet in container.demux()][14]
    data[place : place + len(junk)] = junk
    with pytest.raises(fl.DataError, match=f"a video of {len(data):,} bytes"):
        video.frames(data, video.info(made(kind)[0]).times)


def places_of_headers(kind):
    """Where the container says what belongs to which frame."""
    data = made(kind)[0]
    if kind == "b-frames":
        return range(data.index(b"stts") - 4, data.index(b"stco"), 7)
    if kind == "fragments":
        return [found.start() + step for found in re.finditer(b"moof", data) for step in range(-4, 100, 5)]
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    if kind in ("transport stream", "camcorder"):
        starts = [data.index(b"\0\0\1\xe0", start) for start in starts]
        return [start + step for start in starts[::13] for step in (-60, *range(-4, 7), 10, 19, 22)]
    return [start + step for start in starts[::6] for step in range(-4, 5)]


@pytest.mark.parametrize(
    "kind", ["b-frames", "fragments", "matroska", "live matroska", "vp9", "transport stream", "camcorder"]
)
def test_an_overwritten_header_never_loses_frames(kind):
    rng = np.random.default_rng(0)
    for place in places_of_headers(kind):
        for junk in (bytes(64), rng.bytes(64)):
            data = bytearray(made(kind)[0])
            data[place : place + 64] = junk
            try:
                times = video.info(data).times
                if len(times) != COUNT:
                    video.frames(data, times)
            except fl.DataError:
                continue
            assert len(times) == COUNT, place


def test_a_lost_packet_of_a_transport_stream_is_noticed():
    data = made("transport stream")[0]
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for start, stop in itertools.pairwise(starts[1:10]):
        for end in (start + 188, stop):
            with pytest.raises(fl.DataError, match="packets are missing"):
                video.info(data[:start] + data[end:])


def test_data_after_the_end_of_an_mp4_is_harmless():
    assert video.info(made("b-frames")[0] + b"\0\0\x01\x0a a phone's notes").frames == COUNT


def test_sizes_that_were_zeroed_are_not_taken_for_dropped_frames():
    data = bytearray(made("b-frames")[0])
    place = data.rindex(b"stco") - 8
    data[place : place + 4] = bytes(4)
    with pytest.raises(fl.DataError, match="empty packets"):
        video.info(data)


def test_a_damaged_index_and_a_cut_transport_stream_are_noticed():
    data = bytearray(made("b-frames")[0])
    place = data.rindex(b"stsz") + 60
    data[place : place + 4] = b"\xff" * 4
    for damaged in (data, made("transport stream")[0][:-1000]):
        with pytest.raises(fl.DataError, match="damaged"):
            video.info(damaged)


def test_frames_that_change_in_size_are_refused():
    larger = encode(container="mpegts", ticks=range(400, 410), shape=(80, 96))
    joined = remux("transport stream", "mpegts", more=larger)
    with pytest.raises(fl.DataError, match="change in size"):
        video.frames(joined, video.info(joined).times)


def test_limits_and_times_after_the_end():
    data = made("b-frames")[0]
    assert video.info(data, max_pixels=HEIGHT * WIDTH, max_seconds=1.34).codec == "h264"
    two_days = encode(ticks=[0, 30 * 3600 * 48], container="matroska")
    for call, message in [
        (lambda: video.info(data, max_pixels=HEIGHT * WIDTH - 1), "96 pixels wide and 64 high.*max_pixels"),
        (lambda: video.info(made("transport stream")[0], max_pixels=100), "max_pixels"),
        (lambda: video.info(two_days), "limit of 14,400.*max_seconds"),
        (lambda: video.info(made("live matroska")[0], max_seconds=1), "max_seconds"),
        (lambda: video.frames(data, [0] * 100, 4000), "Ask for fewer"),
        (lambda: video.frames(data, [0, 1.34]), r"lasts 1\.33333 seconds"),
    ]:
        with pytest.raises(fl.DataError, match=message):
            call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: video.info(np.zeros(5)), TypeError, "a path, a URL or bytes"),
        (lambda: video.frames(b"", 0.5), ValueError, "list of seconds"),
        (lambda: video.frames(b"", [-1]), ValueError, "0 or more"),
        (lambda: video.frames(b"", [0], 0.5), TypeError, "size must be"),
        (lambda: video.random_clip(b"", None, stride=0), ValueError, "stride must be"),
        (lambda: video.random_clip(b"", None, frames=10**9), ValueError, "Ask for fewer"),
    ],
)
def test_bad_arguments_say_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_decoding_starts_no_thread(tmp_path):
    for kind in ("b-frames", "av1", "hevc"):
        (tmp_path / kind).write_bytes(made(kind)[0])
    script = """
import os
from feedline.video import clips
counts, convert = set(), clips._to_rgb
clips._to_rgb = lambda *arguments: (convert(*arguments), counts.add(len(os.listdir("/proc/self/task"))))[0]
for name in os.listdir():
    clips.frames(name, [0.5]), clips.frames(name, [0.5], 32)
print(counts)
"""
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # As in a worker. Otherwise NumPy's own import starts threads.
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, timeout=60).strip() == b"{1}"
