"""sennit's Loader feeding transformers' CLIP: the batch is what the model takes.

python examples/clip_loop.py sennit-demo openai/clip-vit-base-patch32
"""

import sys
from itertools import islice
from pathlib import Path

import torch
from transformers import CLIPModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from sennit.data import ImageField, Loader, TextField

folder, name = Path(sys.argv[1]), sys.argv[2]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = CLIPModel.from_pretrained(name).to(device).train()
fields = {
    "image": ImageField("img", size=model.config.vision_config.image_size, mean=OPENAI_CLIP_MEAN, std=OPENAI_CLIP_STD),
    "text": TextField(tokenizer=name, max_length=77),
}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

for batch in islice(Loader(folder / "train.jsonl", fields, batch_size=16, shuffle=True, device=device), 20):
    loss = model(**batch, return_loss=True).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
