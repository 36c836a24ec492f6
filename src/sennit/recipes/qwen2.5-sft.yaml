# Fine-tunes Qwen2.5 on conversations with LoRA. Only answers and their stop tokens are trained.
# Data: your own, as chat, ShareGPT, Alpaca or Dolly rows.
#   sennit train qwen2.5-sft data.train=FILE
task: sft
data:
  train: train.jsonl
  val: 2%
  fields:
    chat: {max_length: 2048}
model:
  type: hf
  name: Qwen/Qwen2.5-7B-Instruct
  lora: {r: 16}
optimizer: {lr: 1e-4}
trainer: {epochs: 2, batch_size: 32, micro_batch_size: 4, activation_checkpointing: true}
