"""An exception in the user's code surfaces at its place, as itself, with the stage, the sample and the line."""

import logging
import re
import sys
import threading

import numpy as np
import pytest
from support import error_text, one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left", "either_start")

EVERY_KIND = pytest.mark.parametrize("workers", [0, fl.Threads(2), 2], ids=["inline", "threads", "processes"])


def failing_on(*bad, error=lambda: KeyError("no such label")):
    def decode(sample):
        if sample in bad:
            raise error()
        return sample

    return decode


def until_error(pipeline, kind, **options):
    """What came before the error, the error, and all that it says."""
    received = []
    with fl.Loader(pipeline, **options) as loader, pytest.raises(kind) as caught:
        for element in loader:
            received.append(np.asarray(element).tolist())
    return received, caught.value, error_text(caught.value)


def names_sample(text, index):
    return re.search(rf"sample {index}\b", text)


@EVERY_KIND
def test_an_error_comes_at_its_place_with_stage_sample_and_line(workers):
    pipeline = fl.source(range(400)).map(failing_on(13, 14, 30)).batch(4)
    received, error, text = until_error(pipeline, KeyError, workers=workers)
    assert received == np.arange(12).reshape(3, 4).tolist()
    assert type(error) is KeyError and error.args == ("no such label",)
    assert "map(decode)" in text and names_sample(text, 13)
    assert "test_user_errors.py" in text and "raise error()" in text


@pytest.mark.parametrize(
    "build",
    [
        lambda data, fail: data.map(fail),
        lambda data, fail: data.random_map(lambda x, rng: fail(x)).batch(8),
        lambda data, fail: data.filter(fail).batch(8),
        lambda data, fail: data.flat_map(lambda x: (fail(x) for _ in range(2))).batch(8),
        lambda data, fail: data.filter(lambda x: x % 2).shuffle(16).map(fail).batch(8),
        lambda data, fail: data.repeat(2).map(fail),
    ],
    ids=["map", "random_map", "filter", "flat_map", "after a window", "repeat"],
)
def test_the_sample_is_named_by_its_index_in_the_source_however_it_was_shuffled(build):
    pipeline = build(fl.source(range(1000, 1100)).shuffle(), failing_on(1057))
    received, _, text = until_error(pipeline, KeyError, workers=2, seed=0)
    assert names_sample(text, 57)
    assert received == until_error(pipeline, KeyError, workers=0, seed=0)[0]


def test_an_index_error_from_the_dataset_is_not_the_end_of_the_data():
    class Short:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return [0, 1, 2, 3, 4][index]

    received, _, text = until_error(fl.source(Short()), IndexError, workers=2)
    assert received == [0, 1, 2, 3, 4]
    assert "Short" in text and names_sample(text, 5)


@EVERY_KIND
@pytest.mark.parametrize("kind", [StopIteration, SystemExit, GeneratorExit])
def test_an_exception_that_would_end_the_loop_or_the_program_is_an_error(workers, kind):
    pipeline = fl.source(range(20)).map(failing_on(13, error=kind)).batch(4)
    received, _, text = until_error(pipeline, Exception, workers=workers)
    assert len(received) == 3
    assert kind.__name__ in text and names_sample(text, 13)


@pytest.mark.parametrize("place", ["filter", "flat_map", "collate", "batch map", "stream", "order"])
def test_stop_iteration_is_an_error_in_every_stage(place):
    def stop(*_):
        return next(iter(()))

    data = fl.source(range(9))
    pipeline = {
        "filter": data.filter(stop),
        "flat_map": data.flat_map(stop),
        "collate": data.batch(2, collate=stop),
        "batch map": data.filter(bool).batch(2).map(stop),
        "stream": fl.stream(stop),
        "order": fl.source(range(9), order=stop),
    }[place]
    assert "StopIteration" in until_error(pipeline, Exception, workers=0)[2]


@pytest.mark.parametrize("workers", [fl.Threads(2), 2], ids=["threads", "processes"])
def test_keyboard_interrupt_raised_in_a_worker_is_an_error_with_the_sample(workers):
    pipeline = fl.source(range(20)).map(failing_on(13, error=KeyboardInterrupt)).batch(4)
    _, _, text = until_error(pipeline, Exception, workers=workers)
    assert "KeyboardInterrupt" in text and re.search(r"\b13\b", text)


