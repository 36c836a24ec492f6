plugins: []
task: {type: classify, label_smoothing: 0.0, threshold: 0.5}
seed: 0
output: /project/run
data:
  root: null
  train:
  - type: auto
    path: /project/many.csv
    where: {}
    explode: null
    join: []
    fields: {}
    weight: 1.0
    stream: false
    shuffle_buffer: 10000
  - type: auto
    path: /project/few.csv
    where: {}
    explode: null
    join: []
    fields: {}
    weight: 3.0
    stream: false
    shuffle_buffer: 10000
  val: 25%
  test: null
  group_by: null
  fields:
    audio: {type: audio, column: null, prefix: '', path: null, start: from, end: to, seconds: 0.125, sample_rate: 16000, mels: 8}
    label: {type: label, column: null, prefix: '', names: null, multi: null, separator: null, numbered: true, weight: 1.0}
  workers: 0
  layout: auto
  max_bad_rows: 1%
model:
  type: concat
  encoders:
    audio: {name: null, frozen: false, pretrained: true, lora: null, pooling: auto, grid: null, width: 8, layers: 2}
  dropout: 0.0
  init_from: null
  train_batch_norm: false
  hidden: 4
optimizer: {type: adamw, lr: 0.03, pretrained_lr: null, weight_decay: 0.01}
schedule: {type: cosine, warmup: 10%}
trainer:
  epochs: 3
  steps: 4
  batch_size: 12
  batch_tokens: null
  group_by_length: false
  micro_batch_size: auto
  device: cpu
  precision: fp32
  max_grad_norm: 1.0
  log_every: 1
  eval_every: 2
  save_every: null
  keep: 1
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
