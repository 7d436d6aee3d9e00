# Qwen3-0.6B with Megatron on 2 GPUs: the smallest recipe on which to try that backend.
model: {path: Qwen/Qwen3-0.6B}
chat: {template_args: {enable_thinking: false}}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 512}
optim: {lr: 1e-6}
trainer:
  backend: megatron
  workers: 2
  parallel: {tp: 2}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
