"""`fl.zip`, `fl.files`, `.sample` and `.split(stratify=)`. The property tests add workers, shards and resumes."""

import collections
import itertools
import shutil

import numpy as np
import pytest
from support import error_text, one_pass

import feedline as fl


def run(pipeline, **options):
    return one_pass(pipeline, **{"workers": 0, "seed": 0, **options})


def numbers(count):
    return fl.source(range(count))


def streamed(count):
    return fl.stream(lambda: range(count))


def filtered(count):
    return numbers(2 * count).filter(lambda x: x < count)


KINDS = [numbers, streamed, filtered]


@pytest.mark.parametrize(("left", "right"), list(itertools.product(KINDS, KINDS)))
def test_zip_pairs_equal_parts_and_refuses_others(left, right):
    expected = [(x, str(x)) for x in range(5)]
    assert run(fl.zip(left(5), right(5).map(str))) == run(fl.zip([left(5), right(5).map(str)])) == expected
    assert run(fl.zip({"a": left(2), "b": right(2)})) == [{"a": 0, "b": 0}, {"a": 1, "b": 1}]
    assert run(fl.zip(left(3), right(2).repeat())) == [(0, 0), (1, 1), (2, 0)]
    assert run(fl.zip(left(3).repeat(), right(2).repeat()).take(4)) == [(0, 0), (1, 1), (2, 0), (0, 1)]
    for lengths in (4, 5), (5, 4), (0, 1):
        with pytest.raises(fl.DataError, match="equally long"):
            run(fl.zip(left(lengths[0]), right(lengths[1])).batch(2))


def test_an_indexed_zip_stays_paired_when_shuffled_split_and_sharded():
    pairs = fl.zip(numbers(50), fl.arrays(-np.arange(50)), filtered(50).cache())
    parts = [part.shuffle().shard(rank, 2, tail="keep") for part in pairs.split([0.6, 0.4]) for rank in range(2)]
    assert sorted(itertools.chain(*map(run, parts))) == [(x, -x, x) for x in range(50)]


def test_parts_that_would_not_line_up_are_refused():
    for shared in (numbers(9).shuffle(), numbers(9).random_map(lambda x, rng: rng.random())):
        with pytest.raises(ValueError, match="Zip first"):
            fl.zip(shared.map(str), shared)
    with pytest.raises(ValueError, match="Zip first"):
        fl.zip(*[numbers(9).shard(0, 2, tail="keep")] * 2)
    for wrong in ([], [3], [[1, 2], [3, 4]]):
        with pytest.raises(TypeError, match="pipelines"):
            fl.zip(*wrong)
    left, right = zip(*run(fl.zip(numbers(30).shuffle(), numbers(30).shuffle())))
    assert left != right and sorted(left) == sorted(right)


