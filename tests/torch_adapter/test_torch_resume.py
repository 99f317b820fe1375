"""After `load_state_dict`, the rest of the pass and all later epochs are those of the unbroken run."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_support as ts
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader, prefetch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "error:feedline", "ignore:.*As in torch")

LENGTH, EPOCHS = 12, 3
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Noisy(data.Dataset):
    def __init__(self, length=LENGTH):
        self.length, self.rng = length, np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array([index, random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random()])


class Stream(data.IterableDataset):
    def __init__(self, shards):
        self.samples, self.shards, self.generator = Noisy(), shards, torch.Generator().manual_seed(0)

    def __iter__(self):
        order = torch.randperm(LENGTH, generator=self.generator).tolist()
        info = data.get_worker_info() if self.shards else None
        return map(self.samples.__getitem__, order[info.id :: info.num_workers] if info else order)


class Counter(Noisy):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index) + np.array([0, self.calls, 0, 0, 0])


class Late(Noisy):
    """Seeds its generator for its worker when it is first read, as albumentations does."""

    is_seeded = False

    def __getitem__(self, index):
        if not self.is_seeded:
            self.is_seeded, self.rng = True, np.random.default_rng(torch.initial_seed())
        return super().__getitem__(index)


class LateStream(data.IterableDataset):
    """Makes its generator when it is first read, as timm's reader of WebDataset and Transformers' collators do."""

    def __iter__(self):
        for index in range(LENGTH):
            yield np.array([index, vars(self).setdefault("rng", random.Random(torch.initial_seed())).random()])


class Seeking(data.IterableDataset):
    done = start = 0

    def sample(self, index):
        return np.array([index, random.random()])

    def __iter__(self):
        info = data.get_worker_info()
        self.done, self.start = self.start, 0
        for index in (range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))[self.done :]:
            self.done += 1
            yield self.sample(index)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Calling(data.Sampler):
    def __init__(self, function):
        self.function, self.rng, self.epoch = function, np.random.default_rng(1), 0

    def __iter__(self):
        self.epoch += 1
        return iter(self.function(self))


class Rotating(data.Sampler):
    """Its state is that between two passes."""

    def __init__(self):
        self.order = list(range(LENGTH))

    def __iter__(self):
        self.order.append(self.order.pop(0))
        yield from self.order

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class Counting(data.Sampler):
    """Its state is its place in a pass, as with torchdata's samplers."""

    yielded = start = 0

    def __iter__(self):
        self.yielded, self.start = self.start, 0
        for key in range(self.yielded, LENGTH):
            self.yielded += 1
            yield key

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.start = self.yielded = state["yielded"]


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


KINDS = {
    "shuffle": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": seeded()},
    "replacement": lambda: {"sampler": data.RandomSampler(range(LENGTH), True, LENGTH, seeded())},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, LENGTH + 1), LENGTH)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(LENGTH), num_replicas=2, rank=1)},
    "eager": lambda: {"sampler": Calling(lambda _: random.sample(range(LENGTH), LENGTH))},
    "lazy": lambda: {"sampler": Calling(lambda _: (int(torch.randint(LENGTH, ())) for _ in range(LENGTH)))},
    "own rng": lambda: {"sampler": Calling(lambda self: self.rng.permutation(LENGTH))},
    "counts epochs": lambda: {"sampler": Calling(lambda self: np.roll(range(LENGTH), self.epoch))},
    "stateful": lambda: {"sampler": Rotating()},
    "counts keys": lambda: {"sampler": Counting()},
    "batch sampler": lambda: {
        "batch_size": 1,
        "batch_sampler": Calling(lambda _: np.random.permutation(LENGTH).reshape(-1, 4).tolist()),
    },
    "iterable": lambda: {"dataset": Stream(shards=False)},
    "sharded iterable": lambda: {"dataset": Stream(shards=True)},
    "seeking stream": lambda: {"dataset": Seeking()},
    "late generator": lambda: {"dataset": Late(), "shuffle": True},
    "late stream": lambda: {"dataset": LateStream()},
    "counter": lambda: {"dataset": Counter(), "shuffle": True},
    "datapipe": lambda: {
        "dataset": data.datapipes.iter.IterableWrapper(range(LENGTH)).shuffle().sharding_filter(),
        "shuffle": True,
    },
    "pipeline": lambda: {"dataset": fl.source(Noisy()), "shuffle": True},
    "filtered pipeline": lambda: {"dataset": fl.source(Noisy()).filter(lambda row: row[1] < 0.8).shuffle(4)},
}


