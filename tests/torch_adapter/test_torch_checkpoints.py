"""Training that is resumed from a framework's own checkpoint ends with the weights of the unbroken run."""

import os

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
import feedline.torch
from feedline.torch import DataLoader

lightning = pytest.importorskip("lightning")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error:feedline")

ROWS = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)


class Jittered(data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + np.float32(np.random.rand())


class Unsized(data.IterableDataset):
    def __iter__(self):
        return map(Jittered().__getitem__, np.random.permutation(len(ROWS)))


def own():
    return {"generator": torch.Generator().manual_seed(5)}


LOADERS = {
    "shuffle": lambda: DataLoader(Jittered(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Jittered(), 4, shuffle=True, **own()),
    "distributed": lambda: DataLoader(
        list(ROWS), 2, sampler=data.DistributedSampler(ROWS, 2, 1), num_workers=1, persistent_workers=True, **own()
    ),
    "pipeline": lambda: DataLoader(fl.source(Jittered()).shuffle().batch(4)),
    "unsized": lambda: DataLoader(Unsized(), 4, **own()),
}


class Model(lightning.LightningModule):
    def __init__(self, dropout=0.0, counts_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.dropout, self.counts_steps = dropout, counts_steps

    def training_step(self, batch):
        return (torch.nn.functional.dropout(batch, self.dropout) @ self.weight - 1).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.counts_steps:
            assert self.trainer.estimated_stepping_batches == 9
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def fit(kind, model, folder, saving=None, start=None, validates=False, **limits):
    torch.manual_seed(start is None)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=0 if start else -1, **(saving or {}))
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=saver, **quiet, **({"max_epochs": 3} | limits))
    trainer.fit(model, LOADERS[kind](), DataLoader(ROWS[:1]) if validates else None, ckpt_path=start)
    return model.weight.tolist(), trainer.global_step


STEPS, EPOCH_ENDS, VALIDATIONS = {"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("kind", "model", "saving", "options"),
    [
        *((kind, {}, saving, {}) for kind in LOADERS for saving in (STEPS, EPOCH_ENDS)),
        ("shuffle", {"dropout": 0.5}, STEPS, {}),
        ("shuffle", {"dropout": 0.5}, EPOCH_ENDS, {"validates": True}),
        ("own generator", {"counts_steps": True}, STEPS, {}),
        ("distributed", {"counts_steps": True}, EPOCH_ENDS, {}),
        ("own generator", {}, VALIDATIONS, {"validates": True, "val_check_interval": 1}),
        ("unsized", {}, VALIDATIONS, {"validates": True}),
        ("pipeline", {}, STEPS, {"limit_train_batches": 2}),
        ("pipeline", {}, EPOCH_ENDS, {"max_epochs": -1, "max_steps": 9}),
        ("shuffle", {}, STEPS, {"max_epochs": -1, "max_steps": 9}),
    ],
    ids=str,
)
def test_lightning(tmp_path, monkeypatch, kind, model, saving, options):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    expected = fit(kind, Model(**model), tmp_path, saving, **options)
    checkpoints = sorted(tmp_path.glob("*.ckpt"))[:4]  # each place in an epoch, and a later epoch
    assert len(checkpoints) >= 3
    resumed = {path.name: fit(kind, Model(**model), tmp_path, saving, path, **options) for path in checkpoints}
    assert resumed == dict.fromkeys(resumed, expected)


def test_lightning_may_begin_a_new_epoch_on_other_data(tmp_path):
    fit("shuffle", Model(), tmp_path, max_epochs=1)
    with pytest.warns(RuntimeWarning, match="starts afresh.*different loader"):
        assert fit("pipeline", Model(), tmp_path, start=next(tmp_path.glob("*.ckpt")))[1] == 9


@pytest.mark.parametrize("kind", ["shuffle", "distributed", "pipeline"])
def test_accelerate(tmp_path, kind):
    def train(start=None):
        torch.manual_seed(start is None)
        accelerator, model = pytest.importorskip("accelerate").Accelerator(cpu=True), Model(dropout=0.5)
        model, optimizer, loader = feedline.torch.prepare(
            accelerator, model, model.configure_optimizers(), LOADERS[kind]()
        )
        accelerator.register_for_checkpointing(loader)
        if start is not None:
            accelerator.load_state(tmp_path / str(start))
        step = start or 0
        while loader.iteration < 3:
            for batch in loader:
                accelerator.backward(model.training_step(batch))
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if start is None:
                    accelerator.save_state(tmp_path / str(step))
        return model.weight.tolist(), step

    expected = train()
    assert [train(start) for start in range(1, 6)] == [expected] * 5
