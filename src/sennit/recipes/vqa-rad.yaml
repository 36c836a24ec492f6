# Radiology questions, from frozen DINOv2 and MiniLM features. A few minutes on a laptop.
# Data: VQA-RAD (Lau et al. 2018), as trainset.json, testset.json and images/ in github.com/Awenbocc/med-vqa.
#   sennit train vqa-rad data.root=DIR
task: {type: vqa, label_smoothing: 0.1}
data:
  train: trainset.json
  test: testset.json
  group_by: [image_name, question]   # For data.val=10%, which you need to tune anything. This trains on all rows.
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
