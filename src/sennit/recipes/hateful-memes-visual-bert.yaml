# Hateful Memes with VisualBERT on region features, at MMF's settings.
# Data: hatefulmemeschallenge.com, under its licence agreement: train.jsonl, dev_seen.jsonl and img/.
#   sennit extract DIR/img -o DIR/regions.h5
#   sennit train hateful-memes-visual-bert data.root=DIR
# For MMF's own features, set data.fields.regions.file=detectron.lmdb.
task: classify
data:
  train: train.jsonl
  val: dev_seen.jsonl
  fields:
    regions: {file: regions.h5, column: img}
    text: {max_length: 128}
    label: {names: [0, 1]}
model:
  type: visual_bert
  encoders:
    text: google-bert/bert-base-uncased
optimizer: {lr: 5e-5}
schedule: {type: linear, warmup: 2000}
trainer: {steps: 22000, batch_size: 64, eval_every: 500, monitor: auroc, log_every: 100}
