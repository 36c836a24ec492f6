task: classify
output: run
data:
  train: [{path: many.csv, weight: 1}, {path: few.csv, weight: 3}]
  val: 25%
  workers: 0
  fields:
    audio: {start: from, end: to, seconds: 0.125, mels: 8}
    label: {}
model: {type: concat, hidden: 4, dropout: 0, encoders: {audio: {width: 8}}}
optimizer: {lr: 0.03}
trainer: {steps: 4, batch_size: 12, log_every: 1, eval_every: 2, keep: 1, check: false, device: cpu, precision: fp32}
