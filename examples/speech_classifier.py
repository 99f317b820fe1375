"""Train a small classifier on spoken words: `python speech_classifier.py [ROOT]`, with ROOT/<word>/*.wav or *.flac.

Needs feedline[audio,torch]. Without ROOT it synthesizes five vowels, at several pitches, lengths and sample rates.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

import feedline as fl
from feedline import audio

RATE, MELS = 16_000, 40
FORMANTS = {"a": (730, 1090), "e": (530, 1840), "i": (270, 2290), "o": (570, 840), "u": (300, 870)}  # in Hz


def make_folder(root):
    rng = np.random.default_rng(0)
    for vowel, formants in FORMANTS.items():
        (root / vowel).mkdir()
        for number in range(30):
            rate = rng.choice([8000, 22_050, 48_000])
            time = np.arange(rng.uniform(0.3, 0.5) * rate) / rate
            overtones = rng.uniform(90, 150) * np.arange(1, 25)
            loudness = sum(1 / (1 + ((overtones - formant) / 80) ** 2) for formant in formants)
            voice = loudness @ np.sin(2 * np.pi * np.outer(overtones, time))
            soundfile.write(root / vowel / f"{number}.flac", 0.1 * voice * np.hanning(len(time)), rate)
    return root


def decode(path):
    return audio.decode(path, RATE, seconds=1), words.index(path.parent.name)


def augment(sample, rng):
    samples, label = sample
    return samples * rng.uniform(0.5, 1.5) + rng.normal(0, rng.uniform(0, 0.002), len(samples)), label


def features(sample):
    samples, label = sample
    return audio.log_mel(samples, RATE, MELS), label


def logits(model, spectrograms):
    return model(torch.from_numpy(spectrograms))


with tempfile.TemporaryDirectory() as scratch:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else make_folder(Path(scratch))
    paths = sorted([*root.glob("*/*.wav"), *root.glob("*/*.flac")])
    words = sorted({path.parent.name for path in paths})
    training, validation = fl.source(paths).map(decode).split([0.8, 0.2])

    torch.manual_seed(0)
    layers = torch.nn.Conv1d(MELS, 64, 3), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool1d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, len(words)))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)

    with (  # The spectrograms of a batch are padded to the longest.
        fl.Loader(training.shuffle().random_map(augment).map(features).batch(16, pad=0), seed=0) as training_batches,
        fl.Loader(validation.map(features).batch(16, pad=0)) as validation_batches,
    ):
        for epoch in range(8):
            for spectrograms, labels in training_batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits(model, spectrograms), torch.from_numpy(labels)).backward()
                optimizer.step()
            right = [logits(model, batch).argmax(1).numpy() == labels for batch, labels in validation_batches]
            print(f"epoch {epoch}: accuracy on {words} is {np.concatenate(right).mean():.2f}")