@pytest.mark.parametrize("make", [numbers, streamed])
def test_a_skipped_sample_takes_its_partners_or_is_not_skipped(make):
    failing = make(4).map(lambda x: x + 0 // (x - 1))
    assert run(fl.zip(numbers(4), failing), max_errors=1) == [(0, 0), (2, 2), (3, 3)]
    for parts in (numbers(4), failing.filter(lambda x: True)), (numbers(4).batch(2), failing.batch(2)):
        with pytest.raises(ZeroDivisionError) as caught:
            run(fl.zip(parts), max_errors=1)
        assert "would shift one part" in error_text(caught.value)


def test_a_star_import_leaves_pythons_zip():
    assert "zip" not in fl.__all__ and "zip" in dir(fl)


def test_draws_follow_the_weights_and_are_independent():
    weights, count = np.array([0, 1, 2, 0, 5, 2, 0]), 40_000
    with fl.Loader(fl.arrays(np.arange(7)).sample(weights / 7, count).batch(count), workers=0, seed=1) as loader:
        [first], [second] = list(loader), list(loader)
    chances = np.outer(weights, weights).ravel() / 100
    for one, other in (first[::2], first[1::2]), (first, second):
        found, expected = np.bincount(7 * one + other, minlength=49), chances * len(one)
        assert (abs(found - expected) <= 4 * np.sqrt(expected)).all()


def test_large_files_are_sampled_zipped_and_stratified_a_few_row_groups_at_a_time(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    ids = np.arange(4000)
    parquet.write_table(pyarrow.table({"id": ids}), tmp_path / "ids.parquet", row_group_size=100)
    rows = fl.parquet(tmp_path / "ids.parquet", shuffle_bytes=2000).map(lambda row: row["id"])

    def found(pipeline):
        batches = run(pipeline.batch(20))
        assert max(len(set(batch // 100)) for batch in batches) <= 6
        return np.concatenate(batches)

    weights = (ids % 2) * (ids // 1000 % 3)
    drawn = found(rows.sample(weights, 9000))
    assert weights[drawn].all() and abs((weights[drawn] == 2).sum() - 6000) < 200 and len(set(drawn)) > 990
    assert sorted(found(fl.zip(numbers(4000), rows).shuffle().map(lambda pair: sum(pair) // 2))) == ids.tolist()
    parts = rows.split([0.5, 0.5], stratify=ids % 3)
    assert sorted(np.concatenate([found(part.shuffle()) for part in parts])) == ids.tolist()


def test_ranks_share_out_the_draws():
    sampled = numbers(20).sample(range(20))
    parts = [run(sampled.shard(rank, 2, tail="drop")) for rank in range(2)]
    assert list(itertools.chain(*zip(*parts))) == run(sampled)
    assert len(sampled) == 20


def test_a_state_is_refused_by_other_weights_or_labels():
    def sampled(values):
        return numbers(40).sample(values)

    def split(values):
        return numbers(40).split([0.5, 0.5], stratify=values)[0]

    for make in sampled, split:
        state = fl.Loader(make([1, 2] * 20)).state_dict()
        with pytest.raises(fl.CheckpointError, match="different pipeline"):
            fl.Loader(make([1, 1, 2, 2] * 10)).load_state_dict(state)


def test_weights_that_fit_no_elements_are_refused():
    for weights in [], [0, 0], [1, -1], [1, np.nan], [1, np.inf], [[1, 2]], 3:
        with pytest.raises(ValueError, match="finite weights"):
            numbers(2).sample(weights)
    with pytest.raises(TypeError, match="a number for each"):
        numbers(2).sample(abs)
    for pipeline in numbers(2).shuffle(), streamed(2), filtered(2), numbers(4).shard(0, 2, tail="keep"):
        with pytest.raises(ValueError, match="no fixed positions"):
            pipeline.sample([1, 1])
    with pytest.raises(fl.DataError, match="2 weights for 3 elements"):
        run(numbers(3).sample([1, 1]))


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.2, 0.1], [0.5, 0, 0.5, 0]])
@pytest.mark.parametrize("classes", [1, 3, 150])
def test_each_label_is_split_by_the_fractions(fractions, classes):
    labels = np.random.default_rng(0).integers(classes, size=400)
    parts = list(map(run, numbers(400).split(fractions, stratify=labels)))
    assert sorted(itertools.chain(*parts)) == list(range(400))
    for rows, fraction in zip(parts, fractions):
        assert len(rows) == round(400 * fraction)
        found = collections.Counter(labels[rows].tolist())
        for label, count in collections.Counter(labels.tolist()).items():
            assert abs(found[label] - count * fraction) < (1 if len(fractions) == 2 else 2)


def test_the_seed_also_places_classes_of_one_and_missing_labels_are_one_class():
    parts = [tuple(run(numbers(20).split([0.8, 0.2], seed, stratify=range(20))[1])) for seed in range(5)]
    assert len(set(parts)) == 5 and set(map(len, parts)) == {4}
    labels = np.where(np.arange(100) < 50, np.nan, np.arange(100))
    for seed in range(5):
        assert np.isnan(labels[run(numbers(100).split([0.8, 0.2], seed, stratify=labels)[1])]).sum() == 10


def test_the_members_of_a_stratified_part_never_change():
    labels = [x % 3 for x in range(30)]

    def validation(pipeline, labels, seed=0):
        return sorted(run(pipeline.split([0.8, 0.2], seed, stratify=labels)[1]))

    members = validation(numbers(30), labels)
    assert members == [10, 11, 17, 18, 19, 24]
    assert validation(numbers(30).shuffle().filter(lambda x: True), ["zyx"[label] for label in labels]) == members
    assert validation(numbers(30), labels, seed=1) != members
    with pytest.raises(fl.DataError, match="30 labels"):
        validation(numbers(31), labels)
    with pytest.raises(TypeError, match="one label for each"):
        validation(numbers(30), abs)
    with pytest.raises(ValueError, match="either key or stratify"):
        numbers(30).split([0.5, 0.5], key=abs, stratify=labels)


@pytest.fixture
def folder(tmp_path):
    for name in "b.txt", "a.txt", "sub/c.txt", ".hidden.txt", "d.bin":
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(name)
    return tmp_path / "data"


def test_files_are_sorted_absolute_paths(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = ["a.txt", "b.txt", "sub/c.txt", "d.bin"]
    assert run(fl.files(["**/*.txt", "d.bin"])) == [str(folder / name) for name in names]
    with pytest.raises(FileNotFoundError):
        fl.files("*.jpg")


def test_remote_files_are_urls_that_open(folder):
    fsspec = pytest.importorskip("fsspec")
    archive = shutil.make_archive(str(folder), "zip", folder)
    for pattern in f"{folder.as_uri()}/*.txt", f"zip://*.txt::{archive}":
        for url, name in zip(run(fl.files(pattern)), ["a.txt", "b.txt"], strict=True):
            with fsspec.open(url, "rt") as file:
                assert file.read() == name


def test_a_state_and_a_cache_notice_a_rewritten_file(folder, tmp_path):
    texts = fl.files(folder / "*.txt").map(lambda path: np.fromfile(path, np.uint8).tobytes())
    state = fl.Loader(texts).state_dict()
    assert run(texts.cache(tmp_path / "cache")) == [b"a.txt", b"b.txt"]
    (folder / "a.txt").write_text("other text")
    assert run(texts.cache(tmp_path / "cache")) == [b"other text", b"b.txt"]
    with pytest.raises(fl.CheckpointError, match="other data"):
        fl.Loader(texts).load_state_dict(state)
