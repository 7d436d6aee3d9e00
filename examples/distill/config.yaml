# A larger model teaches a smaller one, on a laptop. The reward is only logged. From the repository's root:
#   uv run python -m rltrain.main_ppo examples/distill/config.yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, freeze_embeddings: true}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, only: true}
env: {id: compare}
# As in the quick start, equal responses are computed once.
rollout: {prompts_per_step: 8, group_size: 16, max_new_tokens: 4}
optim: {lr: 2.0e-5, betas: [0.7, 0.99], schedule: linear, warmup_steps: 5}
trainer: {steps: 30}
eval:
  datasets: [{name: heldout}]
run: {save_every: 0}
