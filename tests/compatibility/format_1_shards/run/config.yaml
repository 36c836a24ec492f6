plugins: []
task: {type: classify, label_smoothing: 0.0, threshold: 0.5}
seed: 0
output: .
data:
  root: null
  train:
    type: auto
    path: ../shards/*.tar
    where: {}
    explode: null
    join: []
    fields: {}
    weight: null
    stream: false
    shuffle_buffer: 10000
  val: 2%
  test: null
  group_by: null
  fields:
    x: {type: array, column: json.number, prefix: '', path: null, dtype: float32, shape: null}
    label: {type: label, column: null, prefix: '', names: null, multi: null, separator: null, numbered: true, weight: 1.0}
  workers: 0
  layout: auto
  max_bad_rows: 1%
model:
  type: concat
  encoders:
    x: {name: null, frozen: false, pretrained: true, lora: null, pooling: auto, grid: null, width: 8, layers: 2}
  dropout: null
  init_from: null
  train_batch_norm: false
  hidden: 8
optimizer: {type: adamw, lr: 0.01, pretrained_lr: null, weight_decay: 0.01}
schedule: {type: cosine, warmup: 10%}
trainer:
  epochs: 3
  steps: 5
  batch_size: 8
  batch_tokens: null
  group_by_length: false
  micro_batch_size: auto
  device: cpu
  precision: fp32
  max_grad_norm: 1.0
  log_every: 1
  eval_every: null
  save_every: null
  keep: 2
  monitor: null
  patience: null
  nproc: 1
  strategy: ddp
  timeout: 600.0
  activation_checkpointing: false
  compile: false
  callbacks: []
  trackers: []
  check: false
accept: []
