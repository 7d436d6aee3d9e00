# Qwen3-4B learns to solve GSM8K with a calculator, over several turns, on 4 GPUs.
model: {path: Qwen/Qwen3-4B-Instruct-2507}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k_calculator}
agent: {max_turns: 6, max_tokens: 4096}
rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 512}
optim: {lr: 1.0e-6}
trainer: {workers: 4}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
