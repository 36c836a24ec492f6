"""sennit's Loader in an Accelerate loop. It shards by itself, so it does not go through `prepare`.

torchrun --nproc-per-node 2 examples/accelerate_loop.py sennit-demo google-bert/bert-base-uncased
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import AutoModelForSequenceClassification

from sennit.data import LabelField, Loader, TextField

folder, name = Path(sys.argv[1]), sys.argv[2]
accelerator = Accelerator(cpu=not torch.cuda.is_available())
fields = {"text": TextField(tokenizer=name), "label": LabelField()}
loader = Loader(folder / "train.jsonl", fields, batch_size=16, shuffle=True, device=accelerator.device)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(fields["label"].names)).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-5))

seen = []
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    seen += batch.ids
seen = gather_object(seen)
accelerator.print(f"{accelerator.num_processes} processes saw {len(seen)} samples, {len(set(seen))} of them distinct")
accelerator.end_training()
