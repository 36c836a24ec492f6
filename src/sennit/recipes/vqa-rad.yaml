# Radiology questions, from frozen DINOv2 and MiniLM features. A few minutes on a laptop.
# Data: VQA-RAD (Lau et al. 2018), as trainset.json, testset.json and images/ in github.com/Awenbocc/med-vqa.
#   sennit train vqa-rad data.root=DIR
task: vqa
data:
  train: trainset.json
  val: 10%
  test: testset.json
  group_by: [image_name, question]   # The test split asks new questions about training images, so val does too.
  fields:
    image: {path: "images/{image_name}", fit: stretch}
    text: {column: question, max_length: 48}
    answers: {column: answer}
model:
  type: concat
  encoders:
    image: {name: facebook/dinov2-small, frozen: true}
    text: {name: sentence-transformers/all-MiniLM-L6-v2, frozen: true}
optimizer: {lr: 1e-3}
trainer: {epochs: 30, batch_size: 64, log_every: 50}
