"""With `install()` or `feedline run`, a program that names only torch's loader gives what it gave, on our workers."""

import functools
import importlib.util
import json
import os
import pickle
import signal
import socket
import sys

import numpy as np
import pytest
import torch
import torch_support as ts
from torch.utils import data
from torch.utils.data import DataLoader as ImportedEarlier

import feedline as fl
import feedline.torch

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:.*fork", "ignore:feedline")
]


@pytest.fixture
def install():
    yield feedline.torch.install
    feedline.torch.uninstall()


@pytest.fixture
def same_with_a_kill(install, tmp_path):
    """Runs `program(fuse)` on torch's workers, and then on ours, where the first call of `fuse` kills its worker."""

    def fuse():
        if data.get_worker_info() is not None and not (tmp_path / "blown").exists():
            (tmp_path / "blown").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def compare(program):
        torch.manual_seed(0)
        expected = program(tuple)
        install()
        torch.manual_seed(0)
        assert program(fuse) == expected
        assert (tmp_path / "blown").exists()

    return compare


class Fused(ts.Random):
    def __init__(self, length, fuse):
        super().__init__(length)
        self.fuse = fuse

    def __getitem__(self, index):
        if index == self.length // 2:
            self.fuse()
        return super().__getitem__(index)


def test_earlier_names_and_subclasses(same_with_a_kill):
    class Endless(ImportedEarlier):
        """As timm's and Ultralytics' loaders keep one iterator."""

        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.iterator = super().__iter__()

        def __iter__(self):
            yield from self.iterator
            self.iterator = self._get_iterator()

    def program(fuse):
        loaders = [kind(Fused(9, fuse), 2, True, num_workers=2) for kind in (Endless, ImportedEarlier)]
        return [ts.plain(list(loader)) for loader in loaders * 2]

    same_with_a_kill(program)


def test_its_options_and_what_it_leaves_alone(install, tmp_path, capsys):
    made_earlier = data.DataLoader([1, 0, 2], None, collate_fn=functools.partial(divmod, 2))
    install(max_errors=1, progress=True, trace=tmp_path / "trace.json")
    loader = data.DataLoader(ts.Indexed(3), 3, False, None, None, "auto", persistent_workers=True)
    assert (loader.num_workers, [batch.tolist() for batch in loader]) == (len(os.sched_getaffinity(0)), [[0, 1, 2]])
    assert list(data.DataLoader({0: 5, 2: 6}, None, sampler=range(3), num_workers=1)) == [5, 6]
    assert "1/1" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace-2.json", "trace.json"]
    assert not hasattr(loader, "state_dict")
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 1
    with pytest.raises(ZeroDivisionError) as caught:
        list(made_earlier)
    assert "collate_fn, on sample 1" in caught.value.__notes__[0]
    feedline.torch.uninstall()
    assert type(iter(made_earlier)).__module__.startswith("torch.")


@pytest.mark.parametrize("persistent", [False, True])
def test_monai(same_with_a_kill, persistent):
    monai = pytest.importorskip("monai")

    def program(fuse):
        def maybe_die(sample):
            return (sample["index"] == 5 and fuse()) or sample

        keys, transforms = ["image", "mask"], monai.transforms
        steps = [
            transforms.RandFlipd(keys, 0.5),
            transforms.RandSpatialCropd(keys, 4),
            transforms.RandGaussianNoised("image", 1),
        ]
        compose = transforms.Compose([maybe_die, *steps]).set_random_state(seed=0)
        rows = [dict.fromkeys(keys, np.arange(64.0).reshape(1, 8, 8)) | {"index": index} for index in range(8)]
        loader = monai.data.DataLoader(
            monai.data.Dataset(rows, compose), 2, batch_size=2, persistent_workers=persistent
        )
        return [ts.plain(list(loader)) for _ in range(2)]

    same_with_a_kill(program)


def test_workers_that_are_threads_stay_threads(install):
    monai = pytest.importorskip("monai")
    install()
    seen = []
    loader = monai.data.ThreadDataLoader(range(3), use_thread_workers=True, num_workers=1, collate_fn=seen.extend)
    list(loader)
    assert seen == [0, 1, 2]


def test_pytorch_geometric(same_with_a_kill):
    geometric = pytest.importorskip("torch_geometric")

    class Graphs(geometric.data.Dataset):
        def __init__(self, fuse):
            super().__init__(transform=geometric.transforms.RandomJitter(0.1))
            self.fuse = fuse

        def len(self):
            return 8

        def get(self, index):
            if index == 3:
                self.fuse()
            return geometric.data.Data(pos=torch.ones(index + 2, 2), edge_index=torch.tensor([[0], [index + 1]]))

    def program(fuse):
        loader = geometric.loader.DataLoader(Graphs(fuse), 3, shuffle=True, num_workers=2)
        return [(type(batch), ts.plain(batch.to_dict()), ts.plain(batch[1].pos)) for batch in loader]

    same_with_a_kill(program)


