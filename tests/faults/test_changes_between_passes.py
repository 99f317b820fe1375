"""Promise 5: a pass sees the user's objects as they are when it begins."""

import os

import numpy as np
import pytest
from support import one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left")


class Curriculum:
    offset = 0

    def __init__(self):
        self.size, self.scale = 3, 1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index * self.scale + self.offset


@pytest.mark.parametrize("workers", [0, fl.Threads(2), 2], ids=["inline", "threads", "processes"])
def test_attributes_and_the_length_of_the_dataset(workers, monkeypatch):
    dataset = Curriculum()
    with fl.Loader(fl.source(dataset), workers=workers) as loader:
        assert list(loader) == [0, 1, 2]
        iterator = iter(loader)
        dataset.size, dataset.scale = 4, 10
        assert (len(loader), list(iterator)) == (4, [0, 10, 20, 30])
        monkeypatch.setattr(Curriculum, "offset", 5)
        assert list(loader) == [5, 15, 25, 35]
        dataset.size = 0
        assert list(loader) == []


@pytest.mark.parametrize("width", [1, 3000], ids=["small", "large"])
@pytest.mark.parametrize("build", [fl.arrays, lambda data: fl.source(data).map(lambda x: x)], ids=["arrays", "source"])
def test_an_array_changed_in_place(build, width):
    data = np.arange(41.0 * width).reshape(41, width)
    with fl.Loader(build(data).batch(8)) as loader:
        for change in (len, np.random.default_rng(0).shuffle, lambda data: data.put(-1, -1), lambda data: data.fill(0)):
            change(data)
            assert np.array_equal(np.concatenate(list(loader)), data)


@pytest.mark.parametrize("item", [str, lambda x: (str(x), x), lambda x: {"id": [x]}], ids=["str", "tuple", "dict"])
def test_a_long_list_changed_in_place(item):
    data = [item(x) for x in range(25_000)]
    with fl.Loader(fl.source(data).skip(24_998).map(lambda x: x), workers=1) as loader:
        for change in (len, list.reverse, lambda data: data.append(item(-1))):
            change(data)
            assert list(loader) == data[24_998:]
        if isinstance(data[-1], dict):
            data[-1]["id"].append(7)
            assert list(loader) == data[24_998:]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2]])
def test_threads_see_each_change_to_arrays_of_one_shape_and_none_in_mid_pass(view):
    x, y = (np.zeros((600, 2000), np.float32)[view] for _ in range(2))  # each is hashed in several pieces
    with fl.Loader(fl.arrays(x, y).batch(100), prefetch_bytes=1) as loader:
        for array, row, value in [(x, 0, 0), (x, 0, 0), (y, -1, 1), (x, 300, 2), (y, -1, 0), (y, -1, 0)]:
            array[row, -1] = value
            expected, batches = (x.copy(), y.copy()), iter(loader)
            first = next(batches)
            x[-1] += 1
            found = [np.concatenate(column) for column in zip(first, *batches)]
            x[-1] -= 1
            np.testing.assert_array_equal(found, expected)


def test_changes_during_a_pass_wait_for_the_next_even_if_a_worker_is_replaced(tmp_path):
    data, settings, marker = np.zeros((60, 3000)), {"offset": 0}, tmp_path / "died"

    def load(index):
        if index == 40 and not marker.exists():
            marker.touch()
            os._exit(1)
        return data[index, -1] + settings["offset"]

    with fl.Loader(fl.source(range(60)).map(load).batch(2), workers=2, prefetch_bytes=1) as loader:
        with pytest.warns(RuntimeWarning):
            for batch in loader:
                assert batch.tolist() == [0, 0]
                data[:], settings["offset"] = 1, 10
        assert np.concatenate(list(loader)).tolist() == [11] * 60


def test_what_a_worker_writes_reaches_neither_the_user_nor_the_next_pass():
    def brighten(row):
        row += 1
        return row[-1]

    data = np.zeros((40, 3000))
    with fl.Loader(fl.source(data).map(brighten), workers=2) as loader:
        assert list(loader) == list(loader) == list(loader) == [1] * 40
    assert not data.any()


def test_an_abandoned_pass_leaks_nothing_into_the_next():
    data = np.zeros((200, 3000))
    with fl.Loader(fl.source(data).map(lambda row: row + 0).batch(4), workers=2) as loader:
        for epoch in range(20):
            data[:] = epoch
            for _, batch in zip(range(1 + epoch % 3), loader):
                assert (batch == epoch).all()


