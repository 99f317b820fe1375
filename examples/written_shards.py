"""Tokenise and pack once, then train a small language model from the written shards: `python written_shards.py`.

Needs feedline[parquet] and torch. The text is Python's own manual, and its bytes stand in for a tokenizer's tokens.
Run it again, and it finds the shards in packed-tokens/ and begins to train at once.
"""

from pydoc_data.topics import topics

import numpy as np
import torch

import feedline as fl

END = 256
CONTEXT = 64
STEPS = 120


def tokenise(paragraph):
    tokens = np.array([*paragraph.encode(), END], np.int16)
    return {"inputs": tokens[:-1], "targets": tokens[1:]}


paragraphs = [" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")]
paragraphs = list(dict.fromkeys(paragraphs))  # a repeated one could be in both parts of the split
fl.source(paragraphs).shuffle().map(tokenise).pack(CONTEXT, split="any").write("packed-tokens", shard_size=1024)

# Unlike the pipeline that packed them, the written rows have a length and an index: they split and shuffle in full.
train, validation = fl.load("packed-tokens").split([0.95, 0.05])
print(f"{len(train)} rows to train on, each {train.spec()}")


class Model(torch.nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(END + 1, width), torch.nn.Embedding(CONTEXT, width)
        self.layer = torch.nn.TransformerEncoderLayer(width, 1, 2 * width, dropout=0, batch_first=True)
        self.head = torch.nn.Linear(width, END + 1)

    def forward(self, batch):
        """The loss of a batch."""
        inputs, targets, segments, positions = (
            torch.as_tensor(batch[name]).long() for name in ("inputs", "targets", "segment_ids", "positions")
        )
        # A token attends to the earlier tokens of its own paragraph.
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.tokens(inputs) + self.positions(positions), src_mask=~visible)
        is_text = segments > 0  # the last row ends in padding
        return torch.nn.functional.cross_entropy(self.head(hidden[is_text]), targets[is_text])


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
held_out = validation.batch(len(validation))[0]

print(f"validation loss before: {model(held_out).item():.2f}")
with fl.Loader(train.shuffle().repeat().batch(16).take(STEPS), seed=0) as loader:
    for batch in loader:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
print(f"validation loss after: {model(held_out).item():.2f}")
