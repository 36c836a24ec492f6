# Teaches a small chat model to call tools, with LoRA, and scores the calls that it generates.
# Data: your own chats, as OpenAI `messages` or ShareGPT `conversations`, with a column of `tools`.
#   sennit train tool-calls data.train=FILE
task: {type: sft, metrics: [tool_call_accuracy], max_new_tokens: 128}
data:
  train: train.jsonl
  val: 10%
  fields:
    chat:
      template: chatml-tools    # SmolLM2's own has no tools. Remove this for a model whose template has.
      max_length: 1024
model:
  type: hf
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16}
optimizer: {lr: 1e-3}
trainer: {epochs: 1, batch_size: 4, monitor: tool_call_accuracy}
