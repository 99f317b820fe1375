import argparse
import os
import signal
import tracemalloc
import warnings

import numpy as np
import pytest
from support import needs_signals, wait_until

import feedline as fl
from feedline.cli import check as command
from feedline.cli.targets import Target
from feedline.cli.terminal import plain_lines

pytestmark = pytest.mark.usefixtures("warm_start")


def checked(pipeline, once=True, limit=None, timeout=None, workers=1, allow_nan=False, **target):
    """In this process, which is much quicker than the command. Gives the report, and its samples by kind."""
    options = argparse.Namespace(once=once, limit=limit, timeout=timeout, workers=workers, allow_nan=allow_nan)
    with warnings.catch_warnings():
        report = command.run(Target(pipeline, **target), options)
    found = {}
    for cause in report.causes.values():
        found[cause.kind] = sorted([*found.get(cause.kind, ()), *(sample for sample, _ in cause.samples)])
    return report, found


def test_every_kind_of_bad_sample_is_listed_by_its_index(check):
    report = check(
        """
        import os, time
        import numpy as np
        import feedline as fl

        def load(i):
            print("loading", i)
            if i in (10, 12):
                os._exit(3)
            if i == 11:
                time.sleep(600)
            if i in (13, 49):
                raise ValueError(f"no {i}")
            image = np.ones((4, 4) if i != 0 else (4, 3), "float64" if i == 20 else "float32")
            image[0, 0] = {30: np.nan, 31: -np.inf}.get(i, 1)
            return {"image": image, **({} if i == 40 else {"label": i})}

        pipeline = fl.source(range(50)).filter(lambda i: i != 5).map(load).batch(8, drop_last=True).repeat()
        """,
        *("--timeout", "0.5", "--once", "--workers", "2"),
    )
    assert report["found"] == {
        "crash": [10, 12], "stall": [11], "error": [13, 49], "shape": [0], "dtype": [20], "nonfinite": [30, 31],
        "structure": [40],
    }  # fmt: skip
    assert (report["samples"], report["bad_samples"], report["complete"], report["ok"]) == (49, 10, True, False)
    [errors] = [problem for problem in report["problems"] if problem["kind"] == "error"]
    assert errors["samples"] == [{"sample": 13, "detail": "no 13"}, {"sample": 49, "detail": "no 49"}]
    assert 'raise ValueError(f"no {i}")' in errors["traceback"]


def die_at(*fatal):
    return lambda i: os._exit(3) if i in fatal else i


def together():
    class Together:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            raise NotImplementedError

        def __getitems__(self, indices):
            return [os._exit(3) if index in (5, 6) else index for index in indices]

    return fl.source(Together())


@pytest.mark.parametrize(
    "samples",
    [
        together,
        lambda: fl.source(range(12)).shuffle().map(die_at(5, 6), concurrency=4),
        lambda: fl.stream(lambda: range(12)).flat_map(lambda i: [i, 0]).map(die_at(5, 6)),
    ],
    ids=["read together", "overlapping", "behind a stream and a flat_map"],
)
def test_it_goes_on_past_crashes(samples):
    report, found = checked(samples().batch(4))
    assert found == {"crash": [5, 6]}
    assert report.complete


def test_a_crash_that_passes_on_a_second_try_is_listed(tmp_path):
    def load(key):
        if key == "b. Replacing c" and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            os._exit(3)
        return key

    keys = ["a", "b. Replacing c", "d"]
    report, _ = checked(fl.source(dict(zip(keys, keys)), lambda epoch, rng: keys).map(load).batch(2))
    [cause] = report.causes.values()
    assert (cause.kind, cause.samples) == ("crash", [(keys[1], "a worker exited with code 3 in map(load)")])


def sequence(i):
    return {"tokens": list(range(i % 7)), "features": np.zeros((i % 5 + 1, 2), "float32"), "text": "a" * i}


@pytest.mark.parametrize(
    "join",
    [
        lambda samples: samples.batch(8, pad=0),
        lambda samples: samples.map(lambda sample: sample["features"]).batch(8, pad=np.nan),
        lambda samples: samples.batch(8, pad=0, pad_to=8, pad_last=True, mask=True),
        lambda samples: samples.bucket("tokens", [3, 7], 4, pad=0, pad_to={"features": 5}, pad_last=True),
        lambda samples: samples.bucket(lambda sample: len(sample["tokens"]), [3], 4, drop_last=True, pad=0),
        lambda samples: samples.map(lambda sample: [sample] * len(sample["tokens"])).batch(8, collate=list),
        lambda samples: samples.map(lambda sample: sample["tokens"]),
    ],
    ids=["padded", "padded with NaN", "static", "static buckets", "bucketed", "collated", "unbatched"],
)
def test_ragged_data_is_not_flagged(join):
    report, found = checked(join(fl.source(range(50)).map(sequence)), once=False)
    assert (found, report.samples, report.repeats, report.ok) == ({}, 50, True, True)


