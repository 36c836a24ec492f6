# VQA v2 with VisualBERT on a frozen DINOv2 grid.
# Data: visualqa.org: the questions and annotations files, beside COCO's train2014/ and val2014/.
#   sennit train vqa-v2 data.root=DIR
#   sennit predict runs/vqa-v2 DIR/v2_OpenEnded_mscoco_test2015_questions.json -o evalai.json
task: {type: vqa, loss: bce}
data:
  train: v2_OpenEnded_mscoco_train2014_questions.json
  val: v2_OpenEnded_mscoco_val2014_questions.json
  fields:
    image: {fit: stretch}
    text: {max_length: 32}
    answers: {max_answers: 3129}
model:
  type: visual_bert
  encoders:
    image: {name: facebook/dinov2-small, frozen: true}
    text: google-bert/bert-base-uncased
optimizer: {lr: 2e-4}
schedule: linear
trainer: {epochs: 10, batch_size: 256, log_every: 100}
