# Finds a product's photo from its title: SigLIP with its image tower frozen, and LoRA on its text tower.
# Data: as for the recipe `fashion`.
#   sennit train fashion-retrieval data.root=DIR
task: {type: contrastive, loss: sigmoid}
data:
  train: train.csv
  val: 10%
  test: val.csv
  fields:
    image: {path: "images/{id}.jpg"}
    text: {column: productDisplayName}
model:
  type: dual_encoder
  name: google/siglip-base-patch16-224
  lora: {r: 8}
  encoders:
    image: {frozen: true}
optimizer: {lr: 3e-4}
trainer: {epochs: 1, batch_size: 64}
