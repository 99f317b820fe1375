"""Real training: with feedline's loader a model must end with the very weights that torch's loader gives it."""

import json
import os
import socket
import sys
import textwrap

import numpy as np
import psutil
import pytest
import torch
from support import wait_until
from torch.utils import data

import feedline as fl
import feedline.torch

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:.*fork")]

FEATURES = np.random.default_rng(0).normal(size=(48, 3)).astype(np.float32)
TARGETS = FEATURES @ np.float32([[1], [-2], [3]])
SAMPLES = list(zip(FEATURES, TARGETS))
PIPELINE = fl.arrays(FEATURES, TARGETS).shuffle().batch(8)


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def test_lightning(tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setattr(os, "environ", os.environ.copy())

    class Model(lightning.LightningModule):
        def __init__(self, make_loader):
            super().__init__()
            self.layer, self.make_loader = torch.nn.Linear(3, 1), make_loader

        def train_dataloader(self):
            return self.make_loader(shuffle=True)

        def training_step(self, batch):
            return loss_of(self.layer, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.layer, batch))

        def predict_step(self, batch):
            return self.layer(batch[0]), type(self.trainer.predict_dataloaders)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.2)

    def predictions(kind, dataset):
        lightning.seed_everything(0, workers=True, verbose=False)
        model = Model(lambda **arguments: kind(dataset, batch_size=8, num_workers=2, **arguments))
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(model, val_dataloaders=model.make_loader(persistent_workers=True))
        outputs, kinds = zip(*trainer.predict(model, model.make_loader()))
        assert set(kinds) == {kind}
        return torch.cat(outputs).numpy()

    ours = predictions(feedline.torch.DataLoader, SAMPLES)
    np.testing.assert_array_equal(ours, predictions(data.DataLoader, SAMPLES))
    np.testing.assert_allclose(ours, TARGETS, atol=0.1)
    np.testing.assert_allclose(predictions(feedline.torch.DataLoader, fl.arrays(FEATURES, TARGETS)), TARGETS, atol=0.1)


@pytest.fixture
def accelerator():
    return pytest.importorskip("accelerate").Accelerator(cpu=True)


def train(accelerator, prepare, loader):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    model, optimizer, loader = prepare(model, torch.optim.SGD(model.parameters(), lr=0.2), loader)
    for _ in range(4):
        for batch in loader:
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.flatten().tolist(), type(loader.base_dataloader)


@pytest.mark.filterwarnings("error:feedline")
def test_accelerate(accelerator):
    class Subclass(feedline.torch.DataLoader):
        pass

    def prepare(*objects):
        return feedline.torch.prepare(accelerator, *objects)

    arguments = {"batch_size": 8, "shuffle": True, "num_workers": 2}
    expected, _ = train(accelerator, accelerator.prepare, data.DataLoader(SAMPLES, **arguments))
    assert train(accelerator, prepare, Subclass(SAMPLES, **arguments)) == (expected, Subclass)
    weights, kind = train(accelerator, prepare, feedline.torch.DataLoader(PIPELINE, num_workers=2))
    assert (weights, kind) == (pytest.approx([1, -2, 3], abs=0.05), feedline.torch.DataLoader)


def test_a_loader_that_accelerate_has_swapped_is_taken_over_again(accelerator):
    loader = feedline.torch.prepare(accelerator, feedline.torch.DataLoader(range(6), batch_size=2))
    rest = feedline.torch.prepare(accelerator, accelerator.skip_first_batches(loader, 2))
    assert (type(rest.base_dataloader), [batch.tolist() for batch in rest]) == (feedline.torch.DataLoader, [[4, 5]])


@pytest.mark.parametrize("dataset", [range(1), fl.source(range(1))], ids=["dataset", "pipeline"])
def test_loaders_that_the_accelerator_keeps_do_not_pile_up_workers(accelerator, dataset):
    def evaluate():
        loader = feedline.torch.DataLoader(dataset, 1, collate_fn=lambda _: torch.tensor([os.getpid()]), num_workers=1)
        [worker] = feedline.torch.prepare(accelerator, loader)
        return int(worker)

    workers = [evaluate() for _ in range(3)]
    wait_until(lambda: not any(map(psutil.pid_exists, workers)), "the workers to end")
    with pytest.raises(TypeError, match="only a DataLoader"):
        feedline.torch.prepare(accelerator, fl.Loader(PIPELINE))


