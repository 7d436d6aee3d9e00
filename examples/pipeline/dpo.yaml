# Stage 2 of 3: pairs of a right and a wrong number teach which one to choose. README.md has the commands.
kind: dpo
model: {path: runs/pipeline/sft/model, freeze_embeddings: true}
data: {train: data/pipeline/dpo.jsonl, test: data/pipeline/test.jsonl, epochs: 1}
reward: {function: examples/pipeline/reward.py:correct}
rollout: {max_new_tokens: 6}
# DPO sees only the two responses. The SFT term keeps the probability from draining to others.
algorithm: {beta: 0.5, sft_coef: 1.0}
optim: {lr: 3.0e-5, betas: [0.7, 0.99]}
trainer: {batch_size: 8}
run: {dir: runs/pipeline/dpo, save_every: 0}