def make(kind, seed, **arguments):
    """A loader as a new process would have it: only a resume can make up for another `seed`."""
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    return DataLoader(**{"dataset": Noisy(), "batch_size": 3, **KINDS[kind](), **arguments})


def train(loader, first_epoch=0, inner=False):
    """What each step saw, and the checkpoints from after each step and each epoch. The model draws too."""
    seen, saved = [], []

    def save(epoch):
        saved.append((len(seen), epoch, json.dumps((loader.loader if inner else loader).state_dict())))

    save(first_epoch)
    for epoch in range(first_epoch, EPOCHS):
        if isinstance(getattr(loader, "sampler", None), data.DistributedSampler):
            loader.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, ts.plain(batch)))
            torch.rand(2)
            save(epoch)
        save(epoch + 1)
    return seen, saved


def assert_resumes(make_first, make_next, every=1, inner=False):
    """From each checkpoint of the unbroken run, and again from one of the resumed run's."""

    def run(loader, epoch=0, state=None):
        if state is not None:
            loader.load_state_dict(json.loads(state))
        return train(loader, epoch, inner)

    expected, checkpoints = run(make_first())
    assert len({repr(batch) for _, batch in expected}) > len(expected) / 2
    for done, epoch, state in checkpoints[every - 1 : -1 : every]:
        seen, later = run(make_next(), epoch, state)
        assert seen == expected[done:]
        more, epoch, state = later[1]
        assert run(make_next(), epoch, state)[0] == expected[done + more :]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"counter"}))
def test_from_every_position(kind):
    assert_resumes(lambda: make(kind, 0), lambda: make(kind, 1))


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"counter"}))
def test_with_persistent_workers(kind):
    assert_resumes(lambda: make(kind, 0, **PERSISTENT), lambda: make(kind, 1, **PERSISTENT), every=5)


@pytest.mark.parametrize("kind", ["shuffle", "lazy", "sharded iterable", "counter", "seeking stream", "late generator"])
def test_with_workers_that_start_anew_in_each_epoch(kind):
    assert_resumes(lambda: make(kind, 0, num_workers=2), lambda: make(kind, 1, num_workers=2), every=3)


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3)])
def test_a_pipeline_with_another_number_of_workers(before, after):
    assert_resumes(lambda: make("pipeline", 0, num_workers=before), lambda: make("pipeline", 1, num_workers=after), 8)


def indices(batches):
    return [batch[:, 0].tolist() for batch in batches]


@pytest.mark.parametrize("kind", ["own generator", "distributed", "sharded iterable"])
@pytest.mark.parametrize(("before", "workers"), [(2, 0), (0, 3), (3, 2)])
def test_another_number_of_workers_gives_the_same_samples(kind, before, workers):
    batches = iter(loader := make(kind, 0, num_workers=before))
    next(batches)
    state, expected = loader.state_dict(), indices(batches)
    resumed = make(kind, 1, num_workers=workers)
    resumed.load_state_dict(state)
    assert indices(resumed) == expected != []


