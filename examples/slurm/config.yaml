# Asynchronous GRPO on two nodes of 8 GPUs: one trains, and one samples.
model: {path: Qwen/Qwen3-4B}
data: {train: openai/gsm8k, subset: main, epochs: 4}
env: {id: gsm8k}
reward: {workers: 16}
rollout: {replicas: 8, max_staleness: 1, prompts_per_step: 128, group_size: 8, max_new_tokens: 2048}
optim: {lr: 1.0e-6, warmup_steps: 10}
trainer: {workers: 8}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
run: {save_every: 25, keep: 2, save_in_background: true}
