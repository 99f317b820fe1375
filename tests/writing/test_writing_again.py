"""A write goes on where it stopped, never mixes unlike shards, and leaves the user's files alone."""

import json
import os
import signal

import numpy as np
import pytest
from support import needs_signals, one_pass, wait_until

import feedline as fl

parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.usefixtures("warm_start")


class Outside:
    """What a write can't see, and so takes for unchanged: a service that fails once, and counts its calls."""

    def __init__(self):
        self.fails_at, self.calls = None, []

    def __getstate__(self):
        return None

    def __call__(self, number):
        self.calls.append(number)
        if number == self.fails_at:
            raise ConnectionResetError(number)
        return number


outside = Outside()


@pytest.fixture(autouse=True)
def _reset():
    outside.__init__()


def write(pipeline, folder, **options):
    loaded = pipeline.write(folder, **{"shard_size": 10, "workers": 0, "progress": False, **options})
    return one_pass(loaded, workers=0)


def stop_at(number, pipeline, folder, **options):
    outside.fails_at = number
    with pytest.raises(ConnectionResetError):
        write(pipeline, folder, **options)
    outside.__init__()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards(folder):
    return [data for name, data in sorted(contents(folder).items()) if name[0].isdigit()]


PIPELINES = {
    "indexed": lambda: fl.source(range(300)).map(outside).random_map(lambda x, rng: x + rng.random()),
    "filtered": lambda: fl.source(range(300)).map(outside).filter(lambda x: x % 3),
    "packed": lambda: fl.source(range(300)).map(outside).map(lambda x: np.full(x % 5, x)).pack(4),
    "stream": lambda: fl.stream(lambda: range(300)).map(outside).shuffle(5),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_it_goes_on_where_it_stopped_and_gives_the_same_bytes(name, tmp_path):
    pipeline = PIPELINES[name]()
    stop_at(250, pipeline, tmp_path / "broken")
    found = write(pipeline, tmp_path / "broken")
    assert min(outside.calls) > 100
    write(pipeline, tmp_path / "whole", workers=fl.Threads(2))
    assert shards(tmp_path / "broken") == shards(tmp_path / "whole")
    assert repr(found) == repr(one_pass(pipeline, workers=0, seed=0))
    outside.calls.clear()
    before = contents(tmp_path / "broken")
    assert repr(write(pipeline, tmp_path / "broken")) == repr(found)
    assert outside.calls == [] and contents(tmp_path / "broken") == before


@needs_signals
def test_a_killed_script_leaves_only_whole_shards_and_goes_on(start_script, run_script, tmp_path):
    source = """
        import os, sys, time, numpy as np, feedline as fl

        def make(i):
            while i == 75 and not os.path.exists("go"):
                time.sleep(0.01)
            time.sleep(0.003)
            os.write(1, b"made %d\\n" % i)
            return {"i": i, "x": np.full(1000, i)}

        print(len(fl.source(range(100)).map(make).write("out", shard_size=10, workers=2)))
        """
    script = start_script(source)
    script.wait_for("made 74")
    journal = tmp_path / "out" / "_journal.feedline.json"
    wait_until(lambda: json.loads(journal.read_bytes())["manifest"]["shards"], "a shard to be noted")
    os.killpg(script.process.pid, signal.SIGKILL)
    script.finish(-signal.SIGKILL)
    assert {parquet.read_table(path).num_rows for path in tmp_path.glob("out/*.parquet")} == {10}
    [first] = tmp_path.glob("out/000000-*")
    (tmp_path / "out" / f".{first.name}.0badf00d.partial").write_bytes(b"as a kill may leave")
    (tmp_path / "go").touch()
    again = run_script(source)
    assert "made 0\n" not in again.stdout and "100/100" in again.stderr
    assert parquet.read_table(tmp_path / "out")["i"].to_pylist() == list(range(100))
    assert len(os.listdir(tmp_path / "out")) == 10 + 3


def test_workers_store_the_shards_and_a_lost_one_is_replaced(tmp_path):
    def make(i):
        if i == 25 and not os.path.exists(marker := os.path.join(tmp_path, "crashed")):
            os.mkdir(marker)
            os._exit(1)
        return i, os.getpid()

    with pytest.warns(RuntimeWarning):
        numbers, processes = zip(*write(fl.source(range(50)).map(make), tmp_path / "out", workers=2))
    assert numbers == tuple(range(50)) and os.getpid() not in processes


def scaled(factor, count=50):
    return fl.source(range(count)).map(outside).map(lambda x: factor * x)


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_write_is_refused_and_changes_nothing(is_finished, tmp_path):
    write(scaled(2), tmp_path) if is_finished else stop_at(35, scaled(2), tmp_path)
    before = contents(tmp_path)
    for pipeline, options, text in [
        (scaled(3), {}, "`factor` in map"),
        (scaled(2, count=60), {}, "differs in"),
        (scaled(2).shuffle(), {}, "shuffle"),
        (scaled(2), {"seed": 1}, "seed=0"),
        (scaled(2), {"format": "tar", "force": True}, "format='parquet'"),
        (scaled(2), {"shard_size": 5}, "shard_size=10"),
    ]:
        with pytest.raises(FileExistsError, match=text):
            write(pipeline, tmp_path, **options)
    with pytest.raises(FileExistsError if is_finished else fl.CheckpointError):
        write(scaled(2, count=60), tmp_path, force=True)
    assert contents(tmp_path) == before
    if not is_finished:
        assert write(scaled(3), tmp_path, force=True) == [x * (2 if x < 30 else 3) for x in range(50)]


@pytest.mark.parametrize("how", ["source", "listed", "opened"])
def test_changed_data_is_refused(how, tmp_path):
    for number in range(30):
        (tmp_path / f"{number:02}.csv").write_text(f"n\n{number}\n")

    def read(path):
        with open(path) as file:
            return int(file.read().split()[1])

    pipeline = {
        "source": fl.csv(tmp_path / "*.csv").map(lambda row: int(row["n"])),
        "listed": fl.files(tmp_path / "*.csv").map(read),
        "opened": fl.source(range(30)).map(lambda number: read(tmp_path / f"{number:02}.csv")),
    }[how].map(outside)
    stop_at(15, pipeline, tmp_path / "out")
    stop_at(25, pipeline, tmp_path / "out")
    (tmp_path / "03.csv").write_text("n\n333\n")
    with pytest.raises(FileExistsError, match=r"03\.csv"):
        write(pipeline, tmp_path / "out")


def test_a_write_that_failed_at_once_may_be_mended(tmp_path):
    stop_at(0, scaled(2), tmp_path)
    assert write(scaled(3), tmp_path, format="tar") == list(range(0, 150, 3))


def test_the_users_files_stay(tmp_path):
    own = {"README": b"mine", ".notes.1.partial": b"mine", "000000.txt": b"mine"}
    for name, data in own.items():
        (tmp_path / name).write_bytes(data)
    for name in "data.parquet", "_feedline.index", "_manifest.feedline.json", "000000-0badf00d.tar":
        (tmp_path / name).write_bytes(b"mine")
        with pytest.raises(FileExistsError, match=name):
            write(scaled(1), tmp_path)
        assert contents(tmp_path) == {**own, name: b"mine"}
        (tmp_path / name).unlink()
    write(scaled(1), tmp_path)
    assert own.items() < contents(tmp_path).items()
    with pytest.raises(FileExistsError):
        write(fl.load(tmp_path).map(abs), tmp_path)


def test_a_shard_that_has_gone_is_noticed(tmp_path):
    stop_at(35, scaled(1), tmp_path)
    next(tmp_path.glob("000001-*")).unlink()
    with pytest.raises(fl.DataError, match=r"000001-.* is missing"):
        write(scaled(1), tmp_path)


def test_a_second_job_stops_the_first(tmp_path, monkeypatch):
    def interrupt(self, number):
        if number == 25 and not self.calls:
            self.calls.append(number)
            assert write(scaled(1), tmp_path) == list(range(50))
        return number

    monkeypatch.setattr(Outside, "__call__", interrupt)
    with pytest.raises(fl.FeedlineError, match="another job"):
        write(scaled(1), tmp_path)
    assert one_pass(fl.load(tmp_path), workers=0) == list(range(50))


def test_skipped_samples_are_left_out(tmp_path):
    pipeline = fl.source(range(40)).map(lambda x: x + 0 // (not 8 <= x <= 20))
    assert write(pipeline, tmp_path, max_errors=13) == [*range(8), *range(21, 40)]


def test_the_default_size_of_shards(tmp_path):
    def counts(name, pipeline):
        pipeline.write(tmp_path / name, workers=0, progress=False)
        return [parquet.read_metadata(path).num_rows for path in sorted((tmp_path / name).glob("*.parquet"))]

    assert counts("few", fl.source(range(300))) == [256, 44]
    assert counts("many", fl.source(range(8000))) == [500] * 16
    assert counts("large", fl.source(range(17)).map(lambda _: np.zeros((2048, 2048), np.uint8))) == [16, 1]
    once = iter(range(1500))
    assert counts("read once", fl.stream(lambda: once)) == [1024, 476]


def test_wrong_arguments_store_nothing(tmp_path):
    for pipeline, options in [
        (scaled(1).repeat(), {}),
        (scaled(1), {"format": "csv"}),
        (scaled(1), {"shard_size": 0}),
        (scaled(1), {"workers": "many"}),
    ]:
        with pytest.raises(ValueError):
            write(pipeline, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []
    with pytest.raises(fl.DataError, match="no samples"):
        write(fl.source([]), tmp_path / "out", shard_size=None)
