"""Files on an S3 server and a web server, both started here on loopback."""

import gzip
import itertools
import json
import os
import random

import numpy as np
import pytest
from record_files import KINDS, STREAMABLE, parquet_bytes, read
from support import error_text, fingerprint
from website import Site

import feedline as fl
from feedline.sources.stores import open_store

fsspec = pytest.importorskip("fsspec")


@pytest.fixture(scope="module", autouse=True)
def no_real_cloud():
    """Workers inherit this environment too."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(scope="module")
def options(no_real_cloud):
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    fsspec.filesystem("s3", **options).mkdir("bucket")
    yield options
    server.stop()


@pytest.fixture(scope="module")
def upload(options):
    """Through a client of its own, whose writes feedline's client can't know of."""
    return fsspec.filesystem("s3", skip_instance_cache=True, **options).pipe


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("feedline.sources.retries.FIRST_PAUSE", 0.0005)
    monkeypatch.setattr("feedline.sources.retries.LONGEST_PAUSE", 0.01)


def test_shards_are_written_to_a_store_and_go_on_after_an_error(options, tmp_path):
    def sample(i):
        if i == 25 and not os.path.isdir(os.path.join(tmp_path, "mended")):
            raise ConnectionResetError
        return {"i": i, "data": bytes(i)}

    def write(url, **arguments):
        return fl.source(range(40)).map(sample).write(url, shard_size=10, progress=False, **arguments)

    store = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, **options)
    store.pipe("bucket/written/notes.txt", b"mine")
    with pytest.raises(ConnectionResetError):
        write("s3://bucket/written/", workers=0, storage_options=options)
    done = {name: store.info(name)["LastModified"] for name in store.glob("bucket/written/*.parquet")}
    (tmp_path / "mended").mkdir()
    write("s3://bucket/written/", workers=2, storage_options=options)
    assert len(done) == 2 and done == {name: store.info(name)["LastModified"] for name in done}
    assert len(store.ls("bucket/written")) == 4 + 3 + 1
    expected = list(map(sample, range(40)))
    assert read(fl.load("s3://bucket/written", storage_options=options)) == expected
    assert read(write("s3://bucket/tars", format="tar", workers=0, storage_options=options)) == expected
    assert read(write((tmp_path / "by/url").as_uri(), format="tfrecord", workers=0)) == expected
    with pytest.raises(FileNotFoundError, match="it is no folder that"):
        fl.load("s3://bucket/nothing", storage_options=options)


def test_every_format_from_s3_in_workers(options, upload):
    pipelines = []
    for name, kind in KINDS.items():
        upload({f"bucket/{name}/{start}.data": kind.content(range(start, start + 20)) for start in (30, 10)})
        upload(f"bucket/{name}/._10.data", b"junk")
        source = kind.source(f"s3://bucket/{name}/*.data", storage_options=options)
        assert len(fl.Loader(source)) == 40
        pipelines.append(source.shuffle().map(kind.number).map(int).batch(20))
    for name in STREAMABLE:
        upload(f"bucket/{name}.gz", gzip.compress(KINDS[name].content(range(10, 50))))
        source = KINDS[name].source([f"s3://bucket/{name}.gz"], storage_options=options)
        pipelines.append(source.map(KINDS[name].number).map(int).batch(20))
    batches = [batch.tolist() for batch in read(fl.concat(pipelines), workers=2)]
    expected = [list(range(10, 50))] * len(pipelines)
    assert [sorted(first + second) for first, second in zip(batches[::2], batches[1::2])] == expected


@pytest.mark.parametrize("name", ["jsonl", "parquet"])
def test_a_replaced_object_is_noticed(name, options, upload):
    kind = KINDS[name]
    upload({"bucket/changing/a": kind.content(range(100, 110)), "bucket/changing/b": kind.content(range(110, 120))})
    loader = fl.Loader(kind.source("s3://bucket/changing/*", storage_options=options).map(dict).batch(10), workers=0)
    assert next(iter(loader))["id"][0] == 100
    upload("bucket/changing/a", kind.content(range(200, 210)))
    batches = iter(loader)
    assert next(batches)["id"][0] == 200
    upload("bucket/changing/b", kind.content(range(310, 320)))
    with pytest.raises(fl.DataError, match="s3://bucket/changing/b has changed"):
        next(batches)


def test_missing_and_damaged_objects(options, upload):
    upload("bucket/cut/data", KINDS["tfrecord"].content(range(5))[:-1])
    with pytest.raises(fl.DataError, match=r"s3://bucket/cut/data, record 4 \(at byte 68\): .*truncated"):
        read(fl.tfrecord("s3://bucket/cut/data", storage_options=options))
    for url, error in (("none", FileNotFoundError), ("none*", FileNotFoundError), ("cut", IsADirectoryError)):
        with pytest.raises(error, match=f"bucket/{url}"):
            fl.tfrecord(f"s3://bucket/{url}", storage_options=options)


def test_a_folder_of_parquet_on_s3(options, upload):
    upload({f"bucket/table/part={part}/0.parquet": KINDS["parquet"].content([part * 10]) for part in (2, 1)})
    upload("bucket/table/_SUCCESS", b"")
    fsspec.filesystem("s3", **options).call_s3("put_object", Bucket="bucket", Key="table/part=1/")  # a folder's marker
    for url in ("s3://bucket/table", "s3://bucket/table/"):
        rows = read(fl.parquet(url, storage_options=options))
        assert [(row["part"], row["id"]) for row in rows] == [(1, 10), (2, 20)]


def test_an_image_folder_on_s3(options, upload):
    upload({f"bucket/images/{name}": b"x" for name in ("dog/1.JPG", "cat/2.png", "cat/._2.png")})
    folder = fl.image_folder("s3://bucket/images/", storage_options=options)
    assert folder.classes == ["cat", "dog"]
    assert read(folder) == [("s3://bucket/images/cat/2.png", 0), ("s3://bucket/images/dog/1.JPG", 1)]


def test_a_web_server_without_ranges(site, tmp_path):
    kind, site.serves_ranges = KINDS["csv"], False
    site.put("data.csv", kind.content(range(20)))
    url = f"{site.url}/data.csv?token=secret"
    assert kind.numbers(read(fl.csv(url, stream=True))) == list(range(20))
    with pytest.raises(fl.StoreError, match=r"data\.csv gave .* stream=True") as caught:
        read(fl.csv(url))
    assert "secret" not in error_text(caught.value)
    cached = fl.csv(f"simplecache::{url}", storage_options={"simplecache": {"cache_storage": str(tmp_path / "cache")}})
    assert kind.numbers(read(cached)) == list(range(20))


@pytest.mark.parametrize(("name", "stream"), [("tar", False), ("parquet", False), ("csv", False), ("tfrecord", True)])
def test_batches_are_unchanged_by_refusals_cuts_and_an_outage(name, stream, site):
    kind = KINDS[name]
    urls = [site.put(f"{start}.data", kind.content(range(start, start + 20))) for start in range(0, 200, 20)]

    def batches():
        samples = kind.source(urls, **({"stream": True} if stream else {})).shuffle(50)
        return fingerprint([read(samples.batch(25)), read(samples.map(lambda _: random.random()).batch(25))])

    expected = batches()
    faults = [each for fault in (503, "cut", "reset", 429, "short", 500) for each in (fault, None, None, None, None)]
    site.faults = itertools.chain([None] * 25, [503] * 40, itertools.cycle(faults))
    assert batches() == expected


@pytest.mark.parametrize("mode", [None, "legacy", "standard"], ids=["http", "s3, legacy retries", "s3"])
def test_a_retry_leaves_the_global_generator_alone(mode, site):
    url, options = site.put("bucket/a", b"abc"), {}
    if mode:
        pytest.importorskip("s3fs")
        url = "s3://bucket/a"
        options = {"anon": True, "endpoint_url": site.url, "config_kwargs": {"retries": {"mode": mode}}}
    store, path = open_store(url, options)
    site.faults, before = iter([500]), random.getstate()
    assert store.call(path, lambda system: system.cat_file(path)) == b"abc"
    assert site.requests[0][2] == 0 and random.getstate() == before


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_cut_body_goes_on_from_the_byte_reached(serves_ranges, site):
    content, site.serves_ranges = b"".join(b"%d\n" % number for number in range(20_000)), serves_ranges
    loader = fl.Loader(fl.jsonl(site.put("a.jsonl", content), stream=True).batch(20_000), workers=0)
    site.faults = iter([None, "short", "short" if serves_ranges else None])
    assert next(iter(loader)).tolist() == list(range(20_000))
    assert site.bytes_sent == len(content) + (0 if serves_ranges else len(content) // 2)


def test_a_body_that_always_ends_early_is_an_error(site):
    source, site.serves_ranges = fl.jsonl(site.put("a.jsonl", b"12\n" * 100), stream=True), False
    site.faults = itertools.repeat("short")
    with pytest.raises(fl.StoreError, match="ended at byte 150 of 300"):
        read(source)


def test_a_change_of_equal_size_is_seen_and_a_mirror_s_other_etag_is_none(site):
    loader = fl.Loader(fl.jsonl(site.put("a.jsonl", b"1\n234\n")), workers=0)
    assert list(loader) == [1, 234]
    site.put("a.jsonl", b"345\n6\n")
    assert list(loader) == [345, 6]
    rows = iter(fl.Loader(fl.jsonl([site.put(name, b"1\n") for name in ("b.jsonl", "c.jsonl")]), workers=0))
    next(rows)
    site.put("c.jsonl", b"2\n")
    with pytest.raises(fl.DataError, match=r"c\.jsonl has changed"):
        next(rows)


def test_a_silent_server_is_asked_again_and_then_given_up(site):
    source = fl.jsonl(site.put("a.jsonl", b"1\n"), stream=True)
    site.faults = iter(["silence", None, "silence"])
    assert read(source, timeout=2) == [1]
    site.faults = itertools.repeat("silence")
    with pytest.raises(fl.StoreError, match=r"no answer in time.*timeout"):
        read(source, timeout=0.2)


@pytest.mark.parametrize("fault", [503, 403, 404, "reset"])
@pytest.mark.parametrize("name", ["tar", "parquet"])
def test_a_fault_of_the_store_is_no_bad_sample_and_tells_no_secret(name, fault, site, caplog):
    url = site.put("a.data", KINDS[name].content(range(40)))
    loader = fl.Loader(KINDS[name].source(f"{url}?X-Signature=hush").batch(4), workers=0, max_errors=99, timeout=0.5)
    state = loader.state_dict()
    site.get_faults = itertools.repeat(fault)
    with pytest.raises(fl.StoreError, match=r"a\.data") as caught:
        list(loader)
    assert not loader.errors
    assert "hush" not in error_text(caught.value) + caplog.text + json.dumps(state) + repr(loader)


def arrow_bytes(numbers):
    library = pytest.importorskip("pyarrow")
    table, sink = library.table({"id": numbers}), library.BufferOutputStream()
    with library.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def remote_numbers(name, site):
    """A pipeline of `range(12)`, from signed URLs of a kind of file that has no index."""
    if name == "image":
        cv2, decode = pytest.importorskip("cv2"), pytest.importorskip("feedline.image").decode
        contents = [cv2.imencode(".png", np.full((2, 2), i, np.uint8))[1].tobytes() for i in range(12)]
        urls = [site.put(f"{i}.png", content) + "?sig=hush" for i, content in enumerate(contents)]
        return fl.source(urls).map(lambda url: int(decode(url).max()), concurrency=2)
    source, content = {
        "csv": (fl.csv, KINDS["csv"].content),
        "arrow": (fl.arrow, arrow_bytes),
        "lines": (fl.lines, lambda numbers: b"".join(b"%d\n" % number for number in numbers)),
    }[name]
    urls = [site.put(f"{start}.data", content(range(start, start + 4))) + "?sig=hush" for start in (0, 4, 8)]
    return source(urls).map(lambda sample: int(sample if name == "lines" else sample["id"]))


@pytest.mark.parametrize("name", ["csv", "lines", "arrow", "image"])
def test_files_with_no_index_ride_out_the_store_too(name, site, caplog):
    numbers = remote_numbers(name, site)
    site.faults = itertools.cycle([503, None, "cut", None, "reset", None, None])
    assert read(numbers) == list(range(12))
    site.faults = iter(())
    with fl.Loader(remote_numbers(name, site), workers=0, max_errors=99, timeout=1) as loader:
        samples = iter(loader)
        site.faults = itertools.repeat(503)
        with pytest.raises(fl.StoreError, match="could not be read") as caught:
            list(samples)
        assert not loader.errors
    assert "hush" not in error_text(caught.value) + caplog.text


def test_an_image_that_its_store_does_not_have_is_a_bad_sample(site):
    numbers = remote_numbers("image", site)
    del site.files["5.png"]
    with fl.Loader(numbers, workers=0, max_errors=1) as loader:
        assert list(loader) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
        assert "hush" not in repr(loader.errors) + error_text(loader.errors[0].error)


def test_a_store_that_is_too_slow_for_the_timeout_is_no_bad_sample(site, monkeypatch):
    """Its bytes trickle in, so no request fails."""
    source = fl.jsonl(site.put("a.jsonl", b"1\n2\n"))
    assert len(source) == 2
    monkeypatch.setattr("feedline.sources.stores.WebStore._run", lambda _, call: call.close() or site.closing.wait())
    monkeypatch.setattr("feedline.sources.files.RemoteFile.now", lambda file: file)
    with fl.Loader(source, workers=fl.Threads(1), max_errors=9, timeout=0.3) as loader:
        with pytest.warns(RuntimeWarning, match="once more"), pytest.raises(fl.StallError, match="twice"):
            list(loader)
        assert not loader.errors


@pytest.mark.parametrize("url", ["http://hush@{}", "http://me:hu@hush@{}", "http://{}?hush", "http://{}?a=1&b=hush"])
def test_each_form_of_secret_is_left_out(url, site):
    url = url.format(site.url.removeprefix("http://") + "/gone")
    for source in (fl.jsonl, fl.parquet, fl.image_folder, fl.files, fl.load):
        with pytest.raises(FileNotFoundError, match="gone") as caught:
            source(url)
        assert "hush" not in error_text(caught.value)
    with pytest.raises(ValueError, match="can't be written to"):
        fl.source([1]).write(url)


@pytest.mark.parametrize("format", ["parquet", "tar", "tfrecord"])
def test_shards_are_written_from_signed_urls_and_loaded_from_the_web(format, site, tmp_path):
    cache = fl.ShardCache(tmp_path / "cache", 1 << 20)
    source = fl.parquet(site.put("a.parquet", KINDS["parquet"].content(range(40))) + "?sig=hush", cache=cache)
    samples = source.map(lambda row: {"id": int(row["id"]), "x": np.full((2, 3), row["id"], np.int16)})
    samples.write(tmp_path / "out", format, shard_size=16, workers=0, progress=False)
    for path in tmp_path.rglob("*"):
        assert "hush" not in path.name
        assert path.is_dir() or b"hush" not in path.read_bytes()
    site.put_folder(tmp_path / "out")
    expected = fingerprint(read(samples))
    site.faults = itertools.cycle([None, 503, None, "cut", None])
    for folder in (site.url, f"{site.url}/?sig=hush"):
        assert fingerprint(read(fl.load(folder))) == expected


def test_many_objects_are_listed_and_not_asked_for_one_by_one(options, upload, monkeypatch):
    upload({f"bucket/many/{number:02}.parquet": parquet_bytes({"id": [number]}) for number in range(32)})
    calls, call = [], fsspec.get_filesystem_class("s3")._call_s3

    def counted(system, method, *arguments, **named):
        calls.append(method)
        return call(system, method, *arguments, **named)

    monkeypatch.setattr("s3fs.S3FileSystem._call_s3", counted)
    assert len(fl.Loader(fl.files("s3://bucket/many/*.parquet", storage_options=options))) == 32
    assert not read(fl.jsonl("s3://bucket/many/*.parquet", stream=True, storage_options=options).take(0))
    assert 0 < len(calls) < 10


def test_an_index_is_written_to_s3_and_found_there(options, upload):
    kind, urls = KINDS["tar"], "s3://bucket/indexed/{0..3}.tar"
    upload({f"bucket/indexed/{n}.tar": kind.content(range(5 * n, 5 * n + 5)) for n in range(4)})
    assert fl.make_index("s3://bucket/indexed", storage_options=options)[0] == "s3://bucket/indexed/_feedline.index"
    assert sorted(kind.numbers(read(fl.webdataset(urls, storage_options=options).shuffle()))) == list(range(20))
    upload("bucket/indexed/3.tar", kind.content(range(15, 40)))  # its first records are the same
    with pytest.raises(fl.DataError, match=r"3\.tar is not as it was when it was indexed"):
        read(fl.webdataset(urls, storage_options=options))


def test_a_store_that_lists_a_folder_to_tell_of_a_file_is_asked_once_in_a_pass(tmp_path, monkeypatch):
    local, looks = fsspec.get_filesystem_class("file"), []
    for number in range(6):
        KINDS["parquet"].write(tmp_path / f"{number}.parquet", range(40))
    monkeypatch.setattr("feedline.sources.stores._LISTING_STORES", {"file"})
    source, listing = fl.parquet(f"{tmp_path.as_uri()}/*.parquet"), local.ls
    monkeypatch.setattr(local, "ls", lambda *given, **named: looks.append(1) or listing(*given, **named))
    assert sum(1 for _ in fl.Loader(source.shuffle(), workers=0)) == 240
    assert len(looks) == 1