def test_awkward_exceptions_keep_their_type_and_message():
    class TwoArguments(Exception):
        def __init__(self, path, *, line):
            super().__init__(f"{path} is bad at line {line}")
            self.line = line

    class HoldsALock(Exception):
        def __init__(self):
            super().__init__("the store is gone")
            self.lock, self.rows = threading.Lock(), (row for row in ())

    class WontLoad(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    class OwnText(Exception):
        def __init__(self):
            self.rows = (row for row in ())
            self.code = 404

        def __str__(self):
            return f"status {self.code}"

    makers = [
        lambda: TwoArguments("a.csv", line=3),
        HoldsALock,
        lambda: WontLoad("truncated"),
        lambda: ValueError("bad row", sys._getframe()),
        lambda: FileNotFoundError(2, "No such file", "cat.jpg"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        lambda: ExceptionGroup("several", [TwoArguments("b.csv", line=1)]),
        lambda: np.exceptions.AxisError(3, 2),
        OwnText,
    ]
    chosen = []
    with fl.Loader(fl.source(range(9)).map(failing_on(5, error=lambda: chosen[0]())), workers=1) as loader:
        for chosen[:] in ([make] for make in makers):
            expected = chosen[0]()
            with pytest.raises(type(expected)) as caught:
                list(loader)
            assert str(expected).partition("<frame")[0] in str(caught.value)
            assert names_sample(error_text(caught.value), 5)
            for name in ("line", "errno", "filename", "code"):
                assert getattr(caught.value, name, None) == getattr(expected, name, None)


def test_the_cause_of_an_error_is_in_its_note():
    def parse(text):
        try:
            return int(text)
        except ValueError as error:
            raise LookupError("bad label") from error

    assert "invalid literal" in until_error(fl.source(["1", "x"]).map(parse), LookupError, workers=1)[2]


@pytest.mark.parametrize("size", [None, 4], ids=["alone", "in a batch"])
@pytest.mark.parametrize("fault", ["pickled", "unpickled"])
def test_a_sample_that_cannot_travel_is_an_error_with_its_index(fault, size):
    class Label:
        def __init__(self, index):
            self.index = index

        def __reduce__(self):
            if self.index == 13 and fault == "pickled":
                raise TypeError("it holds a socket")
            return int, ("x" if self.index == 13 else self.index,)

    pipeline = fl.source(range(400)).map(Label)
    pipeline = pipeline.batch(size, collate=list) if size else pipeline
    received, _, text = until_error(pipeline, fl.ShippingError, workers=2)
    assert re.search(r"\b13\b", text)
    assert np.ravel(received).tolist() == list(range(12 if size else 13))


@EVERY_KIND
def test_the_loader_serves_the_next_pass_after_an_error(workers):
    data = [1, 2, 0, 4]
    with fl.Loader(fl.source(data).map(lambda x: 4 // x), workers=workers) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        data[2] = 4
        assert list(loader) == [4, 2, 1, 1]


@EVERY_KIND
def test_max_errors_only_shortens_batches_and_counts_for_each_pass(workers, caplog):
    pipeline = fl.source(range(14)).map(failing_on(1, 4, 5, 6, 7, 13)).batch(4)
    with fl.Loader(pipeline, workers=workers, max_errors=6) as loader, caplog.at_level(logging.WARNING, "feedline"):
        for _ in range(2):
            caplog.clear()
            assert [batch.tolist() for batch in loader] == [[0, 2, 3], [8, 9, 10, 11], [12]]
            assert [failure.sample for failure in loader.errors] == [1, 4, 5, 6, 7, 13]
            assert all(type(failure.error) is KeyError and "decode" in failure.stage for failure in loader.errors)
            assert [record.name for record in caplog.records] == ["feedline"] * 6
            assert names_sample(caplog.text, 13) and "no such label" in caplog.text


@EVERY_KIND
def test_one_error_more_than_max_errors_is_raised(workers):
    pipeline = fl.source(range(40)).map(failing_on(1, 6, 9, 30)).batch(4)
    received, _, text = until_error(pipeline, KeyError, workers=workers, max_errors=2)
    assert received == [[0, 2, 3], [4, 5, 7]]
    assert names_sample(text, 9) and "max_errors" in text


def test_max_errors_skips_one_sample_of_a_dataset_that_reads_many_at_once():
    class Table:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            return [index + 0 // (index - 5) for index in indices]

    with fl.Loader(fl.source(Table()).batch(4), workers=2, max_errors=1) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 6, 7]]
        assert [failure.sample for failure in loader.errors] == [5]


@EVERY_KIND
@pytest.mark.parametrize("max_errors", [0, 5])
def test_a_streams_error_is_never_the_end_of_the_data(workers, max_errors):
    def read():
        yield from range(70)
        raise EOFError("the file is cut short")

    received, _, text = until_error(fl.stream(read).map(abs), EOFError, workers=workers, max_errors=max_errors)
    assert received == list(range(70))
    assert "stream(read)" in text and 'raise EOFError("the file is cut short")' in text


@pytest.mark.parametrize("length", [4, 6])
def test_a_stream_of_another_length_than_declared_is_an_error(length):
    with pytest.raises(fl.DataError, match=str(length)):
        one_pass(fl.stream(lambda: range(5), length=length), workers=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "empty",
    [fl.source([]), fl.stream(lambda: ()), fl.source([0, 0]).filter(bool), fl.source([1]).batch(2, drop_last=True)],
    ids=["source", "stream", "filter", "drop_last"],
)
def test_an_empty_lap_of_repeat_is_an_error_not_a_spin(empty, workers):
    with pytest.raises(fl.DataError, match="repeat"):
        next(iter(fl.Loader(empty.repeat(), workers=workers)))


def test_a_stream_that_runs_dry_on_its_second_lap_is_an_error():
    once = iter([1, 2, 3])
    received, _, text = until_error(fl.stream(lambda: once).repeat(), fl.DataError, workers=1)
    assert received == [1, 2, 3] and "repeat" in text


def test_sources_of_one_name_are_told_apart():
    parts = [fl.source(data) for data in ({0: 1}, {0: 1, "other": 2})]
    with fl.Loader(fl.concat(parts), workers=0, max_errors=1) as loader:
        assert list(loader) == [1, 1]
        assert [(failure.stage, failure.sample) for failure in loader.errors] == [("source(dict) #2", 1)]
