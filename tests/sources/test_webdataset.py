import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import read, read_skipping, tar_bytes

import feedline as fl

both_ways = pytest.mark.parametrize("stream", [False, True])


def without_url(samples):
    return [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]


@both_ways
def test_shards_that_the_webdataset_package_wrote(stream, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    path = str(tmp_path / "shard.tar")
    with open(path, "wb") as file, webdataset.TarWriter(file) as writer:
        for i in range(40):
            writer.write({"__key__": f"v1.0/{i:03}", "JPG": bytes([i]) * i * 1000, "cls": i, "meta.json": {"i": i}})
    with open(path, "rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": path, "stream": file}])
        expected = list(webdataset.tariterators.group_by_keys(members))
    assert len(expected) == 40
    assert read(fl.webdataset(path, stream=stream)) == expected


@both_ways
def test_members_that_belong_to_no_sample(stream, tmp_path):
    names = ["README", "./._1.jpg", "./1.jpg", "./.DS_Store", "./1.cls", "__meta__/a.json", "./2.jpg", "LICENSE"]
    (tmp_path / "a.tar").write_bytes(tar_bytes((name, name.encode()) for name in names))
    assert without_url(read(fl.webdataset(tmp_path / "a.tar", stream=stream))) == [
        {"__key__": "./1", "jpg": b"./1.jpg", "cls": b"./1.cls"},
        {"__key__": "./2", "jpg": b"./2.jpg"},
    ]


@both_ways
def test_links_and_repeated_names_fail_their_sample(stream, tmp_path):
    members = [("v1.0", tarfile.DIRTYPE), ("1.jpg", tarfile.REGTYPE), ("2.jpg", tarfile.LNKTYPE)]
    members += [("3.jpg", tarfile.REGTYPE), ("3.JPG", tarfile.REGTYPE), ("4.jpg", tarfile.REGTYPE)]
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            archive.addfile(member, io.BytesIO())
    samples, (link, twice) = read_skipping(fl.webdataset(tmp_path / "a.tar", stream=stream))
    assert [sample["__key__"] for sample in samples] == ["1", "4"]
    assert "record 1 (at byte 1024): '2.jpg' is a link" in link
    assert "holds '3.JPG' twice" in twice


@both_ways
def test_damage_never_makes_a_short_epoch(stream, tmp_path):
    content, path = tar_bytes((f"{i}.txt", b"x" * 600) for i in range(3)), tmp_path / "a.tar"
    second, end = 2560, 7680
    cuts = [content[:at] for at in range(0, end + 512, 256)]
    flips = [content[:at] + b"\x7f" + content[at + 1 :] for at in range(second, second + 512, 23)]
    wiped = [content[:second] + bytes(size) + content[second + size :] for size in (512, second)]
    for damaged in [*cuts, *flips, *wiped, content + content, content[:second] + bytes(5 << 20)]:
        path.write_bytes(damaged)
        with pytest.raises(fl.DataError, match=r"a\.tar, record \d \(at byte \d+\)"):
            read(fl.webdataset(path, stream=stream), max_errors=100)


parts = st.text("aé_ 漢\n=", min_size=1, max_size=30).map("k".__add__)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(
        st.lists(parts, min_size=1, max_size=4).map("/".join),
        st.dictionaries(st.sampled_from(["jpg", "seg.png", "cls"]), st.sampled_from([0, 1, 511, 512, 513, 300_000])),
    ),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_whatever_tarfile_writes(tmp_path_factory, sizes, layout):
    sizes = {key: fields for key, fields in sizes.items() if fields and (layout or len(key.encode()) < 150)}
    samples = {key: {field: b"\0a"[size % 2 :][:1] * size for field, size in sizes[key].items()} for key in sizes}
    samples["last"] = {"txt": b"."}
    path = tmp_path_factory.getbasetemp() / "any.tar"
    members = [(f"{key}.{field}", data) for key in samples for field, data in samples[key].items()]
    path.write_bytes(tar_bytes(members, format=layout, encoding="utf-8"))
    for stream in (False, True):
        assert without_url(read(fl.webdataset(path, stream=stream))) == [{"__key__": k, **samples[k]} for k in samples]


@both_ways
def test_members_of_a_sample_that_lie_apart_are_refused(stream, tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(tar_bytes((name, b"x") for name in ["1.jpg", "1.txt", "2.jpg", "1.cls", "2.cls"]))
    with pytest.raises(fl.DataError, match=r"'1\.cls' is not next to .* --sort=name"):
        read(fl.webdataset(path, stream=stream), max_errors=100)


@both_ways
def test_whole_samples_may_share_a_key(stream, tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(tar_bytes((name, b"x") for name in ["1.jpg", "1.cls", "2.jpg", "2.cls", "1.cls", "1.jpg"]))
    samples = without_url(read(fl.webdataset(path, stream=stream)))
    assert samples == [{"__key__": key, "jpg": b"x", "cls": b"x"} for key in "121"]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.txz", "a.tbz2"])
@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_compression_is_told_by_content_as_tarfile_tells_it(name, compression, tmp_path):
    (tmp_path / "1.txt").write_text("one")
    with tarfile.open(tmp_path / name, f"w:{compression}") as archive:
        archive.add(tmp_path / "1.txt", "1.txt")
    assert without_url(read(fl.webdataset(tmp_path / name))) == [{"__key__": "1", "txt": b"one"}]