@pytest.mark.parametrize("kind", ["distributed", "sharded iterable"])
@pytest.mark.parametrize("ends_pass", [False, True])
def test_persistent_workers_after_a_break(kind, ends_pass):
    first, second = (make(kind, seed, batch_size=1, **PERSISTENT) for seed in range(2))
    second.dataset.epoch = first.dataset.epoch = 0
    state = after(first, 1)
    if ends_pass:
        first.set_epoch(1)
        state = first.state_dict()
    second.load_state_dict(json.loads(json.dumps(state)))
    for loader in (first, second):
        loader.set_epoch(1)
        loader.dataset.epoch = 1
    assert ts.plain(list(second)) == ts.plain(list(first))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_a_state_of_its_own_seeks(workers, tmp_path):
    class Logged(Seeking):
        def sample(self, index):
            (tmp_path / str(index)).touch()
            return np.array([index])

    def made():
        return DataLoader(Logged(), 2, num_workers=workers)

    batches = iter(loader := made())
    seen = indices(itertools.islice(batches, 3))
    state, expected = loader.state_dict(), indices(batches)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    resumed = made()
    resumed.load_state_dict(state)
    assert indices(resumed) == expected
    assert {int(path.name) for path in tmp_path.iterdir()} == set(range(LENGTH)) - set(np.ravel(seen))


@pytest.mark.parametrize("arguments", [{}, PERSISTENT], ids=["no workers", "persistent"])
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream_has_whole_epochs_after_a_resume(arguments, shuffles):
    datasets = pytest.importorskip("datasets")

    def made():
        rows = datasets.Dataset.from_dict({"n": range(16)}).to_iterable_dataset(num_shards=4)
        rows = rows.shuffle(seed=0, buffer_size=3) if shuffles else rows
        return DataLoader(rows, 2, collate_fn=lambda rows: [row["n"] for row in rows], **arguments)

    epoch, loader = list(made()), made()
    for state, left in ((after(loader, 3), epoch[3:]), (after(loader, None), epoch)):
        resumed = made()
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)] == [left, epoch]


@pytest.mark.parametrize("arguments", [{}, PERSISTENT], ids=["no workers", "persistent"])
def test_a_stage_of_webdataset_that_counts_the_epochs(arguments):
    webdataset = pytest.importorskip("webdataset")

    def made():
        stages = lambda: iter(range(LENGTH)), webdataset.split_by_worker, webdataset.detshuffle(5, 5, seed=1)
        return DataLoader(webdataset.DataPipeline(*stages), 3, **arguments)

    assert_resumes(made, made, every=3)


def test_what_a_state_cannot_hold_is_named():
    loader = make("counter", 0, **PERSISTENT)
    resumed = make("counter", 1, **PERSISTENT)
    resumed.load_state_dict(after(loader, None))
    with pytest.warns(RuntimeWarning, match=r"`dataset\.calls` changes.*state_dict"):
        iter(resumed)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_repeat_itself_is_reported(workers):
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(10_000))

    loader = DataLoader(Unseeded(), 8, num_workers=workers)
    loader.load_state_dict(after(loader, 2))
    with pytest.warns(RuntimeWarning, match="other batches when it was read again"):
        next(iter(loader))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("kind", ["own generator", "shuffle", "lazy", "iterable", "late generator", "pipeline"])
def test_behind_prefetch(kind, inner):
    assert_resumes(lambda: prefetch(make(kind, 0), "cpu"), lambda: prefetch(make(kind, 1), "cpu"), 2, inner)


@pytest.mark.parametrize("inner", [False, True])
def test_a_loader_of_feedlines_behind_prefetch(inner):
    def made(seed):
        return prefetch(fl.Loader(fl.source(Noisy()).shuffle().batch(3), workers=0, seed=seed), "cpu")

    assert_resumes(lambda: made(0), lambda: made(1), 1, inner)


def test_any_other_loader_behind_prefetch():
    loader = prefetch(Counting(), "cpu")
    assert (list(itertools.islice(loader, 2)), loader.state_dict()) == ([0, 1], {"yielded": 2})
    loader.load_state_dict({"yielded": 10})
    assert list(loader) == [10, 11]
    assert not hasattr(prefetch([], "cpu"), "state_dict")


