# Image-text retrieval on COCO captions: SigLIP with LoRA. `sennit eval coco-retrieval` scores it zero-shot.
# Data: cocodataset.org. Name its files, as in data.train=annotations/captions_train2017.json; the images are found
# in images/ or in the official folders.
#   sennit train coco-retrieval data.root=DIR
task: {type: contrastive, loss: sigmoid}
data:
  train: captions_train.json
  val: captions_val.json
  fields:
    image: {}
    text: {}
model:
  type: dual_encoder
  name: google/siglip-base-patch16-224
  lora: {r: 8}
  encoders:
    image: {frozen: true}
optimizer: {lr: 1e-4}
trainer: {epochs: 1, batch_size: 64}
