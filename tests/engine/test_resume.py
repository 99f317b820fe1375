"""A loaded state gives the batches that the unbroken run would have had."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from generated import OPERATORS, SOURCES, build
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint, one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start")


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(pipeline, state, workers=0, **options):
    loader = fl.Loader(pipeline, workers=workers, seed=123, **options)
    loader.load_state_dict(state)
    return loader


def after(pipeline, steps, **options):
    with fl.Loader(pipeline, **{"workers": 0, "seed": 1, **options}) as loader:
        list(itertools.islice(loader, steps))
        return saved(loader)


def recorded(loader):
    """Each batch of a pass, with the state after it."""
    return [(fingerprint(batch), saved(loader)) for batch in loader]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    source=st.sampled_from(sorted(SOURCES)),
    count=st.sampled_from([0, 7, 40, 200]),
    operators=st.lists(st.tuples(st.sampled_from(sorted(OPERATORS)), st.integers(1, 5)), max_size=4),
    size=st.integers(1, 7),
    shard=st.sampled_from([None, "drop", "keep"]),
    cuts=st.lists(st.floats(0, 1), min_size=2, max_size=2),
)
def test_generated_pipelines_resume_twice_in_a_row(source, count, operators, size, shard, cuts):
    pipeline = build(source, count, operators)[0]
    pipeline = (pipeline.shard(1, 2, tail=shard) if shard else pipeline).batch(size)
    options = {"max_errors": 0 if shard == "drop" else 10**6}
    if shard == "drop" and any("failing" in name for name, _ in operators):
        return
    loader = fl.Loader(pipeline, workers=0, seed=5, **options)
    rest = [(None, saved(loader)), *recorded(loader)]
    following = recorded(loader)
    for cut in cuts:
        rest = rest[int(cut * (len(rest) - 1)) :]
        loader = resumed(pipeline, rest[0][1], **options)
        assert saved(loader) == rest[0][1]
        assert recorded(loader) == rest[1:]
    assert recorded(loader) == following


def noisy(x):
    return x + np.random.random()


PIPELINES = {
    "indexed": lambda f: fl.source(range(3000)).shuffle().map(f).batch(10),
    "filter": lambda f: fl.source(range(3000)).shuffle().map(f).filter(lambda x: int(x) % 3).batch(10),
    "laps": lambda f: fl.source(range(300)).map(f).filter(lambda x: int(x) % 3).repeat(10).batch(10),
    "stream": lambda f: fl.stream(lambda: range(3000)).map(f).batch(10),
    "window": lambda f: fl.stream(lambda: range(3000)).map(f).shuffle(20).batch(10),
    "shards": lambda f: fl.stream(lambda shard: map(f, range(20)), shards=150).batch(10),
    "order": lambda f: fl.source(range(3000), order=lambda epoch, rng: rng.permutation(3000)).map(f).batch(10),
    "bucket": lambda f: fl.source(range(3000)).shuffle().map(f).bucket(lambda x: x % 3, [1, 2], 10),
    "pack": lambda f: fl.source(range(3000)).map(f).map(lambda x: [x] * (int(x) % 9)).pack(16).batch(2),
    "mix": lambda f: fl.mix([fl.stream(lambda: range(1100)).map(f), fl.source(range(1100)).map(f)], [1, 1]).batch(10),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_neither_states_nor_batches_depend_on_the_workers(name):
    pipeline = PIPELINES[name](noisy)
    unbroken = recorded(fl.Loader(pipeline, workers=0, seed=1))
    with resumed(pipeline, unbroken[70][1], workers=2, frozen=True) as loader:
        assert recorded(loader) == unbroken[71:]
        assert fingerprint(list(loader)) == fingerprint(list(resumed(pipeline, {**after(pipeline, 0), "epoch": 1})))
    assert max(len(json.dumps(state)) for _, state in unbroken) < 600


@pytest.mark.parametrize("name", PIPELINES)
def test_little_of_the_work_is_done_again(name):
    calls = []
    pipeline = PIPELINES[name](lambda x: calls.append(x) or x)
    state = recorded(fl.Loader(pipeline, workers=0, seed=1))[-3][1]
    calls.clear()
    assert len(list(resumed(pipeline, state))) == 2
    assert len(calls) <= (20 if name in ("indexed", "stream", "order") else 200)


def test_it_seeks_to_the_billionth_sample():
    calls = []
    pipeline = fl.source(range(10**10)).shuffle().map(lambda x: calls.append(x) or x).batch(100)
    state = {**after(pipeline, 1), "position": 10**7}
    calls.clear()
    batch = next(iter(resumed(pipeline, state)))
    assert batch.tolist() == calls
    assert batch.tolist() == next(iter(resumed(pipeline, after_one_more(pipeline, state)))).tolist()


def after_one_more(pipeline, state):
    loader = resumed(pipeline, {**state, "position": state["position"] - 1})
    next(iter(loader))
    return saved(loader)


def test_epoch_boundaries():
    pipeline = fl.source(range(6)).shuffle().batch(3)
    loader = fl.Loader(pipeline, workers=0, seed=1)
    batches = iter(loader)
    next(batches), next(batches)
    at_the_last_batch = saved(loader)
    assert list(batches) == []
    at_the_end = saved(loader)
    second = fingerprint(list(loader))
    again = resumed(pipeline, at_the_last_batch)
    assert (list(again), fingerprint(list(again))) == ([], second)
    assert fingerprint(list(resumed(pipeline, at_the_end))) == second


def test_set_epoch_keeps_a_loaded_position_only_for_its_epoch():
    pipeline = fl.source(range(6))
    for epoch, expected in [(0, [4, 5]), (1, [0, 1, 2, 3, 4, 5])]:
        loader = resumed(pipeline, after(pipeline, 4))
        loader.set_epoch(epoch)
        assert list(loader) == expected
    next(iter(loader))
    loader.set_epoch(7)
    assert (saved(loader)["epoch"], saved(loader)["position"]) == (7, 0)


def test_a_closed_loader_gives_its_state_and_loading_ends_a_pass():
    with fl.Loader(fl.source(range(9)).map(abs), workers=1) as loader:
        batches = iter(loader)
        next(batches)
        state = saved(loader)
        next(batches)
        loader.load_state_dict(state)
        with pytest.raises(fl.FeedlineError, match="newer pass"):
            next(batches)
        assert next(iter(loader)) == 1
    assert saved(loader)["position"] == 2


def test_a_batch_that_raised_is_tried_again_and_skipped_samples_stay_counted():
    broken = {3, 5}
    pipeline = fl.source(range(8)).map(lambda x: 1 // (x not in broken) * x).batch(2)
    loader = fl.Loader(pipeline, workers=0, max_errors=1)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    with pytest.raises(ZeroDivisionError):
        next(iter(resumed(pipeline, saved(loader), max_errors=1)))
    broken.clear()
    assert np.concatenate(list(resumed(pipeline, saved(loader)))).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("other", "change", "words"),
    [
        (fl.source(range(20)).map(abs).batch(4), {}, r"different pipeline(.|\n)*batch\(n\)\n.*map\(abs\)"),
        (fl.source(range(21)).batch(4), {}, "length: 20 when it was saved, 21 now"),
        (None, {"format": 3}, "format 3.*upgrade"),
        (None, {"order": {"version": 3, "window_bytes": 1, "dear": []}}, "version 3 of the order.*upgrade"),
        (None, {"position": -1}, "damaged"),
        (None, {"bookmark": [1]}, "damaged"),
        (None, {"kind": "other"}, "not a state of other"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(other, change, words):
    pipeline = fl.source(range(20)).batch(4)
    loader = fl.Loader(other or pipeline, workers=0)
    with pytest.raises(fl.CheckpointError, match=words):
        loader.load_state_dict({**after(pipeline, 2), **change})
    assert next(iter(loader))[0] == 0


def test_data_that_changes_after_loading_is_refused():
    data = list(range(9))
    loader = resumed(fl.source(data), after(fl.source(data), 2))
    data.pop()
    with pytest.raises(fl.CheckpointError, match="length"):
        next(iter(loader))


def test_a_state_stays_small_for_many_sources():
    pipeline = fl.concat([fl.source(range(size)) for size in range(1, 500)])
    assert len(json.dumps(after(pipeline, 3))) < 2000


def test_a_cache_may_move(tmp_path):
    first, second = (fl.source(range(9)).cache(tmp_path / name, "1").shuffle() for name in "ab")
    assert list(resumed(second, after(first, 4))) == one_pass(first, workers=0, seed=1)[4:]


def stored_pipelines():
    def draw(x, rng):
        return x + int(rng.integers(1000))

    pipelines = {name: make(abs) for name, make in PIPELINES.items()}
    return {**pipelines, "random": fl.source(range(3000)).shuffle().shard(1, 3, tail="drop").random_map(draw).batch(10)}


@pytest.mark.parametrize("name", stored_pipelines())
def test_states_of_format_1_still_open(name):
    stored = json.loads(Path(__file__).with_name("states_format_1.json").read_text(encoding="utf-8"))[name]
    batch = next(iter(resumed(stored_pipelines()[name], stored["state"])))
    assert (batch["tokens"] if name == "pack" else batch).tolist() == stored["next"]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_stream_that_has_become_too_short_is_refused(shards):
    lengths = [50] * shards
    pipeline = fl.stream(lambda shard: range(lengths[shard]), shards=shards).batch(4)
    state = after(pipeline, 10)
    lengths[:] = [5] * shards
    with pytest.raises(fl.CheckpointError, match="ends before"):
        list(resumed(pipeline, state))


def test_versions_orders_and_collations_are_compared(tmp_path):
    data = fl.source(range(9))
    for saving, loading in [
        (data.cache(tmp_path, "1"), data.cache(tmp_path, "2")),
        (data.batch(2, collate=sum), data.batch(2, collate=max)),
        (fl.source(range(9), order=lambda epoch, rng: [0, 1]), fl.source(range(9), order=max)),
    ]:
        with pytest.raises(fl.CheckpointError, match="different pipeline"):
            resumed(loading, after(saving, 1))
