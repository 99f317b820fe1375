"""A real job: timm's own data loading and recipe, on real JPEGs. It needs torchvision, so `.ci/vision` runs it."""

import importlib.util

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="timm is not installed: see .ci/vision")

TRAINING = """
    import hashlib, os, signal, sys
    import timm, torch
    from timm.data import FastCollateMixup, create_dataset, create_loader
    from timm.loss import SoftTargetCrossEntropy
    from timm.utils import random_seed

    random_seed(42)
    model = timm.create_model("resnet18", num_classes=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dataset = create_dataset("", "photographs")
    mixup = FastCollateMixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=2)

    def collate(samples):
        if sys.argv[1] == "kill" and samples[0][1] == samples[1][1] and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return mixup(samples)

    loader = create_loader(
        dataset, (3, 64, 64), 4, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel",
        interpolation="random", num_workers=2, collate_fn=collate, device=torch.device("cpu"),
        use_multi_epochs_loader=sys.argv[2] == "multi",
    )
    for epoch in range(3):
        for step, (images, targets) in enumerate(loader):
            optimizer.zero_grad()
            SoftTargetCrossEntropy()(model(images), targets).backward()
            optimizer.step()
            if (epoch, step) == (1, 1):
                break
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    print(hashlib.sha256(weights).hexdigest(), type(iter(torch.utils.data.DataLoader([]))).__module__)
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("loader", ["plain", "multi"])
def test_a_resnet_ends_with_the_same_weights_under_feedline_run(run_script, tmp_path, loader):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    for label, photograph in enumerate(load_sample_images().images):
        (folder := tmp_path / "photographs" / str(label)).mkdir(parents=True)
        for number, (top, left) in enumerate(rng.integers(200, size=(16, 2))):
            Image.fromarray(photograph[top : top + 220, left : left + 300]).save(folder / f"{number}.jpg")
    theirs = run_script(TRAINING, "spare", loader, deadline=200).stdout.split()
    ours = run_script(TRAINING, "kill", loader, how=["-m", "feedline", "run", "script.py"], deadline=200).stdout.split()
    assert (tmp_path / "killed").exists()
    assert ours[0] == theirs[0]
    assert (ours[1].partition(".")[0], theirs[1].partition(".")[0]) == ("feedline", "torch")
