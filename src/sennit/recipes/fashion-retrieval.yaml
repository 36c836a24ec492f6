# Finds a product's photo from its title: new projections on frozen DINOv2 and MiniLM.
# Data: as for the recipe `fashion`.
#   sennit train fashion-retrieval data.root=DIR
task: contrastive
data:
  train: train.csv
  val: 10%
  test: val.csv
  fields:
    image: {path: "images/{id}.jpg", size: [224, 168]}
    text: {column: productDisplayName, max_length: 32}
model:
  type: dual_encoder
  encoders:
    image: {name: facebook/dinov2-small, frozen: true, pooling: both}
    text: {name: sentence-transformers/all-MiniLM-L6-v2, frozen: true}
optimizer: {lr: 1e-3, weight_decay: 1}
trainer: {epochs: 60, batch_size: 256}
