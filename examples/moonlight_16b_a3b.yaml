# Moonlight, which has DeepSeek-V3's latent attention and experts, with Megatron on 8 GPUs.
model:
  path: moonshotai/Moonlight-16B-A3B-Instruct
  trust_remote_code: true  # For its tokenizer.
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {tp: 2, routing_replay: true, prompts_per_step: 128, group_size: 8, max_new_tokens: 1024}
optim: {lr: 1e-6}
trainer:
  backend: megatron
  workers: 8
  parallel: {tp: 2, ep: 8}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
