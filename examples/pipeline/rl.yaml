# Stage 3 of 3: the model learns from its own mistakes, on questions that have only a reward. README.md has the commands.
model: {path: runs/pipeline/dpo/model, freeze_embeddings: true}
data: {train: data/pipeline/rl.jsonl, test: data/pipeline/test.jsonl}
reward: {function: examples/pipeline/reward.py:correct}
# Equal responses are computed once, so a large group costs little more than a small one.
rollout: {prompts_per_step: 8, group_size: 32, max_new_tokens: 6}
algorithm: {advantage: maxrl}
optim: {lr: 2.0e-5, betas: [0.7, 0.99], schedule: linear, warmup_steps: 3}
trainer: {steps: 25}
run: {dir: runs/pipeline/rl, save_every: 0}
