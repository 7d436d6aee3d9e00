# GLM-4 9B with Megatron, on 8 GPUs: four train while two engines of two sample the next batch.
model: {path: zai-org/GLM-4-9B-0414}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {replicas: 2, tp: 2, max_staleness: 1, prompts_per_step: 64, group_size: 8, max_new_tokens: 1024}
optim: {lr: 1e-6}
trainer:
  backend: megatron
  workers: 4
  parallel: {tp: 2, cp: 2}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
