# Your own environment, small enough for a laptop. From the repository's root:
#   uv run python -m rltrain.main_ppo examples/own_env/config.yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, freeze_embeddings: true}
env:
  id: examples/own_env/addition.py:Addition
  args: {largest: 20}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 16}
optim: {lr: 1.0e-5}
trainer: {steps: 15}
eval:
  datasets: [{name: heldout}]
