"""Ranks get disjoint parts, equal steps or every sample, and a state restores any number of them."""

import itertools
import json

import numpy as np
import pytest
from support import error_text, one_pass

import feedline as fl
from feedline.order.blocks import Blocks
from feedline.tasks.indexed import Table

N = 53


class InBlocks(Table):
    blocks = Blocks.of([20, 1, 2, 30], 1 << 30, 4 << 30)

    def __len__(self):
        return N

    def __getitem__(self, index):
        return index

    def columns(self, rows, allocate):
        return rows.copy()


# Each gives range(N), and shards it with `part`.
SEEKABLE = {
    "plain": lambda part: part(fl.source(range(N))),
    "shuffled": lambda part: part(fl.source(range(N)).shuffle()).map(abs),
    "shuffled after": lambda part: part(fl.arrays(np.arange(N))).shuffle(),
    "blocks": lambda part: part(fl.source(InBlocks())).shuffle(),
    "concat": lambda part: fl.concat([part(fl.source(range(20))), part(fl.source(range(20, N)))]),
    "numbered": lambda part: part(fl.source(range(N))).enumerate().map(lambda pair: pair[1]),
}
OTHERS = {
    "stream": lambda part: part(fl.stream(lambda: range(N)).map(abs)),
    "two shards": lambda part: part(fl.stream(lambda shard: range(shard, N, 2), shards=2)),
    "ten shards": lambda part: part(fl.stream(lambda shard: range(shard, N, 10), shards=10)).shuffle(5),
    "filtered": lambda part: part(fl.source(range(2 * N)).shuffle().filter(lambda x: x < N)),
    "order": lambda part: part(fl.source(range(N), order=lambda epoch, rng: rng.permutation(N))),
    "cached": lambda part: part(fl.source(range(N))).cache().shuffle(),
}


def job(make, world, tail, state=None, size=4):
    loaders = []
    for rank in range(world):
        pipeline = make(lambda pipeline: pipeline.shard(rank, world, tail=tail))  # noqa: B023
        loaders.append(fl.Loader(pipeline.batch(size), workers=0, seed=3))
        if state is not None:
            loaders[-1].load_state_dict(json.loads(json.dumps(state)))
    return loaders


