# MiMo-7B with Megatron on 4 GPUs, training its multi-token prediction layer beside the policy.
model: {path: XiaomiMiMo/MiMo-7B-RL}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 4096}
optim: {lr: 1e-6}
trainer:
  backend: megatron
  workers: 4
  parallel: {tp: 2}
  megatron: {train_mtp: true}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
