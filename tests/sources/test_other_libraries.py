"""Datasets that other libraries hold, through `fl.source` and `fl.arrays`."""

import importlib.util
import sys

import numpy as np
import pytest
from record_files import read
from support import fingerprint

import feedline as fl


def test_a_hugging_face_dataset(run_script, tmp_path):
    if not importlib.util.find_spec("datasets"):
        pytest.skip("datasets is not installed")
    script = """
        import datasets
        import feedline as fl

        in_memory = datasets.Dataset.from_dict({"id": range(50), "text": [f"t{i}" for i in range(50)]})
        in_memory.save_to_disk("saved")
        on_disk = datasets.load_from_disk("saved").select(range(49, -1, -1), keep_in_memory=True)
        shouting = on_disk.with_transform(lambda rows: {**rows, "text": [text.upper() for text in rows["text"]]})
        parts = [in_memory, on_disk.with_format("numpy"), shouting]
        with fl.Loader(fl.concat(fl.source(part).shuffle().batch(25) for part in parts), workers=1) as loader:
            rows = [row for batch in loader for row in zip(batch["id"].tolist(), batch["text"])]
        for start, letter in (0, "t"), (50, "t"), (100, "T"):
            part = rows[start : start + 50]
            print(part != sorted(part) == [(i, f"{letter}{i}") for i in range(50)])
    """
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    assert run_script(script, env=offline).stdout.split() == ["True"] * 3


def test_an_h5py_dataset(tmp_path):
    h5py = pytest.importorskip("h5py")
    images, labels = np.random.default_rng(0).integers(256, size=(60, 4, 4), dtype=np.uint8), np.arange(60)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(8, 4, 4), compression="gzip")
        file["labels"] = labels

    def pipeline(images, labels):
        # A batch that spans two laps asks for some rows twice, which h5py itself refuses.
        return fl.concat(
            [fl.arrays(images, labels).shuffle().repeat(2).batch(50), fl.source(images).shuffle().batch(16)]
        )

    with h5py.File(tmp_path / "data.h5") as file:
        batches = read(pipeline(file["images"], file["labels"]), workers=2)
    assert fingerprint(batches) == fingerprint(read(pipeline(images, labels)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's data")
def test_a_memmap_larger_than_the_memory_allowed(run_script, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.int64, (1 << 20, 1024))  # 8 GB, nearly all holes
    rows[::4096, 0] = np.arange(0, len(rows), 4096)
    rows.flush()
    script = """
        import resource, psutil
        import numpy as np
        import feedline as fl

        cap = psutil.Process().memory_info().data + (1 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))  # which also bounds shared memory
        rows = np.load("large.npy", mmap_mode="r")
        marked = list(range(0, len(rows), 4096))
        for pipeline, workers in [
            (fl.source(rows, order=lambda epoch, rng: rng.permutation(marked)), 2),
            (fl.arrays(rows[::4096]).shuffle(), 2),
            (fl.arrays(rows[::4096]).shuffle(), "auto"),
            (fl.concat(fl.arrays(rows).skip(row).take(1) for row in marked), 2),
        ]:
            with fl.Loader(pipeline.batch(32), workers=workers) as loader:
                print(sorted(np.concatenate([batch[:, 0] for batch in loader])) == marked)
    """
    assert run_script(script).stdout.split() == ["True"] * 4
