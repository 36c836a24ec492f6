"""sennit's Loader in a plain PyTorch loop.

python examples/plain_loop.py sennit-demo
"""

import sys
from pathlib import Path

import torch
from torch import nn

from sennit.data import ImageField, LabelField, Loader, TextField

folder = Path(sys.argv[1])
fields = {"image": ImageField("img", size=32, augment="flip"), "text": TextField(), "label": LabelField()}
train = Loader(folder / "train.jsonl", fields, batch_size=32, shuffle=True)
val = train.like(folder / "dev_seen.jsonl")

pictures = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.GELU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.LayerNorm(32))
words = nn.Embedding(fields["text"].tokenizer.vocab_size, 32)
head = nn.Linear(32, len(fields["label"].names))
optimizer = torch.optim.AdamW(nn.ModuleList([pictures, words, head]).parameters(), lr=1e-2)


def logits(batch):
    mask = batch["attention_mask"][..., None]
    return head(pictures(batch["pixel_values"]) * (words(batch["input_ids"]) * mask).sum(1) / mask.sum(1))


for epoch in range(3):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(batch), batch["labels"]).backward()
        optimizer.step()
    right = torch.cat([logits(batch).argmax(1) == batch["labels"] for batch in val])
    print(f"epoch {epoch}: accuracy {right.float().mean():.3f}")
