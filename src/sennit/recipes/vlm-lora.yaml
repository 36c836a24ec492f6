# Fine-tunes a vision-language model with LoRA. Rows without an image may be mixed in.
# Data: your own, as LLaVA rows: `conversations` or `messages` with <image>, and `image` or `images`.
#   sennit train vlm-lora data.train=FILE
task: sft
data:
  train: train.json
  val: 5%
  fields:
    chat:
      max_length: 1024
      processor_options: {do_image_splitting: false}    # 64 tokens for an image, rather than up to 1,100.
model:
  type: hf
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16}
optimizer: {lr: 2e-4}
trainer: {epochs: 1, batch_size: 8, micro_batch_size: 2}
