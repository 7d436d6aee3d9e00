# Qwen3-30B-A3B on GSM8K with Megatron, on two nodes of 8 GPUs. Not tuned, and not run at this size.
model: {path: Qwen/Qwen3-30B-A3B, gradient_checkpointing: true}
chat: {template_args: {enable_thinking: false}}
env: {id: gsm8k}
data: {train: openai/gsm8k, subset: main}
rollout: {tp: 4, prompts_per_step: 128, group_size: 8, max_new_tokens: 1024, routing_replay: true}
trainer:
  backend: megatron
  workers: 16
  parallel: {tp: 2, pp: 2, ep: 8}
eval:
  every: 20
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
