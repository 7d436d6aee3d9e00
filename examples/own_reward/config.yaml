# Your own data and reward, small enough for a laptop. From the repository's root:
#   uv run python -m rltrain.main_ppo examples/own_reward/config.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data: {train: examples/own_reward/train.csv}
reward: {function: examples/own_reward/reward.py:brief_and_right}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 20}
optim: {lr: 5.0e-4}
trainer: {steps: 10}
eval:
  datasets: [{name: capitals, path: examples/own_reward/test.csv}]
