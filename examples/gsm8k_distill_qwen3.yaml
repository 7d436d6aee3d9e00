# Qwen3-4B teaches Qwen3-0.6B on the student's own responses, on 2 GPUs. GSM8K's reward is only logged.
model: {path: Qwen/Qwen3-0.6B}
chat: {template_args: {enable_thinking: false}}
distill: {teacher: Qwen/Qwen3-4B, only: true}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {prompts_per_step: 128, group_size: 2, max_new_tokens: 512}
optim: {lr: 1.0e-5}
trainer: {workers: 2}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
