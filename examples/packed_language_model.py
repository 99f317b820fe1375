"""An endless stream of packed token rows from JSON Lines: `python packed_language_model.py 'texts-*.jsonl'`.

Needs feedline[jsonl]. Each line has a "text", and its bytes stand in for a tokenizer's tokens.
"""

import sys

import numpy as np

import feedline as fl

END = 256
CONTEXT = 128


def tokenise(document):
    tokens = np.array([*document["text"].encode(), END], np.int32)
    return {"inputs": tokens[:-1], "targets": tokens[1:]}


documents = fl.jsonl(sys.argv[1], stream=True, shuffle_files=True).shuffle(buffer=1000)
batches = documents.repeat().map(tokenise).pack(CONTEXT, split="any").batch(8)

with fl.Loader(batches.take(20), seed=0) as loader:
    for step, batch in enumerate(loader):
        segments = batch["segment_ids"]
        # A token attends to the earlier tokens of its own document.
        attention = np.tril(segments[:, :, None] == segments[:, None, :])
        ends = int((batch["targets"] == END).sum())
        print(f"step {step}: inputs {batch['inputs'].shape}, attention {attention.shape}, {ends} documents end")
