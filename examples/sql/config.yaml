# Text to SQL, small enough for a laptop. From the repository's root:
#   uv run python -m rltrain.main_ppo examples/sql/config.yaml
# docs/environments.md has the settings for data in Spider's layout.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
env:
  id: examples/sql/questions.py:Questions
  args: {database: examples/sql/parts.sql}
agent: {max_turns: 3}
rollout: {prompts_per_step: 2, group_size: 8, max_new_tokens: 48}
optim: {lr: 5.0e-4}
trainer: {steps: 10}
eval:
  datasets: [{name: heldout}]