def test_the_trainer_of_transformers(tmp_path, monkeypatch):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    words = ["[PAD]", "[UNK]", "good", "bad", "very", "film"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")
    texts = [("very " * (n % 5) + f"{['bad', 'good'][n % 2]} film", n % 2) for n in range(32)]
    reviews = [{**tokenizer(text), "label": label} for text, label in texts]

    class Ours(transformers.Trainer):
        def get_train_dataloader(self):
            return feedline.torch.prepare(self.accelerator, super().get_train_dataloader())

    def trained(kind):
        transformers.set_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(words), **sizes))
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=12, learning_rate=0.02, dataloader_num_workers=2, use_cpu=True,
            save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = kind(model, arguments, transformers.DataCollatorWithPadding(tokenizer), reviews)
        trainer.train()
        return trainer.predict(reviews).predictions, type(trainer.callback_handler.train_dataloader.base_dataloader)

    logits, kind = trained(Ours)
    assert kind is feedline.torch.DataLoader
    np.testing.assert_array_equal(logits, trained(transformers.Trainer)[0])
    assert logits.argmax(axis=1).tolist() == [label for _, label in texts]


TWO_RANKS = """
    import json, warnings
    import accelerate, lightning, numpy as np, torch
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    import feedline as fl
    from feedline.torch import DataLoader, prefetch, prepare

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index, np.random.rand()

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen += batch[0].tolist()
            return self.weight * batch[1].sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(dataset):
        model = Model()
        trainer = lightning.Trainer(
            accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, barebones=True,
            plugins=TorchElasticEnvironment(),
        )
        with warnings.catch_warnings(record=True) as told:
            trainer.fit(model, DataLoader(dataset, 2, shuffle=True, num_workers=1))
        assert type(trainer.train_dataloader) is DataLoader
        return model.seen, any("add .shard(" in str(each.message) for each in told)

    def accelerated(dataset):
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            batches = list(prefetch(prepare(accelerator, DataLoader(dataset, 2, shuffle=True, num_workers=1)), 'cpu'))
        return [torch.cat(part).tolist() for part in zip(*batches)]

    def lightning_resumes(dataset):
        def ending(start=None):
            torch.manual_seed(0)
            model, saving = Model(), {"every_n_train_steps": 1, "save_top_k": 0 if start else -1}
            saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", **saving)
            trainer = lightning.Trainer(
                accelerator="cpu", strategy="ddp", devices=2, max_epochs=3, callbacks=saver, logger=False,
                enable_progress_bar=False, enable_model_summary=False, plugins=TorchElasticEnvironment(),
            )
            trainer.fit(model, DataLoader(dataset, 2, shuffle=True, num_workers=1), ckpt_path=start)
            return model.weight.item()

        return [ending(), ending("saved/step=3.ckpt"), ending("saved/step=4.ckpt")]

    def accelerate_resumes(dataset):
        def made():
            torch.manual_seed(0), np.random.seed(0)
            return prepare(accelerator, DataLoader(dataset, 1, shuffle=True))

        loader = made()
        steps = [(batch[1].item(), loader.state_dict()) for _ in range(3) for batch in loader]
        resumed = made()
        resumed.load_state_dict(accelerate.utils.broadcast_object_list([steps[5][1]])[0])
        return [value for value, _ in steps[6:]], [batch[1].item() for _ in range(2) for batch in resumed]

    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True)
    seen = {"accelerate": accelerated(Noisy()), "dispatched": accelerated(fl.source(Noisy()))}
    with warnings.catch_warnings(record=True) as told:
        list(prefetch(DataLoader(Noisy()), "cpu"))
    seen["hidden"] = [str(each.message) for each in told]
    seen["resumed"] = [accelerate_resumes(Noisy()), accelerate_resumes(fl.source(Noisy())), lightning_resumes(Noisy())]
    print("seen", json.dumps({**seen, "lightning": fit(Noisy()), "pipeline": fit(fl.source(Noisy()))}))
"""


def test_two_ranks_share_the_data_or_are_told_and_resume(start_script):
    pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    job |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    # With -c, because two scripts would write the same file.
    how = ["-c", textwrap.dedent(TWO_RANKS)]
    ranks = [start_script("", how=how, env={**job, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    one, other = (json.loads(rank.wait_for("seen")) for rank in ranks)
    for way in ("accelerate", "dispatched"):
        assert sorted(one[way][0] + other[way][0]) == list(range(8))
    assert "reads the whole dataset" in one["hidden"][0]
    (first, told), (second, _) = one["lightning"], other["lightning"]
    assert sorted(first[:4] + second[:4]) == sorted(first[4:] + second[4:]) == list(range(8))
    assert first[:4] != first[4:]
    assert (told, one["pipeline"][1], other["pipeline"][1]) == (False, True, True)
    for runs in one["resumed"] + other["resumed"]:
        assert runs == runs[:1] * len(runs)
