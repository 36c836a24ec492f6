# Instruction tuning of a small chat model with LoRA.
# Data: databricks/databricks-dolly-15k on the Hugging Face Hub, saved as dolly.jsonl.
#   sennit train dolly-lora data.root=DIR
task: sft
data:
  train: dolly.jsonl
  val: 2%
  fields:
    chat: {max_length: 1024}
model:
  type: hf
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16}
optimizer: {lr: 3e-4}
trainer: {epochs: 1, batch_size: 8, eval_every: 200}
