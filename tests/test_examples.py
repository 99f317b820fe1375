import io
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


def source_of(name):
    return (EXAMPLES / name).read_text(encoding="utf-8")


@pytest.mark.timeout(240)
def test_the_image_classifier_learns(run_script):
    lines = run_script(source_of("image_classifier.py"), deadline=200).stdout.splitlines()
    assert len(lines) == 5
    assert "['china', 'flower']" in lines[-1]
    assert float(lines[-1].split()[-1]) > 0.9


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("name", "least"), [("object_detector.py", 0.7), ("speech_classifier.py", 0.9)])
def test_the_detector_and_the_speech_classifier_learn(run_script, name, least):
    first, *_, last = run_script(source_of(name), deadline=200).stdout.splitlines()
    assert float(first.split()[-1]) < least < float(last.split()[-1])


def field(number, payload):
    """A length-delimited protobuf field."""
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def test_each_record_gives_five_shifted_images_without_tensorflow(run_script, tmp_path):
    pixels, jpeg = np.zeros((320, 320, 3), np.uint8), io.BytesIO()
    pixels[144:176, 144:176] = 255
    Image.fromarray(pixels).save(jpeg, "JPEG")

    def example(label):
        features = {b"image": field(1, field(1, jpeg.getvalue())), b"label": field(3, field(1, bytes([label])))}
        return field(1, b"".join(field(1, field(1, name) + field(2, value)) for name, value in features.items()))

    tfrecord_bytes = runpy.run_path(Path(__file__).parent / "sources" / "record_files.py")["tfrecord_bytes"]
    (tmp_path / "images.tfrecord").write_bytes(tfrecord_bytes([example(label) for label in range(3)]))
    script = run_script(source_of("tfrecord_shifts.py") + "assert 'tensorflow' not in sys.modules", "images.tfrecord")
    assert script.stdout.splitlines() == [
        f"label {label}: (224, 224, 3), bright around {centre}"
        for label in range(3)
        for centre in [(0, 0), (44, 0), (-44, 0), (0, 44), (0, -44)]
    ]


def test_the_language_model_stream_fills_every_row(run_script, tmp_path):
    for shard in range(3):
        (tmp_path / f"texts-{shard}.jsonl").write_text(f"{json.dumps({'text': 'é' * 16})}\n" * 50)
    output = run_script(source_of("packed_language_model.py"), "texts-*.jsonl").stdout
    assert re.findall(r"step (\d+): inputs \(8, 128\), attention \(8, 128, 128\), 32 documents", output) == [
        str(step) for step in range(20)
    ]


def test_a_language_model_learns_from_written_shards(run_script, tmp_path):
    lines = run_script(source_of("written_shards.py"), env={"OMP_NUM_THREADS": "1"}).stdout.splitlines()
    before, after = (float(line.split()[-1]) for line in lines[-2:])
    assert before > 5 and after < 2.8  # the frequencies of the bytes alone give over 3
    assert len(list(tmp_path.glob("packed-tokens/*.parquet"))) > 2