def test_accelerate(same_with_a_kill):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)

    def program(fuse):
        loader = accelerator.prepare(data.DataLoader(Fused(12, fuse), 2, shuffle=True, num_workers=2))
        return ts.plain([list(loader), list(accelerator.skip_first_batches(loader, 2))])

    same_with_a_kill(program)
    assert len(list(accelerator.prepare(feedline.torch.DataLoader(fl.source(range(6)), 2)))) == 3


def test_the_trainer_with_a_resume(same_with_a_kill, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(os, "environ", os.environ.copy())

    class Model(torch.nn.Linear):
        def forward(self, rows, labels):
            return {"loss": (super().forward(rows)[:, 0] - labels).square().mean()}

    def collate(samples):
        rows = torch.tensor(samples, dtype=torch.float32)
        return {"rows": rows[:, 1:], "labels": rows[:, 0] / 16}

    def program(fuse):
        def weights(start, fuse):
            transformers.set_seed(0)
            arguments = transformers.TrainingArguments(
                tmp_path / "out", num_train_epochs=2, per_device_train_batch_size=4, learning_rate=0.1, save_steps=5,
                dataloader_num_workers=2, use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False,
            )  # fmt: skip
            transformers.Trainer(model := Model(3, 1), arguments, collate, Fused(16, fuse)).train(start)
            return model.weight.tolist()

        return weights(None, tuple), weights(str(tmp_path / "out" / "checkpoint-5"), fuse)

    same_with_a_kill(program)


DATASET = """
    import json, os, random, sys
    assert "numpy" not in sys.modules  # so that a script can still set its variables
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([index, random.random(), torch.rand(())])

    def tell(rank, value):
        kind = type(iter(DataLoader([]))).__module__.partition(".")[0]
        os.write(1, f"rank {rank} {json.dumps([kind, value])}\\n".encode())
"""

TORCHRUN = """
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    loader = DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy()), num_workers=2)
    tell(torch.distributed.get_rank(), [sys.argv[1:], torch.cat(list(loader)).tolist()])
    torch.distributed.destroy_process_group()
"""

LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class Data(lightning.LightningDataModule):
        def collate(self, samples):
            return torch.stack(samples)

        def train_dataloader(self):
            return DataLoader(Noisy(), 2, shuffle=True, num_workers=2, collate_fn=self.collate)

    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, barebones=True)
    trainer.fit(model := Model(), Data())
    tell(trainer.global_rank, model.layer.weight.tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the name of the loopback interface is Linux's")
@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_run_reaches_the_ranks_that_a_launcher_starts(run_script, launcher):
    if launcher == "lightning" and not importlib.util.find_spec("lightning"):
        pytest.skip("lightning is not installed")

    def ranks(*prefix):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if launcher == "torchrun":
            place = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
            how = [*prefix, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, "script.py", "--progress"]
            job = run_script(DATASET + TORCHRUN, how=how, env=env)
        else:
            job = run_script(DATASET + LIGHTNING, how=[*prefix, "script.py"], env=env)
        return zip(*(json.loads(job.wait_for(f"rank {rank}")) for rank in range(2)))

    (kinds, ours), (stock_kinds, theirs) = ranks("-m", "feedline", "run"), ranks()
    assert (kinds, stock_kinds) == (("feedline",) * 2, ("torch",) * 2)
    assert ours == theirs


def test_run_is_python_with_its_arguments_exit_code_and_sitecustomize(run_script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    search = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    source = """
        import sys, sitecustomize
        from feedline.torch.worker import WorkerSetup  # here feedline is what first imports torch
        from torch.utils.data import DataLoader

        print(__name__, sys.argv, sitecustomize.MARK, list(DataLoader({1: 7}, None, sampler=range(2))))
        sys.exit(3)
    """
    how = ["-m", "feedline", "run", "--max-errors", "1", "script.py", "--help", "--", "x"]
    script = run_script(source, how=how, env={"PYTHONPATH": search}, code=3)
    assert script.stdout.strip() == "__main__ ['script.py', '--help', '--', 'x'] theirs [7]"
    assert "no file or command 'absent.py'" in run_script("", how=[*how[:3], "absent.py"], code=2).stderr
