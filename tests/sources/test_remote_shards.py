"""Ranks over shards on a web server: what each downloads, the index, the cache, damage, and resuming."""

import collections
import gc
import gzip
import itertools
import json
import os
import pathlib
import tempfile
import threading

import numpy as np
import pytest
from record_files import KINDS, parquet_bytes, read
from support import wait_until
from website import Site

import feedline as fl
from feedline.cli import main
from feedline.sources.index_file import INDEX_NAME, RecordCounter, read_index, write_index

pytest.importorskip("aiohttp")

FILES, EACH = 40, 25
N = FILES * EACH
FORMATS = [("parquet", False), *itertools.product(["tar", "tfrecord", "jsonl"], [False, True])]


@pytest.fixture
def site():
    with Site() as site:
        yield site


def wide_parquet(numbers):
    """Two row groups, whose footer is a small part of the file."""
    noise = np.random.default_rng(0).random((5, len(numbers), 20)).tolist()
    columns = {"id": numbers, **{f"x{number}": values for number, values in enumerate(noise)}}
    return parquet_bytes(columns, row_group_size=-(-len(numbers) // 2))


def publish(site, folder, name="tar", compressed=False, indexed=True, files=FILES, each=EACH):
    """The URLs of shards that hold `range(files * each)`, in order."""
    suffix = name + ".gz" * compressed
    for number in range(files):
        numbers = range(number * each, (number + 1) * each)
        content = wide_parquet(numbers) if name == "parquet" else KINDS[name].content(numbers)
        (folder / f"{number:03}.{suffix}").write_bytes(gzip.compress(content) if compressed else content)
    if indexed:
        assert main(["index", f"{folder}/*.{suffix}"]) == 0
    site.put_folder(folder)
    return f"{site.url}/{{000..{files - 1:03}}}.{suffix}"


def data_bytes(site):
    return sum(len(content) for name, (content, _) in site.files.items() if name != INDEX_NAME)


def downloads(site):
    return [(name, size) for method, name, size in site.requests if method == "GET" and size and name != INDEX_NAME]


def job(source, world, state=None, size=5, name="tar", finish=lambda samples: samples, **options):
    loaders = []
    for rank in range(world):
        samples = source.shuffle().shard(rank, world, tail="drop").map(KINDS[name].number).map(int)
        loaders.append(fl.Loader(finish(samples).batch(size), **{"workers": 0, "seed": 1, **options}))
        if state is not None:
            loaders[-1].load_state_dict(json.loads(json.dumps(state)))
    return loaders


def parts(loaders, steps=None):
    return [[int(x) for batch in itertools.islice(loader, steps) for x in batch] for loader in loaders]


def together(ranks):
    return sorted(itertools.chain(*ranks))


@pytest.mark.parametrize(("name", "compressed"), FORMATS)
def test_eight_ranks_download_the_data_about_once(name, compressed, site, tmp_path):
    source = KINDS[name].source(publish(site, tmp_path, name, compressed, each=230))
    loaders = job(source, 8, size=25, name=name)
    assert {len(loader) for loader in loaders} == {46}
    first = parts(loaders)
    assert sum(size for _, size in downloads(site)) <= 1.3 * data_bytes(site)
    assert len(site.requests) <= 1.3 * FILES * (6 if name == "parquet" else 1)
    second = parts(loaders)
    assert together(first) == together(second) == list(range(FILES * 230))
    assert set(first[0]) != set(second[0])


def test_the_order_is_the_same_with_no_index_and_counting_names_the_command(site, tmp_path, monkeypatch, caplog):
    urls = publish(site, tmp_path, files=9)
    monkeypatch.setattr("feedline.sources.catalog.QUIET_SECONDS", 0)
    expected = parts(job(fl.webdataset(urls), 7))
    assert not caplog.text
    del site.files[INDEX_NAME]
    assert parts(job(fl.webdataset(urls), 7)) == expected
    assert "counted the records of 1 of 9 files" in caplog.text
    assert "feedline index" in caplog.text
    assert parts(job(fl.webdataset(urls, index=tmp_path / INDEX_NAME), 7)) == expected
    with pytest.raises(fl.DataError, match="tells of none of these"):
        fl.tfrecord(urls, index=tmp_path / INDEX_NAME)


def test_large_files_are_read_in_blocks_and_a_window_at_a_time(site, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.index_file.LEAST_BLOCK_BYTES", 200)
    monkeypatch.setattr("feedline.sources.index_file.MOST_BLOCK_BYTES", 400)
    monkeypatch.setattr("feedline.sources.record_blocks.LEAST_BLOCK_BYTES", 200)
    source = fl.tfrecord(publish(site, tmp_path, "tfrecord", files=2, each=1000), shuffle_bytes=2000)
    ranks = parts(job(source, 4, name="tfrecord"))
    assert together(ranks) == list(range(2000))
    assert max(size for _, size in downloads(site)) < 450
    assert sum(size for _, size in downloads(site)) <= 1.3 * data_bytes(site)
    site.requests.clear()
    assert KINDS["tfrecord"].numbers(read(source)) == list(range(2000))
    assert sum(size for _, size in downloads(site)) == data_bytes(site)
    train, test = (KINDS["tfrecord"].numbers(read(part.shuffle())) for part in source.split([0.9, 0.1]))
    assert sorted(test) == sorted(read(fl.source(range(2000)).split([0.9, 0.1])[1]))
    assert sorted(train + test) == list(range(2000))


def test_a_cache_asks_for_the_version_of_each_file_and_not_of_each_block(site, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.index_file.LEAST_BLOCK_BYTES", 200)
    monkeypatch.setattr("feedline.sources.index_file.MOST_BLOCK_BYTES", 400)
    urls = publish(site, tmp_path, "tfrecord", files=2, each=200)
    source = fl.tfrecord(urls, cache=fl.ShardCache(tmp_path / "cache", 1 << 20))
    site.requests.clear()
    assert sorted(KINDS["tfrecord"].numbers(read(source.shuffle()))) == list(range(400))
    assert len(downloads(site)) > 10
    assert sum(method == "HEAD" for method, _, _ in site.requests) == 2


def test_the_next_blocks_are_fetched_while_the_consumer_is_busy(site, tmp_path):
    [loader] = job(fl.webdataset(publish(site, tmp_path), shuffle_bytes=20 << 20), 1)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: len(downloads(site)) == 10, "the first window")
    assert len(list(itertools.islice(batches, 20))) == 20  # of the 50 in the first window
    wait_until(lambda: len(downloads(site)) == 20, "the next window")


def test_a_dropped_loader_stops_asking_a_store_that_is_down(site, tmp_path):
    before = set(threading.enumerate())
    [loader] = job(fl.webdataset(publish(site, tmp_path), shuffle_bytes=20 << 20), 1)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: len(downloads(site)) == 10, "the first window")
    site.faults, asked = itertools.repeat(503), len(site.requests)
    assert len(list(itertools.islice(batches, 20))) == 20
    wait_until(lambda: len(site.requests) > asked, "a refused request for the next window")
    loader.close()
    del loader, batches
    gc.collect()
    fetching = [one for one in set(threading.enumerate()) - before if one.name == "feedline-fetch"]
    wait_until(lambda: not any(one.is_alive() for one in fetching), "it to give up", 30)


@pytest.mark.parametrize("workers", [2, fl.Forked(2)][: 1 + hasattr(os, "fork")], ids=str)
def test_a_rank_s_workers_download_each_block_once_and_leave_nothing(workers, site, tmp_path, monkeypatch):
    source = fl.webdataset(publish(site, tmp_path))
    expected = parts(job(source, 2)[:1])
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    site.requests.clear()
    with job(source, 2, workers=workers)[0] as loader:
        assert parts([loader]) == expected
        assert list(temporary.glob("feedline-blocks-*"))
    assert len(downloads(site)) == FILES // 2
    wait_until(lambda: not list(temporary.glob("feedline-blocks-*")), "the folder's removal")


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("options", [{}, {"stream": True}], ids=["blocks", "stream"])
def test_with_a_cache_the_second_epoch_downloads_nothing(options, indexed, site, tmp_path):
    urls = publish(site, tmp_path, indexed=indexed, files=6)

    def epoch(seed):
        source = fl.webdataset(urls, cache=fl.ShardCache(tmp_path / "cache", 1 << 30), **options)
        return sorted(KINDS["tar"].numbers(read(source.shuffle(9), seed=seed)))

    assert epoch(0) == list(range(6 * EACH))
    site.requests.clear()
    assert epoch(1) == list(range(6 * EACH))
    assert not downloads(site)
    for path in (tmp_path / "cache").glob("*/" + "?" * 32):  # as after a loss of power
        path.write_bytes(bytes(path.stat().st_size))
    assert epoch(2) == list(range(6 * EACH))
    site.put("000.tar", KINDS["tar"].content(range(900, 900 + EACH)))
    if indexed and not options:  # a stream needs no index
        with pytest.raises(fl.DataError, match=r"000\.tar is not as it was when it was indexed"):
            epoch(3)
    else:
        assert epoch(3) == [*range(EACH, 6 * EACH), *range(900, 900 + EACH)]


def test_a_stale_index_does_not_vouch_for_a_pipelines_cache(site, tmp_path):
    urls = publish(site, tmp_path, files=2)
    assert len(read(fl.webdataset(urls).cache(tmp_path / "kept"))) == 2 * EACH
    site.put("000.tar", KINDS["tar"].content(range(900, 900 + EACH)))
    with pytest.raises(fl.DataError, match=r"000\.tar is not as it was when it was indexed"):
        read(fl.webdataset(urls).cache(tmp_path / "kept"))


def test_a_cache_keeps_to_its_limit_and_to_its_own_files(site, tmp_path):
    urls, limit = publish(site, tmp_path), 500_000
    cache = fl.ShardCache(tmp_path / "cache", limit)
    left_by_a_kill, mine = f"{cache.path}/{'0' * 32}.12345678.part", f"{cache.path}/notes.txt"
    for path in (left_by_a_kill, mine):
        with open(path, "wb") as file:
            file.write(bytes(1000))
    assert together(parts(job(fl.webdataset(urls, cache=cache), 4))) == list(range(N))
    assert limit / 2 < sum(entry.stat().st_size for entry in os.scandir(cache.path)) <= limit + 1008
    assert (os.path.exists(left_by_a_kill), os.path.exists(mine)) == (False, True)


@pytest.mark.parametrize(
    "content", [range(100, 100 + EACH)[::-1], range(100, 101 + 2 * EACH)], ids=["equal size", "longer"]
)
def test_a_file_that_is_unlike_its_index_gives_no_row(content, site, tmp_path):
    urls = publish(site, tmp_path, files=6)
    site.put("004.tar", KINDS["tar"].content(content))
    seen = []
    with pytest.raises(fl.DataError, match=r"004\.tar is not as it was when it was indexed.*feedline index"):
        seen.extend(int(sample["id"]) for sample in fl.Loader(fl.webdataset(urls), workers=0))
    assert seen == list(range(100))


def test_a_file_that_was_empty_when_it_was_indexed_is_read_once_it_is_filled(site, tmp_path):
    urls = publish(site, tmp_path, "jsonl", indexed=False, files=3)
    (tmp_path / "001.jsonl").write_bytes(b"")
    site.put(INDEX_NAME, pathlib.Path(fl.make_index(tmp_path / "*.jsonl")[0]).read_bytes())
    assert KINDS["jsonl"].numbers(read(fl.jsonl(urls))) == list(range(3 * EACH))


def test_a_damaged_shard_is_left_out_by_all_ranks_or_by_none(site, tmp_path, caplog, capsys):
    urls = publish(site, tmp_path, indexed=False, files=9)
    (tmp_path / "003.tar").write_bytes((tmp_path / "003.tar").read_bytes()[:9000])
    for with_index in (False, True):
        if with_index:
            assert main(["index", f"{tmp_path}/*.tar"]) == 2
            assert main(["index", f"{tmp_path}/*.tar", "--skip-damaged"]) == 1
            assert "200 records in 8 files" in capsys.readouterr().out
        site.put_folder(tmp_path)
        for loader in job(fl.webdataset(urls), 2):
            with pytest.raises(fl.DataError, match=r"003\.tar.*truncated"):
                next(iter(loader))
        caplog.clear()
        assert together(parts(job(fl.webdataset(urls, skip_damaged=True), 2))) == [*range(75), *range(100, 225)]
        assert "003.tar" in caplog.text
    streamed = KINDS["tar"].numbers(read(fl.webdataset(urls, stream=True, skip_damaged=True)))
    assert set(range(225)) - set(streamed) <= set(range(75, 100))


def test_damage_that_only_one_rank_meets_costs_it_no_step(site, tmp_path, caplog):
    urls = publish(site, tmp_path, files=8)
    site.put("007.tar", bytes(len(site.files["007.tar"][0])))
    ranks = parts(job(fl.webdataset(urls, skip_damaged=True), 4))
    assert list(map(len, ranks)) == [50] * 4
    assert together(ranks) == sorted([*range(175), *range(25)])
    assert "007.tar is not as it was" in caplog.text


@pytest.mark.parametrize("repeats", [False, True])
def test_a_resized_job_sees_the_rest_once_and_keeps_to_its_stretches(repeats, site, tmp_path):
    source = fl.webdataset(publish(site, tmp_path, each=24), shuffle_bytes=4 << 20)
    finish = (lambda samples: samples.repeat(2)) if repeats else (lambda samples: samples)
    seen, state = [], None
    for world, size, steps in [(4, 5, 6), (3, 2, 10), (3, 4, 5), (5, 4, None)]:
        site.requests.clear()
        loaders = job(source, world, state, size, finish=finish)
        seen += together(ranks := parts(loaders, steps))
        assert len(set(map(len, ranks))) == 1
        state = loaders[0].state_dict()
    assert collections.Counter(seen) == dict.fromkeys(range(960), 1 + repeats)
    blocks = [name for name, size in downloads(site) if size > 50_000]  # a state's digest takes only pieces
    assert len(blocks) < 1.5 * FILES * (1 + repeats)


def test_a_state_keeps_its_order_wherever_the_files_lie(site, tmp_path):
    remote, local = fl.webdataset(publish(site, tmp_path), shuffle_bytes=8 << 20), fl.webdataset(tmp_path / "*.tar")
    for first, then in ((remote, local), (local, remote)):
        begun = job(first, 2)
        done = parts(begun, 90)
        resumed = job(then, 2, begun[0].state_dict())
        assert [a + b for a, b in zip(done, parts(resumed))] == parts(job(first, 2))
        fresh = job(then, 2)
        for loader in fresh:
            loader.set_epoch(1)
        assert parts(resumed, 3) == parts(fresh, 3)


def test_a_state_of_format_1_finishes_on_the_samples_that_it_had_left(site, tmp_path):
    """0.3.0 shuffled remote shards in full, and gave a rank every other sample."""
    source = fl.webdataset(publish(site, tmp_path, files=4))
    outline = "webdataset('000.tar' and 3 more).shuffle().shard(tail='drop').map(<lambda>).map(int).batch(5)"
    state = {"kind": "feedline.Loader", "format": 1, "pipeline": outline, "lengths": "100", "rank": 0, "world": 2}
    state |= {"seed": 1, "epoch": 0, "position": 3, "skipped": 0, "bookmark": [3, 0, [], []], "rest": None}
    order = read(fl.source(range(100)).shuffle(), seed=1)
    loaders = job(source, 2, state)
    assert parts(loaders, 2) == [order[30:50:2], order[31:50:2]]
    assert parts(job(source, 5, loaders[0].state_dict())) == [order[50 + rank :: 5] for rank in range(5)]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_rank_s_state_of_format_1_over_windows_of_parquet_keeps_its_samples(is_remote, site, tmp_path):
    """The state and the rest are those that 0.3.0 gave."""
    state = {"kind": "feedline.Loader", "format": 1, "pipeline": "parquet('a.parquet').shuffle().shard(tail='drop')"}
    state |= {"lengths": "40", "rank": 1, "world": 2, "seed": 3, "epoch": 0}
    state |= {"position": 8, "skipped": 0, "bookmark": [8, 0, [], []], "rest": None}
    (path := tmp_path / "a.parquet").write_bytes(parquet_bytes({"id": np.arange(40)}, row_group_size=5))
    source = fl.parquet(site.put(path.name, path.read_bytes()) if is_remote else path, shuffle_bytes=1)
    loader = fl.Loader(source.shuffle().shard(1, 2, tail="drop"), seed=3, workers=0)
    loader.load_state_dict(state)
    assert KINDS["parquet"].numbers(loader) == [6, 0, 14, 12, 19, 16, 10, 24, 22, 36, 20, 37]


def test_a_hundred_thousand_shards_cost_no_request_for_each(site, tmp_path):
    content, counter = KINDS["tfrecord"].content([7]), RecordCounter()
    counter.add(content)
    entry = counter.entry("", "tfrecord", len(content))
    write_index(tmp_path, [entry._replace(name=f"{number:05}") for number in range(100_000)])
    site.put_folder(tmp_path)
    site.files = collections.ChainMap(site.files, dict.fromkeys(map("{:05}".format, range(100_000)), (content, "")))
    [loader] = job(fl.tfrecord(f"{site.url}/{{00000..99999}}"), 1, name="tfrecord")
    assert len(loader) == 20_000
    assert next(iter(loader)).tolist() == [7] * 5
    assert len(site.requests) < 300


def test_the_command_adds_to_an_index_and_explains_what_it_cannot_do(tmp_path, capsys):
    KINDS["tar"].write(tmp_path / "train.tar", range(3))
    KINDS["parquet"].write(tmp_path / "val.parquet", range(20))
    KINDS["jsonl"].write(tmp_path / "odd", range(4))
    for arguments in (["train.tar"], ["val.parquet"], ["odd", "--format", "jsonl"]):
        assert main(["index", str(tmp_path / arguments[0]), *arguments[1:]]) == 0
    found = [(entry.name, entry.kind, entry.counts) for entry in read_index(tmp_path)]
    assert found == [("train.tar", "tar", [3]), ("val.parquet", "parquet", [16, 4]), ("odd", "jsonl", [4])]
    for name, words in (("odd", "--format"), ("none*", "No file matches")):
        assert main(["index", str(tmp_path / name)]) == 2
        assert words in capsys.readouterr().err
    assert len(read(fl.files(tmp_path / "*"))) == 3


def test_an_index_that_is_damaged_or_too_new_is_passed_over_unless_it_is_named(tmp_path, caplog):
    path, index = KINDS["tar"].write(tmp_path / "a.tar", range(3)), tmp_path / INDEX_NAME
    for write, words in (
        (lambda file: file.write(b"PK"), "damaged"),
        (lambda file: np.savez(file, format=2), "upgrade"),
    ):
        with open(index, "wb") as file:
            write(file)
        assert len(read(fl.webdataset(path))) == 3
        assert words in caplog.text
        with pytest.raises(fl.DataError, match=words):
            fl.webdataset(path, index=index)


def test_parquet_has_one_order_and_one_split_with_an_index_or_none_and_here_or_there(site, tmp_path):
    urls = publish(site, tmp_path, "parquet", files=9)

    def observed(files):
        source = fl.parquet(files, ["id"], shuffle_bytes=8 << 20, split_by="rows")
        begun = job(source, 3, name="parquet")
        ranks = parts(begun, 4)
        return ranks, sorted(KINDS["parquet"].numbers(read(source.split([0.8, 0.2])[1]))), begun[0].state_dict()

    ranks, members, state = observed(urls)
    rest = parts(job(fl.parquet(urls, ["id"]), 3, state, name="parquet"))
    assert together([*ranks, *rest]) == list(range(225))
    del site.files[INDEX_NAME]
    assert observed(urls)[:2] == (ranks, members)
    assert observed(tmp_path)[1] == members
    assert parts(job(fl.parquet(tmp_path, ["id"]), 3, state, name="parquet")) == rest
    kept = read(fl.parquet(urls, ["id"], filters=[("id", ">", 200)]).shuffle())
    assert sorted(KINDS["parquet"].numbers(kept)) == list(range(201, 225))


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("faulty", [0, 2])
def test_a_null_in_remote_parquet_is_named_before_the_first_batch(indexed, faulty, site, tmp_path):
    for number in range(3):
        columns = {"id": range(40), "v": [1] * 38 + [None if number == faulty else 1, 1], "x": [0.5, None] * 20}
        (tmp_path / f"{number}.parquet").write_bytes(parquet_bytes(columns, row_group_size=10))
    if indexed:
        assert main(["index", f"{tmp_path}/*.parquet"]) == 0
    site.put_folder(tmp_path)
    urls, place = site.url + "/{0..2}.parquet", 40 * faulty + 38
    rows = fl.parquet(urls)
    for reaching in rows, rows.shuffle(), rows.take(place + 1), fl.parquet(urls, filters=[("id", "<", 39)]):
        with pytest.raises(fl.DataError, match=rf"{faulty}\.parquet, row group 3: column 'v' has nulls.*fill="):
            next(iter(fl.Loader(reaching.batch(2), workers=0)))
    for sound in rows.take(place), rows.skip(place + 1), fl.parquet(urls, fill=0), fl.parquet(urls, ["id", "x"]):
        assert read(sound.batch(2))


def test_few_remote_row_groups_are_searched_for_nulls_that_a_filter_may_have_left(site, monkeypatch):
    monkeypatch.setattr("feedline.sources.row_groups._MOST_LOOKS", 2)
    url = site.put("0.parquet", parquet_bytes({"v": [1, None] * 30}, row_group_size=2))
    rows = fl.parquet(url, filters=[("v", ">", 0)])
    site.requests.clear()
    assert len(rows.batch(2)) == 15 and len(site.requests) < 10


def test_the_index_of_a_write_tells_of_a_shard_with_nothing_but_none(site, tmp_path):
    fl.source([{"v": value} for value in (1, 2, None, None)]).write(tmp_path, shard_size=2, workers=0, progress=False)
    site.put_folder(tmp_path)
    urls = [f"{site.url}/{path.name}" for path in sorted(tmp_path.glob("*.parquet"))]
    with pytest.raises(fl.DataError, match=r"000001.*column 'v' has nulls"):
        next(iter(fl.Loader(fl.parquet(urls, ["v"]).batch(2), workers=0)))
    assert read(fl.parquet(urls, ["v"], fill=-1).batch(4))[0]["v"].tolist() == [1, 2, -1, -1]


def test_an_index_spares_the_footers_whose_nulls_do_no_harm_and_need_not_tell_of_nulls(site, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.parquet").write_bytes(parquet_bytes({"id": [1, 2], "v": [1, None], "x": [0.5, None]}))
    assert main(["index", f"{tmp_path}/*.parquet"]) == 0
    site.put_folder(tmp_path)
    for options in {"fill": 0}, {"fill": {"v": 0}}, {"columns": ["id", "x"]}:
        assert len(fl.parquet(site.url + "/{0..2}.parquet", **options).batch(2)) == 3
    assert {name for _, name, _ in site.requests} == {INDEX_NAME, "0.parquet"}
    with np.load(tmp_path / INDEX_NAME) as stored:
        arrays = {name: array for name, array in stored.items() if name != "nulls"}
    with open(tmp_path / INDEX_NAME, "wb") as file:
        np.savez(file, **arrays)
    assert [(entry.counts, entry.nulls) for entry in read_index(tmp_path)] == [([2], "")] * 3


def test_the_members_of_a_remote_split_do_not_depend_on_shuffle_bytes(site):
    url = site.put("0.parquet", parquet_bytes({"id": range(100)}, row_group_size=10))
    with pytest.raises(ValueError, match="split_by='row_groups'"):
        read(fl.parquet(url, shuffle_bytes=1).split([0.9, 0.1])[1])


def test_parquet_is_cached_checked_against_its_index_and_made_up_for(site, tmp_path, caplog):
    urls = publish(site, tmp_path, "parquet", files=4, each=500)
    source = fl.parquet(urls, ["id", "x4"], cache=fl.ShardCache(tmp_path / "cache", 1 << 30))
    with job(source, 1, size=100, name="parquet", workers=1)[0] as loader:
        assert together(parts([loader])) == list(range(2000))
    assert sum(size for _, size in downloads(site)) < 0.3 * data_bytes(site)
    site.requests.clear()
    assert together(parts(job(source, 2, size=100, name="parquet"))) == list(range(2000))
    assert not downloads(site)
    site.put("003.parquet", wide_parquet(range(7)))
    with pytest.raises(fl.DataError, match=r"003\.parquet is not as it was when it was indexed"):
        read(fl.parquet(urls))
    assert len(together(parts(job(fl.parquet(urls, ["id"], skip_damaged=True), 2, name="parquet")))) == 2000
    assert "003.parquet" in caplog.text
    (tmp_path / "000.parquet").write_bytes(b"junk")
    assert len(read(fl.parquet(tmp_path / "*.parquet", ["id"], skip_damaged=True))) == 1500
