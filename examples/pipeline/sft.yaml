# Stage 1 of 3: a few solved questions teach the form of an answer. README.md has the commands.
kind: sft
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, freeze_embeddings: true}
data: {train: data/pipeline/sft.jsonl, test: data/pipeline/test.jsonl, epochs: 1}
reward: {function: examples/pipeline/reward.py:correct}
rollout: {max_new_tokens: 6}
optim: {lr: 1.0e-4}
trainer: {batch_size: 6}
run: {dir: runs/pipeline/sft, save_every: 0}
