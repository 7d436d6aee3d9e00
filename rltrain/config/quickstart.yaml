model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze_embeddings: true
env: {id: compare}
rollout: {prompts_per_step: 8, group_size: 32, max_new_tokens: 4}
optim: {lr: 3.0e-5, betas: [0.9, 0.99], schedule: linear, warmup_steps: 5}
trainer: {steps: 50}
eval:
  datasets: [{name: heldout}]
run: {save_every: 0}
