# Is a sentence true of two photos? NLVR2 with VisualBERT on a frozen DINOv2 grid.
# Data: lil.nlp.cornell.edu/nlvr: train.json and dev.json, with the photos in images/train/ and dev/.
#   sennit train nlvr2 data.root=DIR
task: classify
data:
  train: train.json
  val: dev.json
  fields:
    image: {fit: stretch}
    text: {max_length: 64}
    label: {}
model:
  type: visual_bert
  encoders:
    image: {name: facebook/dinov2-small, frozen: true}
    text: google-bert/bert-base-uncased
optimizer: {lr: 5e-5}
schedule: linear
trainer: {epochs: 5, batch_size: 64, monitor: accuracy, log_every: 100}
