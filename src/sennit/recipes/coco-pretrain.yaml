# Image-text pretraining on COCO captions: VisualBERT from MiniLM, on a frozen DINOv2 grid.
# Data: cocodataset.org. Name its files, as in data.train=annotations/captions_train2017.json.
#   sennit train coco-pretrain data.root=DIR
task: {type: pretrain, matching_weight: 3}
data:
  train: captions_train.json
  val: captions_val.json
  fields:
    image: {fit: stretch}
    text: {type: masked_text, max_length: 32, mask_rate: 0.3}
model:
  type: visual_bert
  encoders:
    image: {name: facebook/dinov2-small, frozen: true, grid: 2}
    text: sentence-transformers/all-MiniLM-L6-v2
optimizer: {lr: 5e-4, pretrained_lr: 2e-4}
trainer: {epochs: 10, batch_size: 32, log_every: 50}