@pytest.mark.parametrize("kind", ["shuffle", "pipeline"])
def test_behind_the_pinning_thread(kind, pretend_accelerator, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    arguments = {"num_workers": 1, "pin_memory": True}
    assert_resumes(lambda: make(kind, 0, **arguments), lambda: make(kind, 1, **arguments), every=5)


def after(loader, steps):
    list(itertools.islice(loader, steps))
    return loader.state_dict()


def test_no_sample_is_read_for_a_batch_that_is_skipped():
    read = []
    state = after(DataLoader(range(9), 2), 3)
    loader = DataLoader(range(9), 2, collate_fn=read.extend)
    loader.load_state_dict(state)
    iter(loader)  # frameworks make iterators that they never use
    assert (len(list(loader)), read) == (2, [6, 7, 8])


def test_saving_changes_nothing_and_the_state_is_small():
    loader = make("shuffle", 0, dataset=range(100_000), num_workers=1)
    state, generator = after(loader, 3), torch.get_rng_state()
    assert len(json.dumps(loader.state_dict())) < 20_000
    assert loader.state_dict() == state
    assert torch.equal(torch.get_rng_state(), generator)


def test_with_workers_and_a_generator_of_its_own_the_global_one_is_left_alone():
    state = after(make("own generator", 0, num_workers=1), 1)
    loader = make("own generator", 1, num_workers=1)
    generator = torch.get_rng_state()
    loader.load_state_dict(state)
    assert len(list(loader)) == 3
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("kind", ["distributed", "pipeline"])
def test_setting_another_epoch_drops_the_rest_of_the_pass(kind):
    first, second = make(kind, 0, num_workers=1), make(kind, 1, num_workers=1)
    second.load_state_dict(after(first, 1))
    seen = []
    for loader in (first, second):
        torch.manual_seed(2)
        loader.set_epoch(1)
        assert loader.state_dict()["position"] == 0
        seen.append(ts.plain(list(loader)))
    assert seen[0] == seen[1]


def test_a_batch_that_raised_is_tried_again():
    loader = DataLoader(range(4), None, collate_fn=lambda index: 6 // (index - 2))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    mended = DataLoader(range(4), None)
    mended.load_state_dict(loader.state_dict())
    assert list(mended) == [2, 3]


def on_rank(monkeypatch, rank):
    monkeypatch.setattr(data.dataloader, "_get_distributed_settings", lambda: (2, rank))


def test_one_ranks_state_serves_all_that_were_seeded_alike(monkeypatch):
    def made(rank):
        on_rank(monkeypatch, rank)
        return make("shuffle", 0, shuffle=None, sampler=data.DistributedSampler(range(LENGTH), 2, rank))

    checkpoints, expected = train(made(0))[1], train(made(1))[0]
    for done, epoch, state in checkpoints[:-1]:
        loader = made(1)
        loader.load_state_dict(json.loads(state))
        assert train(loader, epoch)[0] == expected[done:]


@pytest.mark.parametrize("kind", ["weighted", "eager"])
def test_one_ranks_state_does_not_make_ranks_alike_that_were_not(monkeypatch, kind):
    on_rank(monkeypatch, 0)
    _, epoch, state = train(make(kind, 0))[1][7]
    orders = []
    for rank in (0, 1):
        on_rank(monkeypatch, rank)
        loader = make(kind, rank)
        loader.load_state_dict(json.loads(state))
        orders.append([[batch[:, 0].tolist() for batch in loader] for _ in range(epoch, EPOCHS)])
    assert [list(map(len, order)) for order in orders] == [[2, 4]] * 2
    assert all(one != other for one, other in zip(*orders))


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("shuffle", {"dataset": Noisy(13)}, "length was 12, and here it is 13"),
        ("shuffle", {"batch_size": 4}, "batch_size was 3, and here it is 4.*end of an epoch"),
        ("shuffle", {"shuffle": False}, "RandomSampler.*SequentialSampler"),
        ("shuffle", {"generator": seeded()}, "generator was 'none'"),
        ("shuffle", {"dataset": fl.source(Noisy())}, "dataset was 'map-style'"),
        ("distributed", {"sampler": data.DistributedSampler(range(LENGTH), 3, 1)}, "ranks was 2, and here it is 3"),
        ("pipeline", {"shuffle": False}, "different pipeline"),
        ("iterable", {"dataset": ts.Unsharded(2)}, "after batch 2, but the dataset now ends after 1"),
    ],
)
def test_a_state_of_another_loader_is_refused(kind, change, words):
    state, loader = after(make(kind, 0), 2), make(kind, 0, **change)
    with pytest.raises(fl.CheckpointError, match=words):
        list(loader.load_state_dict(state) or loader)


