"""For the same seed and arguments, the same batches as torch's own loader."""

import collections
import functools
import inspect
import itertools
import random

import numpy as np
import pytest
import torch
import torch_support as ts
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

from feedline.torch import DataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:feedline. two workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork", "ignore:Length of Iterable"),
]


def forms_of(leaves):
    containers = st.sampled_from(sorted(ts.CONTAINERS))
    return st.recursive(
        st.sampled_from(leaves),
        lambda parts: st.tuples(containers, st.lists(parts, min_size=1, max_size=3)),
        max_leaves=4,
    )


# In its workers, torch fails on arrays of two dtypes.
forms = forms_of([leaf for leaf in ts.LEAVES if "two dtypes" not in leaf])


def examples(count):
    """No shrinking: an example starts processes."""
    return settings(max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate])


class Lazy(data.Sampler):
    """Draws each key from the global generator, which the training loop draws from too."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


class Eager(Lazy):
    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "own generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True, 70, torch.default_generator)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), num_replicas=2, rank=1)},
    "lazy": lambda n: {"sampler": Lazy(n)},
    "eager": lambda n: {"sampler": Eager(n)},
    "tensor keys": lambda n: {"sampler": torch.randperm(n)},
    "batch sampler": lambda n: {"batch_sampler": data.BatchSampler(Lazy(n), 3, False)},
    "list of batches": lambda n: {"batch_sampler": [[n - 1], list(range(n)), (0, 0)]},
}


@st.composite
def options(draw, workers):
    size = draw(st.sampled_from([3, 2, 1, 5, None]))
    chosen = {
        "batch_size": size,
        "drop_last": size is not None and draw(st.booleans()),
        "collate_fn": draw(st.sampled_from([None, None, ts.describe, ts.wrap_default if size else None])),
        "num_workers": draw(workers),
    }
    if chosen["num_workers"]:
        chosen["persistent_workers"] = draw(st.booleans())
        chosen["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
    return chosen


def training_run(kind, dataset, arguments, first_steps):
    """What a script sees in two epochs, the first of them perhaps cut short, if it draws at each step."""
    torch.manual_seed(1)
    loader = kind(dataset, **arguments())
    seen = [len(loader)]
    for epoch, steps in enumerate([first_steps, None]):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        seen.append([(ts.plain(batch), torch.rand(()).item()) for batch in itertools.islice(loader, steps)])
    return seen


def assert_same(dataset, arguments, first_steps=None):
    ours, theirs = (training_run(kind, dataset, arguments, first_steps) for kind in (DataLoader, data.DataLoader))
    assert ours == theirs


@pytest.mark.parametrize("leaf", ts.LEAVES)
def test_each_leaf_collates_as_in_torch(leaf):
    dataset = ts.Indexed(5, ("dict", [leaf, ("tuple", [leaf, "int"])]))
    expected = ts.plain(list(data.DataLoader(dataset, batch_size=3)))
    assert ts.plain(list(DataLoader(dataset, batch_size=3, num_workers=1))) == expected


@examples(150)
@given(forms_of(list(ts.LEAVES)), options(st.just(0)))
def test_structures_collate_as_in_torch(form, chosen):
    assert_same(ts.Indexed(7, form), lambda: chosen)


@pytest.mark.parametrize("order", ORDERS)
@examples(6)
@given(
    kind=st.sampled_from([ts.Indexed, ts.Batched, ts.Filtering]),
    length=st.sampled_from([13, 1, 40]),
    form=forms,
    chosen=options(st.sampled_from([2, 0, 1, 3])),
    init=st.sampled_from([ts.set_mark, None]),
    in_subset=st.booleans(),
    first_steps=st.sampled_from([None, 1, 4]),
)
def test_map_style_datasets(order, kind, length, form, chosen, init, in_subset, first_steps):
    dataset = kind(length, form, tells=True)

    def arguments():
        merged = {**chosen, **ORDERS[order](length), "worker_init_fn": init}
        return {**merged, "batch_size": 1, "drop_last": False} if "batch_sampler" in merged else merged

    assert_same(data.Subset(dataset, range(length)[::-1]) if in_subset else dataset, arguments, first_steps)


@pytest.mark.parametrize("sharding", ["Strided", "Lopsided", "shard_by_info", "shard_by_argument"])
@examples(8)
@given(st.sampled_from([11, 0, 1, 20]), forms, options(st.sampled_from([2, 3, 0, 1])), st.sampled_from([None, 2]))
def test_iterable_datasets_that_shard_themselves(sharding, length, form, chosen, first_steps):
    inits = {
        "shard_by_info": ts.shard_by_info,
        "shard_by_argument": functools.partial(ts.shard_by_argument, chosen["num_workers"]),
    }
    dataset = (ts.Unsharded if sharding in inits else getattr(ts, sharding))(length, form)
    assert_same(dataset, lambda: {**chosen, "worker_init_fn": inits.get(sharding)}, first_steps)


def test_an_iterable_dataset_draws_what_it_would_in_torch():
    assert_same(ts.Drawing(9), lambda: {"batch_size": 2, "num_workers": 2})


@pytest.mark.parametrize("tells_from", [0, 300])
def test_a_long_pass_tells_the_worker_that_torch_would(tells_from):
    late = data.ConcatDataset([ts.Indexed(tells_from), ts.Indexed(200, tells=True)])
    assert_same(late, lambda: {"num_workers": 2, "collate_fn": ts.describe})


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_datapipe_is_shuffled_and_sharded(workers):
    pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
    assert_same(pipe, lambda: {"batch_size": 3, "shuffle": True, **workers})


@pytest.mark.parametrize("workers", [0, 2])
def test_tensor_datasets_and_their_splits(workers):
    whole = data.TensorDataset(torch.arange(60.0).reshape(3, 20).T, torch.arange(20), torch.ones(20, 2).bfloat16())
    for dataset in (whole, data.random_split(whole, [15, 5])[0], whole + whole, data.Subset(whole, torch.arange(14))):
        assert_same(dataset, lambda: {"batch_size": 4, "shuffle": True, "num_workers": workers})


@pytest.mark.parametrize("workers", [0, 2])
def test_passes_that_overlap(workers):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(ts.Indexed(9), batch_size=2, shuffle=True, num_workers=workers)
        return ts.plain([(one, other, next(iter(loader))) for one, other in zip(loader, loader)])

    assert run(DataLoader) == run(data.DataLoader)


def test_getitems_may_make_the_whole_batch():
    class Whole(ts.Indexed):
        def __getitems__(self, indices):
            return {"indices": torch.tensor(indices)}

    assert_same(Whole(7), lambda: {"batch_size": 3, "collate_fn": ts.describe, "num_workers": 2})


def test_types_added_to_the_default_collation(monkeypatch):
    def add_up(batch, collate_fn_map):
        return sum(batch)

    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, complex, add_up)
    assert_same([(index, index * 1j) for index in range(5)], lambda: {"batch_size": 2, "num_workers": 2})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, ts.wrap_default, ts.channels_last])
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_batches_have_torchs_memory_format(convert, collate_fn, workers):
    images = [convert(np.arange(60.0).reshape(4, 5, 3).transpose(2, 0, 1) + index) for index in range(4)]

    def layout(kind):
        [batch] = kind(images, 4, collate_fn=collate_fn, num_workers=workers)
        return batch[0].tolist(), batch[0].stride()

    assert layout(DataLoader) == layout(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_of_different_containers_collate(workers):
    samples = [{"pair": (1, 2.5)}, {"pair": [3, 4], "extra": None}, collections.OrderedDict(pair=ts.Pair(True, 6))]
    assert_same(samples, lambda: {"batch_size": 3, "num_workers": workers})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_that_catches_errors_sees_what_it_would_in_torch(stream, workers):
    def collate(samples):
        return [1 / (index % 5) + random.random() for index in samples]

    def run(kind):
        torch.manual_seed(0), random.seed(0)
        batches, seen = (
            iter(kind(ts.Unsharded(14) if stream else range(14), 2, collate_fn=collate, num_workers=workers)),
            [],
        )
        while True:
            try:
                seen.append(next(batches))
            except ZeroDivisionError:
                seen.append("error")
            except StopIteration:
                return seen

    assert run(DataLoader) == run(data.DataLoader)
    assert run(DataLoader).count("error") >= 3


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_that_is_its_own_dataset(workers):
    class Counter(ts.Unsharded):
        def __iter__(self):
            self.left = 5
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return self.left

    assert_same(Counter(5), lambda: {"batch_size": 2, "num_workers": workers})


@pytest.mark.parametrize("stream", [False, True])
def test_quick_batches_share_messages_and_persistent_workers_are_rewound(stream):
    dataset = ts.Drawing(6000) if stream else ts.Random(6000)

    def run(kind):
        torch.manual_seed(0)
        loader = kind(dataset, num_workers=2, persistent_workers=True, collate_fn=ts.as_text)
        return [list(itertools.islice(loader, steps)) for steps in (1501, 500, 3)]

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("form", ["bare", "dict", "odd one", "refilled"])
def test_large_samples(form, convert):
    class Large(ts.Indexed):
        refilled = np.zeros(10_000)

        def __getitem__(self, index):
            self.refilled[:] = index
            leaf = convert(np.full((2, 10_000), index, np.float32 if (form, index) == ("odd one", 3) else float).T)
            return {"bare": leaf, "dict": {"a": leaf, "b": index}, "odd one": [leaf]}.get(form, convert(self.refilled))

    assert_same(Large(7), lambda: {"batch_size": 3, "num_workers": 2})


def test_workers_see_the_dataset_as_it_was_before_the_sampler_gave_a_key():
    def run(kind):
        rows = list(range(6))

        class Rotating(Lazy):
            def __iter__(self):
                rows.append(rows.pop(0))
                yield from range(self.length)

        loader = kind(rows, 3, sampler=Rotating(6), num_workers=2)
        return ts.plain([list(loader), list(loader)])

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("indices", [torch.arange(6), np.arange(6, dtype=np.uint8), [5, -1, 0, 3]], ids=str)
def test_a_subset_of_tensors_with_any_kind_of_indices(indices):
    whole = data.TensorDataset(torch.arange(216).reshape(6, 6, 6))
    assert_same(data.Subset(whole, indices), lambda: {"batch_size": 2})


def test_a_batch_sampler_may_give_slices_or_iterators():
    class Sliced(ts.Indexed):
        def __getitems__(self, keys):
            return list(range(9)[keys] if isinstance(keys, slice) else keys)

    assert_same(Sliced(9), lambda: {"batch_sampler": [slice(0, 4), slice(4, 9)], "num_workers": 1})
    assert [batch.tolist() for batch in DataLoader(Sliced(9), batch_sampler=[iter([1, 2])])] == [[1, 2]]


def test_without_workers_a_batch_can_be_resized():
    for part in next(iter(DataLoader([(np.zeros(2), np.zeros(9000), 1)] * 2, 2))):
        assert part.resize_(40_000).numel() == 40_000


def test_the_signature_is_that_of_torch():
    def outline(kind):
        return [(each.name, each.kind, each.default) for each in inspect.signature(kind.__init__).parameters.values()]

    theirs = outline(data.DataLoader)
    assert outline(DataLoader)[: len(theirs)] == theirs
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(range(3), shuffle=True, sampler=[0])
