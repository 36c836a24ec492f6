# The sentiment of a sentence, by fine-tuning DistilBERT.
# Data: SST-2 (Socher et al. 2013) from gluebenchmark.com: train.tsv and dev.tsv.
#   sennit train sst2 data.root=DIR
task: classify
data:
  train: train.tsv
  val: dev.tsv
  fields:
    text: {column: sentence, max_length: 128}
    label: {}
model: {type: hf, name: distilbert/distilbert-base-uncased}
optimizer: {lr: 3e-5}
schedule: linear
trainer: {epochs: 2, batch_size: 32, monitor: accuracy, eval_every: 500, log_every: 50}
