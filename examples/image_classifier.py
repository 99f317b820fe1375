"""Train a small classifier on a folder of images: `python image_classifier.py [ROOT]`, with ROOT/<class>/*.jpg.

It follows the usual ImageNet recipe: a random crop, a flip, RandAugment and erasing for each image, and mixup or cutmix
for each batch. The images are resized once, into a cache.

Needs feedline[image,torch,demo]. Without ROOT it cuts two classes from the photographs that scikit-learn ships.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import feedline as fl
from feedline import image
from feedline.demo import photographs

SIZE = 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def make_folder(root):
    rng = np.random.default_rng(0)
    for path in sorted(set(photographs(None))):
        (root / path.stem).mkdir()
        photograph = image.decode(path)
        for number in range(60):
            crop = image.random_resized_crop(photograph, rng, 4 * SIZE, scale=(0.3, 1))
            Image.fromarray(crop).save(root / path.stem / f"{number}.jpg")
    return root


def shrink(sample):
    path, label = sample
    return image.resize(path, 2 * SIZE), label


def augment(sample, rng):
    pixels, label = sample
    pixels = image.random_resized_crop(pixels, rng, SIZE, scale=(0.5, 1), interpolation="bicubic")
    pixels = image.rand_augment(image.random_flip(pixels, rng), rng)
    pixels = image.normalize(pixels, MEAN, STD, channels_first=True)
    return image.random_erase(pixels, rng, 0.25, fill="noise", channels_first=True), label


def mix(batch, rng):
    if rng.random() < 0.5:
        return image.mixup(*batch, rng, len(folder.classes), alpha=0.2)
    return image.cutmix(*batch, rng, len(folder.classes), channels_first=True)


def centre(sample):
    pixels, label = sample
    pixels = image.center_crop(image.resize(pixels, SIZE, interpolation="bicubic"), SIZE)
    return image.normalize(pixels, MEAN, STD, channels_first=True), label


def logits(model, pixels):
    return model(torch.from_numpy(pixels))


with tempfile.TemporaryDirectory() as scratch:
    folder = fl.image_folder(sys.argv[1] if len(sys.argv) > 1 else make_folder(Path(scratch)))
    training, validation = folder.map(shrink).cache().split([0.8, 0.2])

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, len(folder.classes)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    with (
        fl.Loader(training.shuffle().random_map(augment).batch(16).random_map(mix), seed=0) as training_batches,
        fl.Loader(validation.map(centre).batch(16)) as validation_batches,
    ):
        for epoch in range(5):
            for pixels, labels in training_batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits(model, pixels), torch.from_numpy(labels)).backward()
                optimizer.step()
            right = [logits(model, pixels).argmax(1).numpy() == labels for pixels, labels in validation_batches]
            print(f"epoch {epoch}: accuracy on {folder.classes} is {np.concatenate(right).mean():.2f}")
