# Qwen3-4B on 4 GPUs, in float32 with deterministic kernels, so that sampler and trainer agree.
model: {path: Qwen/Qwen3-4B}
chat: {template_args: {enable_thinking: false}}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {on_policy: true, prompts_per_step: 64, group_size: 8, max_new_tokens: 1024}
optim: {lr: 1e-6}
trainer: {workers: 4}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