def read(loaders, steps=None):
    return [[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in loaders]


def samples(ranks):
    return sorted(sample for batches in ranks for batch in batches for sample in batch)


@pytest.mark.parametrize("world", [1, 3, 8, 60])
@pytest.mark.parametrize("name", [*SEEKABLE, *OTHERS])
def test_keep_sees_every_sample_once_and_drop_takes_equal_steps(name, world):
    make = {**SEEKABLE, **OTHERS}[name]
    assert samples(read(job(make, world, "keep"))) == list(range(N))
    ranks = read(job(make, world, "drop"))
    assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    assert len(set(samples(ranks))) == len(samples(ranks)) > N - world * (2 if name == "concat" else 1)


@pytest.mark.parametrize("tail", ["keep", "drop"])
@pytest.mark.parametrize("name", SEEKABLE)
def test_one_state_restores_any_number_of_ranks_again_and_again(name, tail):
    make, seen, state = SEEKABLE[name], [], None
    for world, steps in [(3, 2), (2, 1), (2, 1), (5, 1), (4, None)]:
        loaders = job(make, world, tail, state, size=2)
        ranks = read(loaders, steps)
        assert tail == "keep" or len(set(map(len, ranks))) == 1
        seen += samples(ranks)
        state = loaders[-1].state_dict()
    assert len(set(seen)) == len(seen) > N - (1 if tail == "keep" else 4 if name in ("plain", "shuffled") else 9)
    fresh = job(make, 4, tail, size=2)
    read(fresh)
    assert read(loaders) == read(fresh)


def test_an_endless_job_changes_its_size():
    def make(part):
        return part(fl.source(range(12)).shuffle()).repeat()

    first = job(make, 2, "drop", size=1)
    seen = read(first, 3) + read(job(make, 3, "drop", first[0].state_dict(), size=1), 6)
    assert samples(seen) == sorted([*range(12)] * 2)


ENDS_IN_SHARD = ["stream", "two shards", "filtered", "order"]


@pytest.mark.parametrize("name", OTHERS)
def test_what_cannot_seek_resumes_from_any_rank_and_with_any_batch_size(name):
    first = job(OTHERS[name], 3, "drop")
    whole, _ = read(job(OTHERS[name], 3, "drop")), read(first, 2)
    assert read(job(OTHERS[name], 3, "drop", first[0].state_dict())) == [batches[2:] for batches in whole]
    if name != "cached":
        smaller = job(OTHERS[name], 3, "drop", first[0].state_dict(), size=3)
        rest = [a + b for a, b in zip(read(smaller, 2), read(job(OTHERS[name], 3, "drop", smaller[1].state_dict(), 2)))]
        assert [[*itertools.chain(*each)] for each in rest] == [[*itertools.chain(*each[2:])] for each in whole]
    if name not in ENDS_IN_SHARD:
        with pytest.raises(fl.CheckpointError, match="3 ranks"):
            job(OTHERS[name], 2, "drop", first[0].state_dict())
    read(first)
    assert len(samples(read(job(OTHERS[name], 2, "drop", first[0].state_dict())))) == N - 1


@pytest.mark.parametrize("name", [*ENDS_IN_SHARD, "shuffled", "concat"])
def test_ranks_and_batch_size_change_again_and_again(name):
    make, seen, state = {**SEEKABLE, **OTHERS}[name], [], None
    for world, size, steps in [(3, 2, 2), (2, 3, 1), (2, 1, 3), (5, 1, 0), (5, 1, 1), (4, 2, None)]:
        loaders = job(make, world, "drop", state, size)
        seen += samples(read(loaders, steps))
        state = loaders[-1].state_dict()
    assert len(set(seen)) == len(seen) > N - (8 if name == "concat" else 4)


ONLY_BY_REPLAY = {
    "three shards": lambda part: part(fl.stream(lambda shard: range(shard, N, 3), shards=3)),
    "uneven": lambda part: part(fl.stream(lambda span: range(*span), shards=[(0, 9), (9, 40), (40, N)])).map(abs),
    "cached filter": lambda part: part(fl.source(range(2 * N)).filter(lambda x: x < N).cache()),
}


@pytest.mark.parametrize("worlds", [(2, 2, 4, 3, 3, 1), (4, 4, 2, 2, 3, 2), (3, 1, 3, 3, 2, 5)])
@pytest.mark.parametrize("name", ONLY_BY_REPLAY)
def test_ranks_change_also_where_that_takes_a_replay(name, worlds):
    make, seen, state = ONLY_BY_REPLAY[name], [], None
    for world, size, steps in zip(worlds, (2, 1, 2, 1, 1, 3), (1, 2, 1, 0, 2, None)):
        loaders = job(make, world, "keep", state, size)
        seen += samples(read(loaders, steps))
        state = loaders[-1].state_dict()
    assert sorted(seen) == list(range(N))
    assert read(loaders) == read(job(make, world, "keep", size=size))


def test_endless_shards_of_their_own_are_resized_in_workers(caplog):
    def loader(rank, world):
        pipeline = fl.stream(lambda shard: itertools.count(shard, 2), shards=2).shard(rank, world, tail="keep")
        return fl.Loader(pipeline.batch(2), workers=1)

    with loader(0, 2) as first, loader(0, 1) as second:
        assert read([first], 2) == [[[0, 2], [4, 6]]]
        second.load_state_dict(first.state_dict())
        assert samples(read([second], 20)) == list(range(8, 48))
    assert "must make all of its pass again" in caplog.text


def test_packed_tokens_are_resized_without_being_made_again():
    calls = []
    rows = fl.source(range(999)).shuffle().repeat().map(lambda i: calls.append(i) or [i] * 7).pack(16, split="any")
    expected = [row["tokens"].tolist() for row in one_pass(rows.take(1624), workers=0, seed=0)]
    state = None
    for world, size, steps, total in [(4, 4, 100, 100), (2, 4, 1, 999), (2, 8, 1, 102)]:
        calls.clear()
        loader = fl.Loader(rows.shard(0, world, tail="drop").batch(size).take(total), workers=0, seed=0)
        if state is not None:
            loader.load_state_dict(state)
        last = list(itertools.islice(loader, steps))[-1]
        state = json.loads(json.dumps(loader.state_dict()))
    assert last["tokens"].tolist() == expected[1608::2]
    assert len(calls) < 1000


@pytest.mark.parametrize("source", [fl.source(range(99)).shuffle(), fl.stream(lambda: range(99))], ids=repr)
def test_a_take_counts_from_the_start_of_the_epoch_and_may_change(source):
    def loader(world, size, steps, state=None):
        drawn = source.repeat().shard(0, world, tail="drop").map(lambda x: x + np.random.random())
        made = fl.Loader(drawn.batch(size).take(steps), workers=0, seed=0)
        if state is not None:
            made.load_state_dict(state)
        return made

    read([first := loader(4, 4, 10)], 3)
    assert read([loader(4, 4, 20, first.state_dict())])[0] == read([loader(4, 4, 20)])[0][3:]
    [rest], [whole] = read([loader(2, 8, 10, first.state_dict())]), read([loader(2, 8, 10)])
    assert np.floor(rest).tolist() == np.floor(whole[3:]).tolist()


def test_an_endless_stream_favours_no_rank_s_shards():
    stream = fl.stream(lambda shard: [shard] * 10, shards=5)
    ranks = [stream.shard(rank, 4, tail="keep").repeat().batch(10).take(40) for rank in range(4)]
    counts = np.bincount(np.concatenate([one_pass(pipeline, workers=0) for pipeline in ranks]).ravel())
    assert counts.max() < 1.3 * counts.min()


def test_a_replay_that_cannot_be_avoided_says_so(caplog, monkeypatch):
    def make(part):
        return part(fl.stream(lambda shard: range(shard, 90, 2), shards=2)).repeat()

    first = job(make, 2, "keep")
    read(first, 3)
    own, other = job(make, 2, "keep", first[0].state_dict())
    read([own], 1)
    assert not caplog.text
    monkeypatch.setattr("feedline.tasks.sequential.QUIET_REPLAY_SECONDS", 0)
    read([other], 1)
    assert "the state that it saved itself" in caplog.text
    assert "more elements must be made again" in caplog.text


@pytest.mark.parametrize("source", [fl.source(range(12)), fl.stream(lambda: range(12))], ids=repr)
def test_draws_are_those_of_the_unsharded_order(source):
    def draw(x, rng):
        return x, rng.random()

    whole = one_pass(source.random_map(draw), workers=0, seed=1)
    for rank in range(3):
        assert one_pass(source.shard(rank, 3, tail="drop").random_map(draw), workers=0, seed=1) == whole[rank::3]
        assert one_pass(source.random_map(draw).shard(rank, 3, tail="drop"), workers=0, seed=1) == whole[rank::3]


def test_ranks_with_one_seed_draw_differently_from_the_global_generators():
    ranks = [fl.source(range(8)).shard(rank, 2, tail="drop").map(lambda _: np.random.random()) for rank in (0, 1)]
    assert len({draw for pipeline in ranks for draw in one_pass(pipeline, workers=0, seed=1)}) == 8


def test_a_rank_does_only_its_own_work():
    calls = []
    note = calls.append
    for pipeline, expected in [
        (fl.stream(lambda: range(6)).map(note), [1, 4]),
        (fl.source(type("Data", (), {"__getitem__": note})(), order=lambda epoch, rng: range(6)), [1, 4]),
        (fl.stream(lambda shard: [note(shard)], shards=6), [1, 4]),
    ]:
        calls.clear()
        one_pass(pipeline.shard(1, 3, tail="keep"), workers=0, seed=0)
        assert sorted(calls) == expected


def test_ranks_agree_on_a_stream_that_shuffles_itself():
    stream = fl.stream(lambda: np.random.permutation(20).tolist())
    assert sorted(x for rank in (0, 1) for x in one_pass(stream.shard(rank, 2, tail="drop"), workers=0)) == [*range(20)]


def test_each_rank_has_its_own_cache_in_one_folder(tmp_path):
    parts = [fl.source(range(4)).shard(rank, 2, tail="drop").cache(tmp_path, "1") for rank in (0, 1)]
    assert [one_pass(part, workers=0) for part in parts] == [[0, 2], [1, 3]]


def test_a_split_is_the_same_for_any_number_of_ranks():
    parts = [fl.source(range(30)).shard(rank, 2, tail="keep").split([0.5, 0.5])[0] for rank in (0, 1)]
    whole = one_pass(fl.source(range(30)).split([0.5, 0.5])[0], workers=0)
    assert sorted(x for part in parts for x in one_pass(part, workers=0)) == sorted(whole)


DROPPED = fl.source(range(9)).shard(0, 2, tail="drop")


@pytest.mark.parametrize(
    "pipeline",
    [
        DROPPED.filter(bool).batch(2),
        DROPPED.flat_map(range),
        DROPPED.bucket(abs, [3], 2),
        DROPPED.map(range).pack(4),
        DROPPED.repeat().take(5).filter(bool),
        DROPPED.filter(bool).repeat(3),
        fl.concat([DROPPED, fl.source(range(9)).shard(0, 2, tail="keep")]),
    ],
    ids=repr,
)
def test_unequal_steps_are_refused_with_a_pipeline_that_has_equal_ones(pipeline):
    with pytest.raises(ValueError, match=r"different numbers of steps.*\.repeat\(\)\.batch\(n\)\.take\(steps\)"):
        fl.Loader(pipeline, seed=0)
    assert len(one_pass(DROPPED.filter(bool).repeat().batch(2).take(7), workers=0)) == 7


def test_a_skipped_sample_may_shorten_a_step_but_not_remove_one():
    pipeline = DROPPED.map(lambda x: 1 // x)
    assert [len(batch) for batch in one_pass(pipeline.batch(2), workers=0, max_errors=1)] == [1, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        one_pass(pipeline.batch(1), workers=0, max_errors=1)
    assert "leave this rank behind" in error_text(caught.value)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fl.Loader(DROPPED.shuffle()), "same seed on every rank"),
        (lambda: fl.mix([DROPPED, fl.source([1])], [1, 1]), "only some"),
        (lambda: DROPPED.shard(0, 2, tail="drop"), "sharded already"),
        (lambda: fl.source([]).shard(2, 2, tail="drop"), "from 0 to 1"),
        (lambda: fl.source([]).shard(0, tail="drop"), "both rank and world"),
        (lambda: fl.source([]).shard(0, 2, tail="pad"), '"drop"'),
    ],
)
def test_bad_arguments(build, words):
    with pytest.raises(ValueError, match=words):
        build()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, [1, 4]),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "3"}, [2, 5]),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "6", "SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, [1, 3, 5]),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}, [0, 3]),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3", "ENVIRONMENT": "BATCH"}, "can't tell"),
        ({"RANK": "3", "WORLD_SIZE": "3"}, "RANK='3'"),
        ({}, "can't tell"),
    ],
)
def test_it_finds_its_rank_when_a_pass_begins(monkeypatch, variables, expected):
    loader = fl.Loader(fl.source(range(6)).shard(tail="keep"), workers=0)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, list):
        assert list(loader) == expected
    else:
        with pytest.raises(fl.FeedlineError, match=expected):
            next(iter(loader))


