# One model for two data sets: a product's type, and answers to radiology questions, on frozen DINOv2 and MiniLM.
# Data: as for the recipes `fashion` and `vqa-rad`.
#   sennit train fashion-and-vqa-rad sets.fashion.data.root=DIR sets.radiology.data.root=DIR
#   sennit predict runs/fashion-and-vqa-rad questions.json --task radiology
sets:
  fashion:
    task: classify
    data:
      train: train.csv
      val: val.csv
      fields:
        image: {path: "images/{id}.jpg", fit: pad}
        text: {column: productDisplayName, max_length: 32}
        label: {column: articleType}
  radiology:
    task: {type: vqa, label_smoothing: 0.1}
    data:
      train: trainset.json
      val: 10%
      test: testset.json
      group_by: [image_name, question]
      fields:
        image: {path: "images/{image_name}", fit: stretch}
        text: {column: question, max_length: 48}
        answers: {column: answer}
mix: size
model:
  type: concat
  encoders:
    image: {name: facebook/dinov2-small, frozen: true}
    text: {name: sentence-transformers/all-MiniLM-L6-v2, frozen: true}
optimizer: {lr: 1e-3}
trainer: {epochs: 30, batch_size: 96, log_every: 50}
