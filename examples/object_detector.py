"""Train a small detector on drawn pictures, with boxes that follow each augmentation: `python object_detector.py`.

Needs feedline[image,torch]. Each picture holds one or two rectangles, red or blue. For each cell of a grid, the model
says which kind covers it, if any, and how far it is to each side of that box.
"""

import numpy as np
import torch
from torch.nn import functional

import feedline as fl
from feedline import image

SIZE, CELL = 32, 4
COLORS = {1: (220, 40, 40), 2: (40, 40, 220)}  # 0 is the background, and the label of padding


def draw(number):
    """A picture and its boxes, as rows of (left, top, right, bottom, label)."""
    rng = np.random.default_rng(number)
    pixels, boxes = rng.integers(90, 160, (48, 64, 3), np.uint8), []
    for half in rng.permutation(2)[: rng.integers(1, 3)]:
        (width, height), label = rng.integers(14, 26, 2), rng.integers(1, 3)
        left, top = 32 * half + rng.integers(32 - width), rng.integers(48 - height)
        pixels[top : top + height, left : left + width] = COLORS[label]
        boxes.append((left, top, left + width, top + height, label))
    return pixels, boxes


def augment(sample, rng):
    pixels, boxes = sample
    pixels, boxes = image.random_resized_crop(pixels, rng, SIZE, scale=(0.6, 1), boxes=boxes)
    pixels, boxes = image.random_flip(pixels, rng, boxes=boxes)
    is_visible = (boxes[:, 2:4] - boxes[:, :2]).min(axis=1) >= 1
    return image.color_jitter(pixels, rng, 0.2, 0.2, 0.2), boxes[is_visible]


def shrink(sample):
    return image.resize(sample[0], (SIZE, SIZE), boxes=sample[1])


def finish(sample):
    return image.normalize(sample[0], 0.5, 0.25, channels_first=True), sample[1]


def targets(boxes):
    """For each cell of each picture: the label of the box over its centre, and the distances to that box's sides."""
    centres = torch.cartesian_prod(*[torch.arange(CELL / 2, SIZE, CELL)] * 2).flip(1)[:, None]
    distances = torch.cat([centres - boxes[:, None, :, :2], boxes[:, None, :, 2:4] - centres], dim=-1)
    is_inside = (distances > 0).all(dim=-1)
    labels = (is_inside * boxes[:, None, :, 4]).amax(dim=2).long()
    return labels, (is_inside[..., None] * distances).amax(dim=2)


def overlap(found, true):
    """Intersection over union, of boxes given as distances from one point."""
    common, found, true = (
        (sides[:, :2] + sides[:, 2:]).prod(dim=1) for sides in (torch.minimum(found, true), found, true)
    )
    return common / (found + true - common)


def evaluate(pixels, boxes):
    """The loss, and for each covered cell the overlap of its box with the true one, or 0 if its label is wrong."""
    labels, distances = targets(torch.from_numpy(boxes))
    output = model(torch.from_numpy(pixels)).flatten(2).transpose(1, 2)
    scores, covered = output[..., :3], labels > 0
    overlaps = overlap(CELL * functional.softplus(output[..., 3:][covered]), distances[covered])
    loss = functional.cross_entropy(scores.transpose(1, 2), labels) - overlaps.log().mean()
    return loss, overlaps * (scores.argmax(dim=2) == labels)[covered]


torch.manual_seed(0)
torch.set_num_threads(1)  # The model is too small to gain from more.
model = torch.nn.Sequential(
    *(torch.nn.Conv2d(3, 32, CELL, CELL), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 5, padding=2), torch.nn.ReLU()),
    torch.nn.Conv2d(32, 3 + 4, 3, padding=1),
)
optimizer = torch.optim.Adam(model.parameters(), 0.003)

training = fl.source(range(256)).map(draw).shuffle().random_map(augment)
validation = fl.source(range(256, 320)).map(draw).map(shrink)
with (
    fl.Loader(training.map(finish).batch(16, pad=0), seed=0) as training_batches,
    fl.Loader(validation.map(finish).batch(16, pad=0)) as validation_batches,
):
    for epoch in range(8):
        for batch in training_batches:
            optimizer.zero_grad()
            evaluate(*batch)[0].backward()
            optimizer.step()
        overlaps = torch.cat([evaluate(*batch)[1] for batch in validation_batches])
        print(f"epoch {epoch}: the mean overlap with the true boxes is {overlaps.mean():.2f}")