@pytest.mark.parametrize("max_errors", [0, 5])
def test_a_failure_that_could_shift_a_rank_is_raised_on_whichever_sees_it(max_errors):
    for rank in (0, 1):
        pipeline = fl.source(range(9)).filter(lambda x: 1 // (x - 4)).shard(rank, 2, tail="drop")
        with pytest.raises(ZeroDivisionError) as caught:
            one_pass(pipeline, workers=0, max_errors=max_errors)
        assert "Shard first" in error_text(caught.value)


def test_a_fixed_number_of_steps_is_a_promise_too():
    steps = fl.stream(lambda shard: [shard // 2], shards=4).shard(0, 2, tail="keep").repeat().batch(1).take(4)
    with pytest.raises(ZeroDivisionError):
        one_pass(steps.map(lambda batch: 1 // int(batch[0])), workers=0, max_errors=5)
    assert len(one_pass(fl.concat([DROPPED.batch(1), steps]), workers=0)) == 8


def test_another_rank_s_state_spares_the_work_before_the_shard():
    calls = []

    def make(part):
        return part(fl.source(range(2000)).filter(lambda x: calls.append(x) or x % 3))

    first = job(make, 2, "drop")
    expected = read(first, 150) and read(job(make, 2, "drop"))[1][150:]
    calls.clear()
    assert read(job(make, 2, "drop", first[0].state_dict())[1:]) == [expected]
    assert len(calls) < 250


def test_the_ranks_of_an_earlier_job_share_one_source():
    def make(part):
        return part(fl.source(range(1000)).shuffle()).repeat()

    first = job(make, 50, "drop")[:1]
    read(first, 1)
    [loader, *_] = job(make, 3, "drop", first[0].state_dict())
    assert len(loader._prepare_resume(loader._resume)[0].plan.program.sources) == 1


def test_another_rank_s_short_cut_is_not_taken_where_ranks_differ():
    def make(part):
        return part(fl.source(range(300))).filter(lambda x: x % 5 > x % 3).shuffle().repeat()

    first = job(make, 3, "drop")[1:2]
    read(first, 9)
    assert read(job(make, 3, "drop", first[0].state_dict())[2:], 3) == [read(job(make, 3, "drop")[2:], 12)[0][9:]]