@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_pipeline_goes_on_with_another_batch_size(batch_size):
    def numbers(batches):
        return [number for batch in batches for number in batch[:, 0].tolist()]

    unbroken = numbers(make("pipeline", 0))
    state, loader = after(make("pipeline", 0), 2), make("pipeline", 1, batch_size=batch_size)
    loader.load_state_dict(state)
    rest = list(loader)
    assert sorted(unbroken) == list(range(LENGTH))
    assert (numbers(rest), len(rest[0])) == (unbroken[6:], batch_size)


def test_what_is_no_state_of_this_release_is_refused():
    loader = make("shuffle", 0)
    state = after(loader, 1)
    for words, wrong in {
        "format 3": {**state, "format": 3},
        "damaged": {**state, "generators": {"torch": "AAAA"}},
        "not a state of feedline.Loader": fl.Loader(fl.source([0])).state_dict(),
    }.items():
        with pytest.raises(fl.CheckpointError, match=words):
            loader.load_state_dict(wrong)


def test_the_batch_size_may_change_between_epochs():
    loader = make("shuffle", 0, batch_size=6)
    loader.load_state_dict(after(make("shuffle", 0), 5))
    assert len(list(loader)) == 2


def test_a_sampler_that_cannot_repeat_itself_is_reported():
    starts = itertools.count()
    loader = make("eager", 0, sampler=Calling(lambda _: np.roll(range(LENGTH), next(starts))))
    loader.load_state_dict(after(loader, 1))
    with pytest.warns(RuntimeWarning, match="doesn't repeat the order"):
        iter(loader)


class Demanding(Counting):
    def state_dict(self, consumed):
        return {"yielded": consumed}


class Refusing(Counting):
    def state_dict(self):
        raise RuntimeError("checkpointing requires indexed inputs")  # as lhotse's samplers do


@pytest.mark.parametrize("sampler", [Demanding, Refusing])
def test_a_sampler_whose_state_cannot_be_had_still_serves(sampler):
    loader = DataLoader(range(LENGTH), None, sampler=sampler())
    loader.load_state_dict(after(loader, 10))
    assert list(loader) == [10, 11]


def saved_by_release(name):
    """The files were written by release 0.3.0, and are never written again."""
    return json.loads(Path(__file__).with_name(name).read_text())


def test_a_pipelines_state_of_format_1_still_opens():
    saved, loader = saved_by_release("states_of_format_1.json")["pipeline"], make("pipeline", 1)
    loader.load_state_dict(saved["state"])
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == saved["next two passes"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_state_of_format_1_resumes_on_the_samples_that_it_had_left(workers):
    saved, loader = saved_by_release("states_of_format_1.json")["shuffle"], make("shuffle", 1, num_workers=workers)
    loader.load_state_dict(saved["state"])
    assert indices(loader) == indices(map(np.array, saved["next two passes"][0]))


@pytest.mark.parametrize("case", ts.STREAMS_OF_FORMAT_1)
def test_a_streams_state_of_format_1_resumes_on_the_samples_that_it_had_left(case):
    saved = saved_by_release("streams_of_format_1.json")[case]
    first, second = (DataLoader(**ts.STREAMS_OF_FORMAT_1[case]()) for _ in range(2))
    first.load_state_dict(saved["state"])
    batches = iter(first)
    assert next(batches).tolist() == saved["rest"][0]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in second] == saved["rest"][1:]
    assert set(torch.cat(list(second)).tolist()) == set(range(12))


def test_a_sharded_pipeline_takes_the_seed_that_it_is_given():
    def part(rank, **arguments):
        torch.manual_seed(rank)
        return list(DataLoader(fl.source(range(20)).shuffle().shard(rank, 2, tail="drop"), **arguments))

    one, other = (part(rank, generator=seeded()) for rank in (0, 1))
    assert sorted(one + other) == list(range(20)) != sorted(one) + sorted(other)
    with pytest.raises(fl.FeedlineError, match=r"same seed on every rank.*generator="):
        part(0)