def test_the_environment_and_the_working_folder(tmp_path, monkeypatch):
    pipeline = fl.source([0]).map(lambda _: (os.environ.get("DATA_SPLIT"), os.listdir()))
    with fl.Loader(pipeline, workers=1) as loader:
        for split in ("train", "test"):
            (tmp_path / split / f"{split}.csv").mkdir(parents=True)
            monkeypatch.chdir(tmp_path / split)
            monkeypatch.setenv("DATA_SPLIT", split)
            assert list(loader) == [(split, [f"{split}.csv"])]
        monkeypatch.delenv("DATA_SPLIT")
        assert list(loader) == one_pass(pipeline, workers=1) == [(None, ["test.csv"])]


def test_globals_functions_and_classes_of_the_script(run_script):
    script = run_script("""
        import functools, feedline as fl
        SCALE = 1
        class Base:
            offset = 0
        class Dataset(Base):
            def __len__(self): return 2
            def __getitem__(self, index): return helper(index) * SCALE + self.offset
        def helper(x): return x

        loader = fl.Loader(fl.source(Dataset()), workers=2)
        print(list(loader))
        SCALE = 10
        print(list(loader))
        def helper(x): return -x
        print(list(loader))
        Dataset.offset = 5
        print(list(loader))
        del Dataset.offset
        print(list(loader))
    """)
    assert script.stdout.splitlines() == ["[0, 1]", "[0, 10]", "[0, -10]", "[5, -5]", "[0, -10]"]


SETTINGS = """
import argparse, dataclasses
SIZE, OPTIONS, ARGS = 1, {"crop": {"size": 1}}, argparse.Namespace(size=1)
MIXED = {"size": 1, "resize": round}

@dataclasses.dataclass
class Data:
    size: int = 1
class Node:
    size = 1
    def __init__(self, **values): vars(self).update(values)

DATA, NODE, TREE, DEFAULTS = Data(), Node(size=1), Node(data=Node(size=1)), {"size": 1}
def with_default(options=DEFAULTS): return options["size"]
"""
READER = """
import settings
from settings import OPTIONS
def read(expression): return eval(expression)
def read_lazily(_):
    import late
    return late.SIZE
"""
PLACES = {
    "global": ("settings.SIZE", None),
    "dict imported by name": ("OPTIONS['crop']['size']", None),
    "namespace": ("settings.ARGS.size", None),
    "dataclass": ("settings.DATA.size", None),
    "class attribute": ("settings.Node.size", None),
    "object": ("settings.NODE.size", None),
    "new global": ("settings.ADDED", None),
    "module imported in the function": ("late.SIZE", "read_lazily(0)"),
    "nested object": ("settings.TREE.data.size", None),
    "dict that also holds a function": ("settings.MIXED['size']", None),
    "dict that is a default argument": ("settings.DEFAULTS['size']", "settings.with_default()"),
}


def test_plain_settings_in_the_users_own_modules(run_script, tmp_path):
    for name, source in {"settings": SETTINGS, "reader": READER, "late": "SIZE = 1"}.items():
        (tmp_path / f"{name}.py").write_text(source)
    script = run_script(f"""
        import feedline as fl, late, reader, settings
        from settings import OPTIONS
        places = {PLACES!r}
        loader = fl.Loader(fl.source([read or place for place, read in places.values()]).map(reader.read), workers=1)
        for value in (2, 3):
            for place, _ in places.values():
                exec(f"{{place}} = value")
            print("stale:", [name for name, seen in zip(places, loader, strict=True) if seen != value])
    """)
    assert script.stdout.splitlines() == ["stale: []"] * 2


def test_a_module_that_was_edited_and_reloaded(run_script, tmp_path):
    (tmp_path / "transforms.py").write_text("def scale(x): return x")
    source = """
        import importlib, pathlib, feedline as fl, transforms
        loader = fl.Loader(fl.source([1, 2]).map(lambda x: transforms.scale(x)), workers=1)
        print(list(loader))
        pathlib.Path("transforms.py").write_text("def scale(x): return x * 100")
        importlib.reload(transforms)
        print(list(loader))
    """
    assert run_script(source).stdout == "[1, 2]\n[100, 200]\n"
