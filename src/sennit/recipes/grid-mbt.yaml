# The spoken command in a clip, from video and sound through MBT's bottleneck.
# Data: the GRID corpus (Cooke et al. 2006, on Zenodo). List its clips in train.jsonl and val.jsonl, as
# {"clip": "clips/bbbs7a.mpg", "command": "bin"}; a name's first letter gives the command.
#   sennit train grid-mbt data.root=DIR
task: classify
data:
  train: train.jsonl
  val: val.jsonl
  fields:
    video: {column: clip, frames: 4, size: 96}
    audio: {column: clip, mels: 64}
    label: {column: command}
model:
  type: mbt
  width: 64
  layers: 3
  encoders:
    video: {name: timm/resnet18.a1_in1k, frozen: true}
    audio: {width: 64}
optimizer: {lr: 1e-3}
trainer: {epochs: 10, batch_size: 16}
