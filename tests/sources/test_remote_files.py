"""Files on an S3 server and a web server, both started here on loopback."""

import functools
import gzip
import http.server
import os
import threading

import pytest
from record_files import KINDS, STREAMABLE, read

import feedline as fl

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
def website(tmp_path):
    """Serves `tmp_path`, and like many simple servers, no ranges."""
    pytest.importorskip("aiohttp")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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
    upload("bucket/changing", kind.content(range(100, 140)))
    loader = fl.Loader(kind.source("s3://bucket/chang*", storage_options=options).batch(20), workers=0)
    assert next(iter(loader))["id"][0] == 100
    upload("bucket/changing", kind.content(range(200, 240)))
    batches = iter(loader)
    assert next(batches)["id"][0] == 200
    upload("bucket/changing", kind.content(range(300, 340)))
    with pytest.raises(fl.DataError, match="s3://bucket/changing has changed"):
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


def test_a_web_server_without_ranges(website, tmp_path):
    kind = KINDS["csv"]
    kind.write(tmp_path / "data.csv", range(20))
    url = f"{website}/data.csv?token=secret"
    assert kind.numbers(read(fl.csv(url, stream=True))) == list(range(20))
    with pytest.raises(fl.DataError, match=r"data\.csv gave .* stream=True") as caught:
        read(fl.csv(url))
    assert "secret" not in str(caught.value)
    cached = fl.csv(f"simplecache::{url}", storage_options={"simplecache": {"cache_storage": str(tmp_path / "cache")}})
    assert kind.numbers(read(cached)) == list(range(20))
