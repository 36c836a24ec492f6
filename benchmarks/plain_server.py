"""transformers behind FastAPI, one request at a time. Its arguments are a model, a port and a dtype."""

import sys
import threading

import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sennit.cli.process import tune

tune()  # The same allocator as sennit's command.
name, port, dtype = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
app, running = FastAPI(), threading.Lock()


@app.get("/health")
def health() -> dict:
    return {"status": "ok"}


@app.post("/predict")
def predict(body: dict) -> dict:
    with running, torch.inference_mode():
        batch = tokenizer([row["text"] for row in body["rows"]], padding=True, truncation=True, return_tensors="pt")
        rows = model(**batch).logits.float().softmax(1).tolist()
    return {"results": [{"probabilities": dict(zip(model.config.id2label.values(), row, strict=True))} for row in rows]}


uvicorn.run(app, port=int(port), access_log=False, log_level="warning")