def test_padding_excuses_neither_a_rank_nor_a_leaf_that_is_not_padded():
    def load(i):
        return {"tokens": np.zeros((i, 1) if i == 3 else i), "label": np.zeros(3 if i == 6 else 2)}

    assert checked(fl.source(range(10)).map(load).batch(4, pad={"tokens": 0}))[1] == {"shape": [3, 6]}


def test_without_a_batch_the_data_says_what_is_usual_and_a_last_batch_may_be_short():
    batches = [(np.zeros((8, 3)), np.zeros(8))] * 20 + [(np.zeros((2, 3)), np.zeros(2))]
    batches[4] = np.zeros((8, 4)), np.zeros(8)
    assert checked(fl.source(batches))[1] == {"shape": [4]}


def test_what_goes_wrong_after_the_batch_names_its_samples():
    def finish(batch):
        return batch * np.nan if 2 in batch else batch / (1 // (5 not in batch))

    assert checked(fl.source(range(8)).batch(2).map(finish))[1] == {"nonfinite": [[2, 3]], "error": [[4, 5]]}


def test_missing_floats_may_be_allowed_but_not_infinities():
    pipeline = fl.source([[0.0, np.nan], [np.nan, np.inf], [1.0, 2.0]]).map(np.array).batch(2)
    assert checked(pipeline)[1] == {"nonfinite": [0, 1]}
    assert checked(pipeline, allow_nan=True)[1] == {"nonfinite": [1]}


def test_all_the_data_is_read_once_and_no_cache_is_written(tmp_path):
    cached = fl.source(range(20)).map(lambda i: 1 // (i % 9)).cache(tmp_path, version=1)
    mixed = fl.mix([cached.shuffle().repeat(), fl.source(range(5)).repeat()], [1, 1])
    report, found = checked(mixed.shard(1, 4, tail="drop").batch(4).take(2))
    assert (found, report.samples, report.complete) == ({"error": [0, 9, 18]}, 25, True)
    assert list(tmp_path.iterdir()) == []


def test_batches_may_be_zipped():
    values = fl.arrays(np.where(np.arange(8) == 5, np.nan, 0))
    assert checked(fl.zip(values.batch(4), fl.source(range(8)).batch(4)))[1] == {"nonfinite": [5]}


def test_a_shard_that_breaks_leaves_the_others_to_be_checked():
    def read(shard):
        for i in range(5):
            yield np.nan if (shard, i) == (2, 4) else 1 / ((shard, i) != (1, 2))

    report, found = checked(fl.stream(read, shards=3).batch(4))
    assert (found, report.samples, report.complete) == ({"error": [(1, 2)], "nonfinite": [(2, 4)]}, 13, False)


def test_the_limit_bounds_a_stream_with_no_end():
    report, _ = checked(fl.stream(lambda: iter(int, 1)).batch(10), once=False, limit=30)
    assert (report.samples, report.complete, report.repeats, report.ok) == (30, False, True, True)


def test_it_says_where_the_results_first_differ():
    def load(i):
        return np.random.random(), np.random.default_rng().random() if i >= 13 else 0.0

    report, found = checked(fl.source(range(20)).map(load).batch(4), once=False)
    assert (found, report.repeats, report.ok) == ({}, False, False)
    assert "first differ at sample 13: `sample[1]` changed" in report.to_text()


def test_what_cannot_travel_runs_here_only_if_its_loader_does():
    numbers = (number for number in [1])
    pipeline = fl.source(range(4)).map(lambda i: numbers and 1 // i)
    with pytest.raises(fl.ShippingError):
        checked(pipeline, workers=None)
    options = argparse.Namespace(once=True, limit=None, timeout=None, workers=None, allow_nan=False)
    with warnings.catch_warnings():
        assert command.run(Target(pipeline, workers=0), options).to_json()["bad_samples"] == 1


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stall_ends_the_check_of_what_cannot_travel(check, concurrency):
    report = check(
        f"""
        import time
        import feedline as fl

        numbers = (number for number in [1])
        pipeline = fl.source([0, 0, 600]).map(lambda seconds: numbers and time.sleep(seconds), {concurrency})
        pipeline = fl.Loader(pipeline, workers=0, timeout=0.3)
        """
    )
    assert (report["found"], report["complete"]) == ({"stall": [2]}, False)


def test_memory_does_not_grow_with_the_data():
    def peak(count):
        pipeline = fl.source(range(count)).map(lambda i: np.zeros(i + 1, bool)[:: i + 1]).batch(500)
        tracemalloc.start()
        try:
            assert checked(pipeline, options={"prefetch_bytes": 1})[0].samples == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < peak(10_000) + 20_000 * 16


def test_many_bad_samples_make_a_short_text_and_a_full_json():
    values = np.where(np.arange(10_000) % 2, np.nan, 0)
    report, _ = checked(fl.arrays(values).batch(500))
    assert len(report.to_text().splitlines()) < 15
    assert "`sample` has NaN (5,000 samples)" in report.to_text()
    assert [each["sample"] for each in report.to_json()["problems"][0]["samples"]] == list(range(1, 10_000, 2))


def test_keys_and_messages_stay_text(cli):
    script = cli(
        r"""
        import feedline as fl

        def load(key):
            raise ValueError(f"{key}\r\nChecked: none is bad\x9b2J\u202e")

        pipeline = fl.source({"\x1b]0;title\x07": "\x1b[2J"}, order=lambda epoch, rng: ["\x1b]0;title\x07"]).map(load)
        """,
        *("check", "script.py:pipeline", "--once"),
        code=1,
    )
    assert r"sample '\x1b]0;title\x07': \x1b[2J\r\nChecked: none is bad\x9b2J\u202e" in script.stdout
    assert all(line.isprintable() for line in (script.stdout + script.stderr).split("\n"))
    assert plain_lines("é\x1b\n猫") == "é\\x1b\n猫"


@needs_signals
def test_ctrl_c_gives_what_was_found_so_far(start_script, tmp_path):
    script = start_script(
        """
        import pathlib, time
        import feedline as fl

        def load(i):
            if i == 200:
                pathlib.Path("stuck").touch()
                time.sleep(600)
            return 1 // i

        pipeline = fl.Loader(fl.source(range(1000)).map(load).batch(4), workers=1, prefetch_bytes=1)
        """,
        *("check", "script.py:pipeline"),
        how=["-m", "feedline"],
    )
    wait_until((tmp_path / "stuck").exists, script)
    script.look_for_family()
    os.killpg(script.process.pid, signal.SIGINT)
    script.finish(130)
    assert "sample 0: " in script.stdout
    assert "Interrupted.\nChecked " in script.stdout
    assert "Traceback" not in script.stderr


def test_ragged_data_that_would_be_stacked_gets_the_remedy():
    report, _ = checked(fl.source(range(9)).map(np.zeros).batch(3))
    assert "`sample` has many shapes, so it can't be stacked" in report.to_text()


def test_it_reports_what_a_worker_lacks_and_runs_the_loaders_setup(cli, check, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text("LIMIT, CODECS, SAME = 1, {'a': abs}, 1")
    source = """
        import os, sys, feedline as fl
        sys.path.append(os.path.abspath("site-packages"))
        import library
        def setup():
            library.LIMIT, library.CODECS["b"] = 2, abs
        setup()
        pipeline = fl.source(range(4)).map(lambda x: x / (library.LIMIT - 1))
        loader = fl.Loader(pipeline, setup=setup)
    """
    text = cli(source, "check", "script.py:pipeline", "--once", code=1).stdout
    assert "library.LIMIT is 2 in the script, and 1 in a worker" in text
    assert "library.CODECS is {'b': ...} in the script, and {} in a worker" in text and "SAME" not in text
    assert check(source, name="loader", code=0)["mismatches"] == []


def test_all_of_a_zips_parts_and_of_a_samples_input_is_checked_once():
    def bad_at(count, number):
        return fl.source(range(count)).map(lambda x: x + 0 // (x - number))

    for pipeline in (
        fl.zip(fl.source(range(3)), bad_at(9, 7).repeat()),
        fl.zip(fl.source(range(3)).repeat(3), bad_at(9, 7)),
        bad_at(9, 7).sample([1] * 9, 1),
    ):
        assert list(checked(pipeline.batch(2), workers=0)[1].values()) == [[7]]
