# GRPO on geometry problems with diagrams, on 4 GPUs. Needs the vision extra.
model: {path: Qwen/Qwen3-VL-4B-Instruct}
data: {train: hiyouga/geometry3k, epochs: 5, max_image_side: 1024}
env: {id: geo3k}
rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 2048}
optim: {lr: 1.0e-6}
trainer: {workers: 4}
eval:
  every: 25
  datasets: [{name: geo3k, path: hiyouga/geometry3k}]
