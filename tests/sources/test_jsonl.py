import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import read, read_skipping

import feedline as fl

ROWS = [{"id": 1, "text": "café\u2028…"}, {"id": 2**70, "text": "b"}, {"id": 3, "text": ""}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.jsonl"


@both_ways
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\ufeff" + "\n\ufeff".join(LINES) + "\n",
        "\n \n" + " \n\t\n\n  ".join(LINES) + "\n\n ",
    ],
    ids=["no last newline", "crlf", "cr", "byte-order marks", "blank lines"],
)
def test_files_as_people_save_them(text, stream, path):
    path.write_bytes(text.encode())
    assert read(fl.jsonl(path, stream=stream)) == ROWS


def test_another_encoding_must_be_named(path):
    path.write_bytes("\r\n".join(LINES).encode("utf-16"))
    with pytest.raises(fl.DataError, match='encoding="utf-16"'):
        read(fl.jsonl(path))
    assert read(fl.jsonl(path, encoding="utf-16")) == ROWS


def test_the_nan_that_python_writes(path):
    path.write_text(json.dumps({"x": math.nan, "y": -math.inf, "z": "\ud800"}))
    [row] = read(fl.jsonl(path))
    assert (math.isnan(row["x"]), row["y"], row["z"]) == (True, -math.inf, "\ud800")


@both_ways
@pytest.mark.parametrize("bad", [b'{"id": 7, "te', b"{}{}", b"[" * 100_000, b'"\xe9"', b"9" * 5000, b'{"a": 1},'])
def test_a_bad_line_is_named_and_can_be_skipped(bad, stream, path):
    path.write_bytes(b"1\r\n\r\n" + bad + b"\r\n3\r\n")
    with pytest.raises(fl.DataError, match=r"data\.jsonl, record 1 \(at byte 3\), line 3: it is not"):
        read(fl.jsonl(path, stream=stream))
    samples, errors = read_skipping(fl.jsonl(path, stream=stream))
    assert (samples, len(errors)) == ([1, 3], 1)


@both_ways
def test_a_json_array_is_not_taken_for_one_sample(stream, path):
    path.write_text(json.dumps(ROWS) + "\n")
    with pytest.raises(fl.DataError, match="one JSON array"):
        read(fl.jsonl(path, stream=stream))
    path.write_text(2 * (json.dumps(ROWS) + "\n"))
    assert read(fl.jsonl(path, stream=stream)) == [ROWS, ROWS]


@both_ways
@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("document", [["a", "b"], [[1, 2], [3, 4]], [], ROWS, {"version": 1, "data": ROWS}])
def test_a_json_document_gives_no_samples(document, indent, stream, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    with pytest.raises(fl.DataError, match=r"one JSON (array|object).* json\.load"):
        read(fl.jsonl(tmp_path / "a.json", stream=stream), max_errors=100)


def test_one_of_several_files_may_hold_a_single_sample(tmp_path):
    texts = {"a.jsonl": "[1]\n[2]\n", "b.jsonl": "[3]\n", "c.json": '{"x": [4]}'}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert read(fl.jsonl(tmp_path / "*")) == [[1], [2], [3], {"x": [4]}]


def test_chosen_columns(path):
    path.write_text('{"a": 1, "b": [1, 2], "c": 0}\n{"b": [3, 4], "a": 2.5}\n{"a": 1}\n7\n')
    [batch], (missing, number) = read_skipping(fl.jsonl(path, ["b", "a"]).batch(4))
    assert [(name, column.tolist()) for name, column in batch.items()] == [("b", [[1, 2], [3, 4]]), ("a", [1, 2.5])]
    assert "has the keys ['a']" in missing
    assert "not a JSON object" in number


@both_ways
def test_lines_longer_than_a_block(stream, path):
    rows = ["a" * size for size in (1, 2**19 - 9, 2**19 - 3, 3_000_000, 2, 2**20)]
    path.write_bytes("\r\n".join(map(json.dumps, rows)).encode())
    assert read(fl.jsonl(path, stream=stream)) == rows


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(values, min_size=2, max_size=6), st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans())
def test_whatever_json_writes(tmp_path_factory, rows, ending, escaped):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes(ending.join(json.dumps(row, ensure_ascii=escaped) for row in rows).encode())
    assert repr(read(fl.jsonl(path))) == repr(read(fl.jsonl(path, stream=True))) == repr(rows)
