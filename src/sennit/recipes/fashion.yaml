# A product's type from its photo and title, with frozen DINOv2 and MiniLM.
# Data: "Fashion Product Images (Small)" by P. Aggarwal, on Kaggle. Split its styles.csv into train.csv and val.csv,
# beside images/.
#   sennit train fashion data.root=DIR
task: classify
data:
  train: train.csv
  val: val.csv
  fields:
    image: {path: "images/{id}.jpg", fit: pad}
    text: {column: productDisplayName, max_length: 32}
    label: {column: articleType}
model:
  type: concat
  encoders:
    image: {name: facebook/dinov2-small, frozen: true}
    text: {name: sentence-transformers/all-MiniLM-L6-v2, frozen: true}
optimizer: {lr: 1e-3}
trainer: {epochs: 15, batch_size: 32, log_every: 50}
