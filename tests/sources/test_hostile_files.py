"""Random damage, and files that would take all the memory."""

import gzip
import random
import sys
import tarfile
import zlib

import pytest
from record_files import KINDS, STREAMABLE, read, read_skipping, tfrecord_bytes, tfrecord_header
from support import fingerprint

import feedline as fl

TOKENS = [b'"', b"\n", b"\r", b",", b";", b"\0", b"\xff", b"\x80", b"-", b"9" * 30, b"{", b" ", b"x", bytes(512)]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content.rstrip(b"\0")) + 1)
        token = rng.choice([*TOKENS, rng.randbytes(1), rng.randbytes(4), b""])
        content[at : at + rng.choice([len(token), len(token), 0, 7, len(content)])] = token
    return bytes(content)


def outcome(make):
    """Any other exception fails the test."""
    try:
        with fl.Loader(make(), workers=0, max_errors=10_000) as loader:
            samples = list(loader)
    except fl.DataError as error:
        assert "damaged" in str(error)
        return None
    assert all(type(failure.error) is fl.DataError and "damaged" in str(failure.error) for failure in loader.errors)
    return fingerprint(samples), len(loader.errors)


def with_mended_checksums(content):
    """So that damage to a tar header gets past the checksum, to the code that reads its fields."""
    blocks = [bytearray(content[at : at + 512]) for at in range(0, len(content), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 256)
    return b"".join(blocks)


@pytest.mark.parametrize("name", KINDS)
def test_random_damage_is_a_data_error_or_reads_alike_both_ways(name, tmp_path):
    kind, rng, path = KINDS[name], random.Random(0), tmp_path / "damaged"
    content, noticed = kind.content(range(4)), 0
    for _ in range(200):
        damaged = mutated(content, rng)
        path.write_bytes(with_mended_checksums(damaged) if name == "tar" else damaged)
        indexed = outcome(lambda: kind.source(path))
        noticed += indexed is None or indexed[1] > 0
        if name in STREAMABLE and indexed is not None:
            assert outcome(lambda: kind.source(path, stream=True)) == indexed
    assert noticed > 40


def test_random_examples_with_sound_checksums(tmp_path):
    example, rng = bytes.fromhex("0a1b0a0a0a016e12051a030a01070a0d0a017812081206 0a040000803f"), random.Random(0)
    (tmp_path / "damaged").write_bytes(tfrecord_bytes([example, *(mutated(example, rng) for _ in range(600))]))
    source = fl.tfrecord(tmp_path / "damaged", {"n": int, "x": list[float]})
    assert read(source.take(1))[0]["n"] == 7
    samples, errors = outcome(lambda: source)
    assert len(samples[1]) + errors == 601
    # Among sound neighbours, a damaged example is parsed with them in one go, and must leave them alone.
    crowds = [[example] * 8 + [mutated(example, rng)] + [example] * 7 for _ in range(150)]
    (tmp_path / "damaged").write_bytes(tfrecord_bytes(record for crowd in crowds for record in crowd))
    for batch in read_skipping(source.batch(16, collate=list))[0]:
        assert [(sample["n"], *sample["x"]) for sample in batch[:8] + batch[-7:]] == [(7, 1)] * 15


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", STREAMABLE)
def test_the_limit_is_the_users_to_set(name, stream, tmp_path):
    kind = KINDS[name]
    path = kind.write(tmp_path / "data", range(10**8, 10**8 + 3))
    samples, errors = read_skipping(kind.source(path, stream=stream, max_record_bytes=4096))
    assert (len(samples), errors) == (3, [])
    with pytest.raises(fl.DataError, match=r"record 0 .* limit of 8 bytes.* raise max_record_bytes"):
        read(kind.source(path, stream=stream, max_record_bytes=8))


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's data")
def test_huge_records_are_refused_under_a_cap_on_memory(run_script, tmp_path):
    def bomb(beginning, filling):
        """Four gigabytes once decompressed."""
        return gzip.compress(beginning) + zlib.compress(filling * (1 << 20), wbits=31) * 4096

    files = {
        "tfrecord.plain": tfrecord_header(2**60),
        "tfrecord.gz": bomb(tfrecord_header(2**32), b"\0"),
        "webdataset.plain": tar_header("1.jpg", 2**60),
        "webdataset.name.gz": bomb(tar_header("././@LongLink", 2**32, tarfile.GNUTYPE_LONGNAME), b"a"),
        "jsonl.gz": bomb(b'"', b"a"),
        "csv.gz": bomb(b'a,b\n1,"', b"\n"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    script = """
        import resource, sys, psutil
        import feedline as fl

        cap = psutil.Process().memory_info().data + (700 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        for name in sys.argv[1:]:
            try:
                list(fl.Loader(getattr(fl, name.split(".")[0])(name), workers=0))
            except fl.DataError as error:
                print(error)
    """
    messages = run_script(script, *files).stdout.splitlines()
    assert [message.split(",")[0] for message in messages] == list(files)
    assert all("over the limit of 134,217,728 bytes" in text or "bytes of metadata" in text for text in messages)
