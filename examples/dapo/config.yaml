# DAPO (arXiv 2503.14476) with the paper's model, data and values. docs/sampling.md lists what differs.
# It has run only with a tiny model and data swapped in. The paper used 128 GPUs: fit the placement to your cluster.
model: {path: Qwen/Qwen2.5-32B}
data: {train: open-r1/DAPO-Math-17k-Processed, subset: all}  # The paper's prompts, without their duplicates.
env: {id: math}
reward:
  # The paper's responses score -1 or 1, and its penalty reaches 1. These score 0 or 1, so half of that is the same.
  length_penalty: {free_tokens: 16384, coef: 0.5}
  workers: 16
rollout:
  prompts_per_step: 512
  group_size: 16
  max_new_tokens: 20480
  filter: varied
  max_oversampling: 10
  tp: 4
algorithm:
  advantage: grpo
  clip: 0.2
  clip_high: 0.28
  aggregation: token_mean
  minibatch_size: 32
  kl: {coef: 0.0}
optim: {lr: 1.0e-6, warmup_steps: 20}
trainer: {workers: 128, steps: 350}
eval:
  every: 5
  temperature: 1.0
  top_p: 0.7
  datasets: [{name: aime24, path: HuggingFaceH4/aime_2024, split: train, samples: 32}]
