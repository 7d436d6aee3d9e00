model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data: {train: examples/own_reward/train.csv}
reward: {function: examples/guides/reward/reward.py:names_answer}
algorithm:
  loss: examples/guides/loss/loss.py:uncertain_tokens
  loss_args: {min_entropy: 0.5}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 20}
trainer: {steps: 10}
