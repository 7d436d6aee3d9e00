model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze_embeddings: true
env: {id: compare}
# Equal responses are computed once, so a large group costs little more than a small one.
rollout: {prompts_per_step: 8, group_size: 32, max_new_tokens: 4}
# Under grpo, this small model can settle on copying one position. Its groups then tie, and it learns no more.
algorithm: {advantage: maxrl}
optim: {lr: 2.0e-5, betas: [0.7, 0.99], schedule: linear, warmup_steps: 5}
trainer: {steps: 45}
eval:
  datasets: [{name: heldout}]
run: {save_every: 0}
