# Image captioning on COCO: SmolVLM with LoRA, scored on generated captions against all captions of each image.
# Data: cocodataset.org. Name its files, as in data.train.path=annotations/captions_train2017.json; the images are
# found in images/ or in the official folders.
#   sennit train coco-captions data.root=DIR
task: {type: sft, metrics: [cider, bleu4, rouge_l], max_new_tokens: 32}
data:
  train: {path: captions_train.json, type: coco_images}    # A row for each image. An epoch draws one of its captions.
  val: {path: captions_val.json, type: coco_images}
  fields:
    chat:
      prompt_template: Describe the picture in one short sentence.
      response: text
      processor_options: {do_image_splitting: false}    # 64 tokens for an image, rather than up to 1,100.
model:
  type: hf
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16}
optimizer: {lr: 5e-4}
trainer: {epochs: 1, batch_size: 8, monitor: cider}
