# Hateful Memes with MMBT on a ResNet's grid, at MMF's settings.
# Data: hatefulmemeschallenge.com, under its licence agreement: train.jsonl, dev_seen.jsonl and img/.
#   sennit train hateful-memes-mmbt data.root=DIR
#   sennit predict runs/hateful-memes-mmbt DIR/test_seen.jsonl -o submission.csv
task: classify
data:
  train: train.jsonl
  val: dev_seen.jsonl
  fields:
    image: {column: img}
    text: {max_length: 128}
    label: {names: [0, 1]}
model:
  type: mmbt
  encoders:
    image: microsoft/resnet-50
    text: google-bert/bert-base-uncased
optimizer: {lr: 1e-5}
schedule: {type: linear, warmup: 2000}
trainer: {steps: 22000, batch_size: 32, eval_every: 500, monitor: auroc, log_every: 100}
