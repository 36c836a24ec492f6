# Text classification with Qwen2.5 and LoRA. The pad token is seen to.
# Data: your own, with the columns `text` and `label`.
#   sennit train qwen2.5-classify data.train=FILE
task: classify
data:
  train: train.csv
  val: 10%
  fields:
    text: {max_length: 512}
    label: {}
model:
  type: hf
  name: Qwen/Qwen2.5-0.5B
  lora: {r: 16}
optimizer: {lr: 1e-4}
trainer: {epochs: 2, batch_size: 8}