def test_a_pipeline_resumes_on_another_number_of_ranks():
    def made(rank, world):
        return DataLoader(fl.source(range(24)).shuffle().shard(rank, world, tail="drop"), 2, generator=seeded())

    before = [made(rank, 2) for rank in range(2)]
    seen = [batch for loader in before for batch in itertools.islice(loader, 3)]
    for loader in (made(rank, 3) for rank in range(3)):
        loader.load_state_dict(before[0].state_dict())
        seen += loader
    assert sorted(torch.cat(seen).tolist()) == list(range(24))


class Lapping(data.IterableDataset):
    """It draws, so a resume makes its latest batch again. Its state goes back to the start when it ends."""

    def __init__(self, length):
        self.length, self.given, self.laps = length, 0, 0

    def __iter__(self):
        while self.given < self.length:
            self.given += 1
            yield 100 * self.laps + self.given + random.random()
        self.given, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"given": self.given, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("length", [2, 5, 6, 8])
def test_a_resume_after_a_streams_short_last_batch_loses_nothing_of_the_next_epochs(length):
    def make(kind):
        generator = torch.Generator().manual_seed(0)
        return kind(Lapping(length), 3, num_workers=1, persistent_workers=True, generator=generator)

    stock, loader, found = make(data.DataLoader), make(DataLoader), []
    wanted = [batch.tolist() for _ in range(3) for batch in stock]
    for _ in range(3):
        batches = iter(loader)
        while (batch := next(batches, None)) is not None:
            found.append(batch.tolist())
            if len(found) >= len(wanted) // 3:
                loader.load_state_dict(loader.state_dict())
                batches = iter(loader)
    loader.close()
    assert found == wanted


def with_a_draw(samples):
    return samples, random.random()


@pytest.mark.parametrize("dataset", [Lapping(5), range(5)], ids=["stream", "map-style"])
def test_a_state_from_just_after_iter_holds_the_draws_of_persistent_workers(dataset):
    def make(kind):
        return kind(dataset, 3, generator=torch.Generator().manual_seed(0), collate_fn=with_a_draw, **PERSISTENT)

    stock = make(data.DataLoader)
    epochs = [list(stock) for _ in range(3)]
    with make(DataLoader) as loader, make(DataLoader) as resumed:
        list(loader)
        iter(loader)
        resumed.load_state_dict(loader.state_dict())
        assert [list(resumed), list(resumed)] == epochs[1:]


class Reshuffling(data.IterableDataset):
    """Counts its epochs by itself, as MONAI's `ShuffleBuffer` does."""

    def __init__(self):
        self.laps = 0

    def __iter__(self):
        self.laps += 1
        yield from np.random.default_rng(self.laps).permutation(LENGTH)


@pytest.mark.parametrize(("dataset", "batches", "name"), [(Counter, 2, "calls"), (Reshuffling, None, "laps")])
def test_without_workers_a_resume_names_the_attribute_that_it_cannot_restore(dataset, batches, name):
    loader = DataLoader(dataset(), batch_size=3)
    list(itertools.islice(loader, batches))
    state = json.loads(json.dumps(loader.state_dict()))
    for _ in range(2):  # a state of the resumed loader lacks it too
        resumed = DataLoader(dataset(), batch_size=3)
        with pytest.warns(RuntimeWarning, match=f"`dataset.{name}` changes"):
            resumed.load_state_dict(state)
        state = resumed.state_dict()


def test_what_the_script_sets_between_passes_is_not_taken_for_lost():
    loader = DataLoader(Noisy(), batch_size=3)
    for loader.dataset.size in (32, 64):
        list(loader)
    resumed = DataLoader(Noisy(), batch_size=3)
    resumed.load_state_dict(loader.state_dict())  # a warning would be an error
    assert len(list(resumed)) == 4
