"""What an expert would write for one table with photos: frozen features, then a logistic regression.

It is the peer of `benchmarks.results`, takes one JSON argument, and prints its test accuracy.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torchvision.io
import transformers as hf
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from torchvision.transforms import v2

job = json.loads(sys.argv[1])
device, dtype = job["device"], getattr(torch, job["dtype"])
train, test = (pd.read_csv(job[split], keep_default_na=False) for split in ("train", "test"))
rows = pd.concat([train, test])
resize = v2.Compose([v2.Resize(job["image_size"], v2.InterpolationMode.BICUBIC), v2.CenterCrop(job["image_size"])])
scale = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


def pictures(files: list[str]) -> torch.Tensor:
    return torch.stack([resize(torchvision.io.decode_image(file, mode="RGB")) for file in files])


def picture_features() -> torch.Tensor:
    (template,) = job["pictures"].values()
    files = [str(Path(job["train"]).parent / template.format(**row)) for row in rows.to_dict("records")]
    model = hf.AutoModel.from_pretrained(job["image_encoder"], dtype=dtype).to(device).eval()
    batches = DataLoader(files, 8, num_workers=1, collate_fn=pictures)
    return torch.cat([model(scale(batch.to(device)).to(dtype)).pooler_output.flatten(1) for batch in batches])


def text_features(texts: list[str]) -> torch.Tensor:
    tokenizer = hf.AutoTokenizer.from_pretrained(job["text_encoder"])
    model = hf.AutoModel.from_pretrained(job["text_encoder"], dtype=dtype).to(device).eval()
    features = []
    for at in range(0, len(texts), 128):
        batch = tokenizer(texts[at : at + 128], padding=True, return_tensors="pt").to(device)
        features.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.cat(features)


named = {kind: [name for name in job["columns"] if job["columns"][name] == kind] for kind in job["columns"].values()}
with torch.inference_mode():
    encoded = [picture_features(), *(text_features(rows[name].tolist()) for name in named["text"])]
numbers = rows[named["numerical"]].astype(float)
inputs = np.hstack(
    [
        *(normalize(features.float()).cpu().numpy() for features in encoded),
        pd.get_dummies(rows[named["categorical"]]).to_numpy(np.float32),
        ((numbers - numbers.mean()) / numbers.std()).to_numpy(np.float32),
    ]
)
classifier = LogisticRegression(C=100, max_iter=500).fit(inputs[: len(train)], train[job["label"]])
print(classifier.score(inputs[len(train) :], test[job["label"]]))
